//! The output folder, where each file appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::empty_folder;

pub struct Output {
    folder: PathBuf,
    /// The open folder, whose lock makes builds into it take turns.
    lock: File,
    /// Where to make the files. It is inside the folder, so that a rename publishes them.
    pub staging: PathBuf,
}

impl Output {
    pub fn open(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
        let folder = folder.canonicalize()?;
        let lock = File::open(&folder)?;
        lock.lock().with_context(|| format!("locking {}", folder.display()))?;
        let staging = folder.join(".image-build");
        empty_folder(&staging)?;
        Ok(Self { folder, lock, staging })
    }

    /// Moves these staged files into the folder, in this order.
    pub fn publish(self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| File::open(self.staging.join(name))?.sync_all())?;
        for name in names {
            let path = self.folder.join(name);
            fs::rename(self.staging.join(name), &path).with_context(|| format!("replacing {}", path.display()))?;
            eprintln!("Wrote {}", path.display());
        }
        Ok(self.lock.sync_all()?)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // The next build removes whatever this cannot.
        let _ = fs::remove_dir_all(&self.staging);
    }
}
