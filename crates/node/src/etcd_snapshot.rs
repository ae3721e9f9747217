//! A file that takes an etcd snapshot: the database, followed by its SHA-256.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

const DIGEST_BYTES: u64 = 32;
/// The database is a whole number of these, which is how etcd's tools tell that a digest follows.
const SECTOR_BYTES: u64 = 512;

/// It gets its name only once it is whole, and leaves nothing behind if it is dropped before.
pub struct SnapshotFile {
    staged: NamedTempFile,
    path: PathBuf,
}

impl SnapshotFile {
    /// Only its owner can read it: a snapshot holds the cluster's secrets.
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let staged = tempfile::Builder::new().prefix(".partial-snapshot-").tempfile_in(folder(&path))?;
        Ok(Self { staged, path })
    }

    /// Where to write the snapshot.
    pub fn file(&self) -> &File {
        self.staged.as_file()
    }

    /// Checks what was written against its digest, names the file and returns its size.
    pub fn commit(self) -> io::Result<u64> {
        let size = verify(self.file())?;
        self.file().sync_all()?;
        self.staged.persist(&self.path)?;
        File::open(folder(&self.path))?.sync_all()?;
        Ok(size)
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Checks a snapshot against its digest, and returns its size.
pub fn verify(mut file: &File) -> io::Result<u64> {
    let size = file.metadata()?.len();
    if size < SECTOR_BYTES || size % SECTOR_BYTES != DIGEST_BYTES {
        return Err(io::Error::other(format!("the snapshot was cut short at {size} bytes")));
    }
    file.rewind()?;
    let (mut database, mut digest) = (BufReader::with_capacity(1 << 16, file.take(size - DIGEST_BYTES)), Sha256::new());
    while let chunk @ [_, ..] = database.fill_buf()? {
        let length = chunk.len();
        digest.update(chunk);
        database.consume(length);
    }
    let mut claimed = Vec::new();
    file.read_to_end(&mut claimed)?;
    if digest.finalize()[..] != claimed {
        return Err(io::Error::other("the snapshot does not match its SHA-256"));
    }
    Ok(size)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_whole_snapshot_replaces_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("etcd.db");
        let save = |bytes: &[u8]| {
            let snapshot = SnapshotFile::create(&path)?;
            snapshot.file().write_all(bytes)?;
            snapshot.commit()
        };
        let database = vec![7; 200 * 512];
        let whole = [&database[..], &Sha256::digest(&database)].concat();
        assert_eq!(save(&whole).unwrap(), whole.len() as u64);
        assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        let mut flipped = whole.clone();
        flipped[70_000] ^= 1;
        for bad in [&[][..], &Sha256::digest([]), &database, &whole[..whole.len() - 512], &flipped] {
            assert!(save(bad).is_err());
            assert_eq!(std::fs::read(&path).unwrap(), whole);
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
