//! Values in `/proc/sys` and `/sys`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::record::Record;

#[derive(Clone, Serialize, Deserialize)]
struct Changed {
    /// `None` if the file cannot be read.
    original: Option<String>,
    /// What we last wrote, and what the kernel then showed, which may be rounded or respelled.
    result: Option<(String, Option<String>)>,
}

/// Some files list every choice, and bracket the current one.
fn read(path: &str) -> io::Result<String> {
    let text = fs::read_to_string(path)?;
    let chosen = text.split_once('[').and_then(|(_, rest)| rest.split_once(']')).map_or(&*text, |(chosen, _)| chosen);
    Ok(chosen.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The kernel takes a value in one write, and an empty write not at all.
fn write(path: &str, value: &str) -> io::Result<()> {
    File::options().write(true).truncate(true).open(path)?.write_all(format!("{value}\n").as_bytes())
}

fn set(record: &mut Record<Changed>, path: &str, value: &str) -> Result<()> {
    let current = match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("the kernel has no such setting"),
        current => current.ok(),
    };
    let earlier = record.items.get(path).cloned();
    let is_set = current.as_ref().is_some_and(|current| current.split(' ').eq(value.split_whitespace()));
    if is_set || earlier.as_ref().is_some_and(|it| it.result == Some((value.to_owned(), current.clone()))) {
        return Ok(());
    }
    let original = earlier.map_or(current, |earlier| earlier.original);
    record.set(path, Some(Changed { original: original.clone(), result: None }))?;
    write(path, value)?;
    record.set(path, Some(Changed { original, result: Some((value.to_owned(), read(path).ok())) }))
}

/// `wanted` is by whole path. Returns those that failed. It blocks.
pub fn apply(record: &Path, wanted: &BTreeMap<String, String>) -> Result<Vec<(String, anyhow::Error)>> {
    let mut record = Record::<Changed>::open(record)?;
    for path in record.stale(wanted) {
        // Some settings go one way only, and some go away with their device.
        if let Some(original) = &record.items[&path].original
            && read(&path).is_ok_and(|current| current != *original)
            && let Err(error) = write(&path, original)
        {
            tracing::warn!("{path} keeps its value until the next boot: {error}");
        }
        record.set(&path, None)?;
    }
    Ok(wanted.iter().filter_map(|(path, value)| Some((path.clone(), set(&mut record, path, value).err()?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_setting_blocks_no_other_and_a_removed_one_is_undone() {
        let root = tempfile::tempdir().unwrap();
        let [absent, known, record] =
            ["absent", "known", "record"].map(|name| format!("{}/{name}", root.path().display()));
        fs::write(&known, "always [madvise] never\n").unwrap();
        for value in ["always", "never"] {
            let wanted = [(absent.clone(), "1".to_owned()), (known.clone(), value.to_owned())];
            let failures = apply(record.as_ref(), &wanted.into()).unwrap();
            assert_eq!(failures.iter().map(|(path, _)| path).collect::<Vec<_>>(), [&absent]);
            assert_eq!(read(&known).unwrap(), value);
        }
        assert!(apply(record.as_ref(), &BTreeMap::new()).unwrap().is_empty());
        assert_eq!(fs::read_to_string(&known).unwrap(), "madvise\n");
    }
}
