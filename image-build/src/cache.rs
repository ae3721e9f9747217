//! What one build keeps for the next. Builds may share it, and may be killed at any point.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};

/// Raise this when an entry's content changes without a change to its key.
const FORMAT: &str = "v1";

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// `$XDG_CACHE_HOME/corten`, or `~/.cache/corten`.
    pub fn default_folder() -> Result<PathBuf> {
        let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
        Ok(base.context("there is no home folder for the cache; set XDG_CACHE_HOME")?.join("corten"))
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder.join("image-build").join(FORMAT))?;
        fs::create_dir_all(&folder).with_context(|| format!("creating the cache {}", folder.display()))?;
        Ok(Self { folder })
    }

    /// The folder called `key`, which `fill` makes the first time. It never changes afterwards.
    pub fn folder(&self, key: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.folder.join(key);
        let _lock = lock(&entry)?;
        if !entry.exists() {
            let staged = entry.with_added_extension("partial");
            empty_folder(&staged)?;
            fill(&staged)?;
            rustix::fs::syncfs(File::open(&staged)?)?;
            fs::rename(&staged, &entry)?;
        }
        Ok(entry)
    }

    /// The content of the file called `key`, which `make` gives the first time and on `refresh`.
    pub fn file(&self, key: &str, refresh: bool, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let entry = self.folder.join(key);
        let _lock = lock(&entry)?;
        if refresh || !entry.exists() {
            corten_node::fs::replace(&entry, &make()?, 0o644, None)?;
        }
        fs::read(&entry).with_context(|| format!("reading {}", entry.display()))
    }
}

/// Held until dropped, or until the process dies.
fn lock(entry: &Path) -> Result<File> {
    let path = entry.with_added_extension("lock");
    let file = File::create(&path).with_context(|| format!("creating {}", path.display()))?;
    file.lock().with_context(|| format!("locking {}", path.display()))?;
    Ok(file)
}

/// Creates a folder, dropping whatever an interrupted run left there.
pub fn empty_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir(path),
    }
    .with_context(|| format!("creating {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use anyhow::bail;

    use super::*;

    #[test]
    fn a_half_filled_folder_is_never_served() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path()).unwrap();
        let interrupted = cache.folder("key", |folder| {
            fs::write(folder.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        let entry = cache.folder("key", |folder| Ok(fs::write(folder.join("whole"), "")?)).unwrap();
        assert!(entry.join("whole").exists() && !entry.join("half").exists());
    }

    #[test]
    fn concurrent_builds_fill_a_folder_once() {
        let home = tempfile::tempdir().unwrap();
        let fills = AtomicU32::new(0);
        let fill = |folder: &Path| {
            fills.fetch_add(1, Ordering::SeqCst);
            Ok(fs::write(folder.join("file"), "content")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = Cache::open(home.path()).unwrap().folder("key", fill).unwrap();
                    assert_eq!(fs::read(entry.join("file")).unwrap(), b"content");
                });
            }
        });
        assert_eq!(fills.into_inner(), 1);
    }

    #[test]
    fn only_a_refresh_that_succeeds_replaces_a_file() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path()).unwrap();
        assert_eq!(cache.file("key", false, || Ok(b"old".into())).unwrap(), b"old");
        assert!(cache.file("key", true, || bail!("offline")).is_err());
        assert_eq!(cache.file("key", false, || Ok(b"new".into())).unwrap(), b"old");
        assert_eq!(cache.file("key", true, || Ok(b"new".into())).unwrap(), b"new");
    }
}
