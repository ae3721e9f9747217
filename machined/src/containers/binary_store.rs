//! Programs that must outlive the image that they came from. Every call blocks.
//!
//! An entry is a folder with the program and its hash. It gets its name only when it is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The last part is the format's version.
pub(super) const FOLDER: &str = "/var/lib/corten/binaries/v1";
const RECORD: &str = "record.json";
const MAX_BYTES: u64 = 1 << 30;

/// Held for each change, so that a staged folder that is found was left by a crash.
static WRITING: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Record {
    source: String,
    sha256: String,
}

/// The copies of one program. Each is known by its source: an image reference or a version.
pub struct BinaryStore {
    folder: PathBuf,
    program: &'static str,
}

fn hash(path: &Path) -> io::Result<String> {
    let (mut file, mut digest) = (BufReader::with_capacity(128 << 10, File::open(path)?), Sha256::new());
    while !file.fill_buf()?.is_empty() {
        digest.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(hex::encode(digest.finalize()))
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl BinaryStore {
    pub fn of(program: &'static str) -> Self {
        Self { folder: Path::new(FOLDER).join(program), program }
    }

    fn entry(&self, source: &str) -> PathBuf {
        self.folder.join(hex::encode(Sha256::digest(source)))
    }

    /// Whether there is a copy, without checking it.
    pub fn contains(&self, source: &str) -> bool {
        self.entry(source).join(RECORD).exists()
    }

    /// The program's path, if there is a copy and it still has the hash that it was stored with.
    pub fn verified(&self, source: &str) -> Option<String> {
        let (entry, path) = (self.entry(source), self.entry(source).join(self.program));
        let check = || {
            let record: Record = serde_json::from_slice(&fs::read(entry.join(RECORD))?)?;
            ensure!(hash(&path)? == record.sha256, "its hash has changed");
            Ok(path.display().to_string())
        };
        entry.exists().then(check)?.inspect_err(|error| tracing::warn!("{} is damaged: {error}", path.display())).ok()
    }

    /// Stores a copy, unless a sound one is there, and returns its path.
    pub fn add(&self, source: &str, content: impl Read) -> anyhow::Result<String> {
        let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(path) = self.verified(source) {
            return Ok(path);
        }
        let (entry, staged) = (self.entry(source), self.folder.join("staged"));
        let write = || {
            remove(&staged)?;
            fs::create_dir_all(&staged)?;
            let mut copy = File::create(staged.join(self.program))?;
            ensure!(io::copy(&mut content.take(MAX_BYTES), &mut copy)? < MAX_BYTES, "it is past the limit of 1 GiB");
            copy.set_permissions(Permissions::from_mode(0o755))?;
            copy.sync_all()?;
            let record = Record { source: source.to_owned(), sha256: hash(&staged.join(self.program))? };
            corten_node::fs::replace(&staged.join(RECORD), &serde_json::to_vec(&record)?, 0o644, None)?;
            remove(&entry)?;
            fs::rename(&staged, &entry)?;
            Ok(File::open(&self.folder)?.sync_all()?)
        };
        write()
            .inspect_err(|_| drop(remove(&staged)))
            .with_context(|| format!("storing {} of {source}", self.program))?;
        Ok(entry.join(self.program).display().to_string())
    }

    /// Deletes every copy but those of these sources and the latest other one, which may have been
    /// fetched for an upgrade that has yet to use it.
    pub fn collect<'a>(&self, keep: impl IntoIterator<Item = &'a str>) -> io::Result<()> {
        let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.folder.exists() {
            return Ok(());
        }
        remove(&self.folder.join("staged"))?;
        let kept: Vec<_> = keep.into_iter().map(|source| self.entry(source)).collect();
        let mut unused = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if !kept.contains(&path) {
                unused.push((path.metadata()?.modified()?, path));
            }
        }
        unused.sort();
        unused.pop();
        unused.iter().try_for_each(|(_, path)| remove(path))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    fn store() -> (tempfile::TempDir, BinaryStore) {
        let root = tempfile::tempdir().unwrap();
        let store = BinaryStore { folder: root.path().join("kubelet"), program: "kubelet" };
        (root, store)
    }

    #[test]
    fn a_damaged_copy_is_not_handed_out_and_can_be_replaced() {
        let (_root, store) = store();
        let path = store.add("a", &b"program"[..]).unwrap();
        assert_eq!((store.verified("a"), store.verified("b")), (Some(path.clone()), None));
        fs::write(&path, "pr0gram").unwrap();
        assert_eq!(store.verified("a"), None);
        store.add("a", &b"program"[..]).unwrap();
        assert_eq!(fs::read(store.verified("a").unwrap()).unwrap(), b"program");
    }

    #[test]
    fn a_copy_that_fails_halfway_leaves_nothing() {
        let (root, store) = store();
        let unreadable = File::open(root.path()).unwrap();
        assert!(store.add("a", b"half".chain(unreadable)).is_err());
        assert_eq!(fs::read_dir(&store.folder).unwrap().count(), 0);
    }

    #[test]
    fn collecting_spares_what_is_asked_for_and_the_latest_other() {
        let (_root, store) = store();
        let sources = ["kept", "oldest", "older", "latest"];
        for (source, day) in sources.into_iter().zip(1..) {
            store.add(source, source.as_bytes()).unwrap();
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(day * 86400);
            File::open(store.entry(source)).unwrap().set_modified(time).unwrap();
        }
        store.collect(["kept"]).unwrap();
        assert_eq!(sources.map(|source| store.contains(source)), [true, false, false, true]);
    }
}
