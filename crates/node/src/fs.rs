//! Replacing a file so that a crash or a power cut leaves the old one or the new one.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// Writes, syncs, renames and syncs the folder. `owner` is a user and group id.
pub fn replace(path: &Path, content: &[u8], mode: u32, owner: Option<u32>) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let staged = path.with_added_extension("corten-new");
    let write = || {
        // A leftover could be a link, or be open to others.
        let _ = fs::remove_file(&staged);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
        file.write_all(content)?;
        fchown(&file, owner, owner)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&staged, path)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&staged);
        io::Error::new(error.kind(), format!("writing {}: {error}", path.display()))
    })
}

/// Like [`replace`], but leaves a file that already has this content alone. Tells whether it wrote.
pub fn ensure(path: &Path, content: &[u8], mode: u32, owner: Option<u32>) -> io::Result<bool> {
    if fs::read(path).is_ok_and(|current| current == content) {
        return Ok(false);
    }
    replace(path, content, mode, owner).map(|()| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ensure_writes_only_a_change_and_leaves_nothing_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.yaml");
        assert!(ensure(&path, b"one", 0o640, None).unwrap());
        assert!(!ensure(&path, b"one", 0o640, None).unwrap());
        assert!(ensure(&path, b"two", 0o640, None).unwrap());
        assert_eq!(fs::read(&path).unwrap(), b"two");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
