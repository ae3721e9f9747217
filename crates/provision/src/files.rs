//! Copying images, reading logs and removing a cluster's folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use procfs::process::{MountInfo, Process};

/// Copies only the parts of a file that hold data. A cluster has its own copy of each image, so
/// that building a new one does not disturb it.
pub(crate) fn copy_sparse(from: &Path, to: &Path) -> Result<File> {
    let copy = || -> io::Result<File> {
        let (mut source, mut target) = (File::open(from)?, File::create_new(to)?);
        target.set_len(source.metadata()?.len())?;
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(&source, rustix::fs::SeekFrom::Data(end)) {
                Err(rustix::io::Errno::NXIO) => return Ok(target),
                start => start?,
            };
            end = rustix::fs::seek(&source, rustix::fs::SeekFrom::Hole(start))?;
            source.seek(SeekFrom::Start(start))?;
            target.seek(SeekFrom::Start(start))?;
            io::copy(&mut (&source).take(end - start), &mut target)?;
        }
    };
    copy().with_context(|| format!("copying {} to {}", from.display(), to.display()))
}

pub(crate) fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("removing {}", path.display())),
    }
}

/// The last lines of a log, with nothing in them that a terminal would act on.
pub(crate) fn tail(path: &Path, lines: usize) -> String {
    let read = || -> io::Result<Vec<u8>> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(64 << 10)))?;
        let mut content = Vec::new();
        file.read_to_end(&mut content).map(|_| content)
    };
    let text = without_controls(&String::from_utf8_lossy(&read().unwrap_or_default()));
    let all: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}

fn without_controls(text: &str) -> String {
    let mut kept = String::new();
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        if character == '\x1b' && characters.next_if_eq(&'[').is_some() {
            characters.find(|end| ('@'..='~').contains(end));
        } else if character == '\n' || !character.is_control() {
            kept.push(character);
        }
    }
    kept
}

/// This process's mounts, with their mount points as real paths.
pub(crate) fn mounts() -> Result<Vec<MountInfo>> {
    let mut mounts = Process::myself()?.mountinfo().context("reading the host's mounts")?.0;
    for mount in &mut mounts {
        mount.mount_point = unescape(&mount.mount_point);
    }
    Ok(mounts)
}

/// The kernel writes white space and backslashes in octal.
fn unescape(path: &Path) -> PathBuf {
    let mut rest = path.as_os_str().as_encoded_bytes();
    let mut plain = Vec::new();
    while let Some((&byte, after)) = rest.split_first() {
        let digits = after.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        plain.push(escaped.unwrap_or(byte));
        rest = &after[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(plain).into()
}

/// Removes a folder, and the file `last` in it last, so that an interrupted removal can be repeated.
pub(crate) fn remove_folder(folder: &Path, last: &str) -> Result<()> {
    if let Some(mount) = mounts()?.iter().find(|mount| mount.mount_point.starts_with(folder)) {
        bail!("{} is a mount point, so no file was deleted: unmount it and try again", mount.mount_point.display());
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name() != last {
            let path = entry.path();
            let removed = if entry.file_type()?.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("removing {}", path.display()))?;
        }
    }
    remove_if_present(&folder.join(last))?;
    fs::remove_dir(folder).with_context(|| format!("removing {}", folder.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_keeps_the_holes() {
        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        let source = File::create(&from).unwrap();
        source.set_len(32 << 20).unwrap();
        source.write_all_at(b"early", 5000).unwrap();
        source.write_all_at(b"late", 20 << 20).unwrap();
        assert!(copy_sparse(&from, &to).unwrap().metadata().unwrap().blocks() < 16 << 10);
        assert!(fs::read(from).unwrap() == fs::read(to).unwrap());
    }

    #[test]
    fn a_tail_is_plain_text() {
        let log = tempfile::NamedTempFile::new().unwrap();
        fs::write(&log, b"one\r\n\x1b[2J\x1b[01;01Htwo\x07\r\n\r\nthr\xffee").unwrap();
        assert_eq!(tail(log.path(), 2), "two\nthr\u{fffd}ee");
    }

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(Path::new(r"/my\040state/a\134040")), Path::new(r"/my state/a\040"));
    }

    #[test]
    fn removal_does_not_follow_links() {
        let outside = tempfile::tempdir().unwrap();
        let folder = outside.path().join("cluster");
        fs::create_dir(&folder).unwrap();
        fs::write(outside.path().join("kept"), "").unwrap();
        std::os::unix::fs::symlink(outside.path(), folder.join("link")).unwrap();
        remove_folder(&folder, "record").unwrap();
        assert!(!folder.exists() && outside.path().join("kept").exists());
    }
}
