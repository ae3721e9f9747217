//! Reading the user's files, and editing them without losing anything.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// No config of any kind comes near this.
pub const MAX_TEXT_BYTES: u64 = 16 << 20;

/// `-` is standard input.
pub fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("opening {}", path.display()))?))
}

/// `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let mut limited = open(path)?.take(MAX_TEXT_BYTES + 1);
    limited.read_to_end(&mut bytes).with_context(|| format!("reading {}", path.display()))?;
    ensure!(limited.limit() > 0, "{} is larger than {} MiB", path.display(), MAX_TEXT_BYTES >> 20);
    String::from_utf8(bytes).ok().with_context(|| format!("{} is not UTF-8 text", path.display()))
}

/// Replaces a file that holds keys with what `edit` makes of its text, which is `None` when there is no file.
pub fn edit_private(path: &Path, edit: impl FnOnce(Option<String>) -> Result<String>) -> Result<()> {
    // Replace what a link points to, not the link.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    // Two edits at once would lose one. The lock is on the folder, because the file is replaced.
    let lock = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let folder = File::open(folder)?;
        folder.lock().map(|()| folder)
    };
    let _lock = lock().with_context(|| format!("opening the folder {}", folder.display()))?;
    let existing = fs::metadata(&path).ok();
    ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), "{} is not a regular file", path.display());
    let text = edit(existing.as_ref().map(|_| read_text(&path)).transpose()?)?;
    corten_node::fs::replace(&path, text.as_bytes(), 0o600, None)?;
    if let Some(existing) = existing {
        // Only root can give a file away, and only root needs to: the file was another user's.
        let _ = std::os::unix::fs::chown(&path, Some(existing.uid()), Some(existing.gid()));
    }
    Ok(())
}

/// `name`, or the first of `name-1`, `name-2` and so on that is free.
pub fn free_name(name: &str, mut is_free: impl FnMut(&str) -> bool) -> String {
    let mut candidate = name.to_owned();
    for number in 1.. {
        if is_free(&candidate) {
            break;
        }
        candidate = format!("{name}-{number}");
    }
    candidate
}
