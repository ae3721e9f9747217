//! Writing the config's files, and putting back what was there before.
//!
//! A file that someone else has changed since is theirs: it is not written again until the config changes it,
//! and it stays when the config drops it.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_config::File;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::record::Record;

/// Of a file that is replaced, since the record keeps a copy.
const MAX_ORIGINAL_BYTES: u64 = 1 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Content {
    #[serde(with = "hex")]
    bytes: Vec<u8>,
    mode: u32,
    owner: u32,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    original: Option<Content>,
    /// The digest of what the config asked for, and of what was written for it. `None` until the write is done.
    done: Option<(String, String)>,
}

pub fn digest(file: &File) -> String {
    hex::encode(Sha256::digest(format!("{:?} {} {}", file.mode, file.appends, file.content.expose())))
}

fn digest_of(content: &Content) -> String {
    hex::encode(Sha256::digest(&content.bytes))
}

fn read(path: &Path) -> Result<Option<Content>> {
    let found = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    ensure!(found.is_file(), "something other than a file is there");
    ensure!(found.len() <= 8 * MAX_ORIGINAL_BYTES, "the file that is there is too large to keep a copy of");
    Ok(Some(Content { bytes: fs::read(path)?, mode: found.mode() & 0o7777, owner: found.uid() }))
}

/// A link could lead to the node's own files.
fn check_folder(path: &Path) -> Result<&Path> {
    let folder = path.parent().context("the path has no folder")?;
    ensure!(!folder.ancestors().any(Path::is_symlink), "the path leads through a link; give the real one");
    Ok(folder)
}

fn write(path: &Path, content: &Content) -> Result<()> {
    let folder = check_folder(path)?;
    fs::create_dir_all(folder)?;
    // The kubelet runs whatever appears among its manifests, unless the name begins with a dot.
    let hidden = folder.join(".corten");
    corten_node::fs::replace(&hidden, &content.bytes, content.mode, Some(content.owner))?;
    fs::rename(&hidden, path).inspect_err(|_| drop(fs::remove_file(&hidden)))?;
    Ok(fs::File::open(folder)?.sync_all()?)
}

impl Entry {
    fn still_holds(&self, current: Option<&Content>) -> bool {
        self.done.as_ref().is_none_or(|(_, written)| current.is_some_and(|current| digest_of(current) == *written))
    }
}

fn put(record: &mut Record<Entry>, key: &str, file: &File) -> Result<()> {
    let (path, asked) = (Path::new(key), digest(file));
    let entry = record.items.get(key);
    if entry.and_then(|entry| entry.done.as_ref()).is_some_and(|(done, _)| *done == asked) && path.exists() {
        return Ok(());
    }
    check_folder(path)?;
    let current = read(path)?;
    let original = match entry {
        Some(entry) if entry.still_holds(current.as_ref()) => entry.original.clone(),
        _ => current,
    };
    let kept = original.as_ref().map_or(&[][..], |original| &original.bytes);
    ensure!(kept.len() as u64 <= MAX_ORIGINAL_BYTES, "the file that is there is too large to keep a copy of");
    let mut bytes = if file.appends { kept.to_vec() } else { Vec::new() };
    bytes.extend(bytes.last().filter(|last| **last != b'\n').map(|_| b'\n'));
    bytes.extend(file.content.expose().as_bytes());
    let (mode, owner) = original.as_ref().map_or((0o600, nix::unistd::geteuid().as_raw()), |it| (it.mode, it.owner));
    let content = Content { bytes, mode: file.mode.unwrap_or(mode), owner };

    record.set(key, Some(Entry { original: original.clone(), done: None }))?;
    write(path, &content)?;
    record.set(key, Some(Entry { original, done: Some((asked, digest_of(&content))) }))
}

fn undo(record: &mut Record<Entry>, key: &str) -> Result<()> {
    let (path, entry) = (Path::new(key), &record.items[key]);
    if let Ok(Some(current)) = check_folder(path).and_then(|_| read(path))
        && entry.still_holds(Some(&current))
    {
        match &entry.original {
            Some(original) => write(path, original)?,
            None => fs::remove_file(path)?,
        }
    }
    record.set(key, None)
}

/// Returns the paths that failed. It blocks.
pub fn apply(record: &Path, wanted: &BTreeMap<String, File>) -> Result<Vec<(String, anyhow::Error)>> {
    let (mut record, mut failures) = (Record::open(record)?, Vec::new());
    for path in record.stale(wanted) {
        failures.extend(undo(&mut record, &path).err().map(|error| (path, error)));
    }
    for (path, file) in wanted {
        failures.extend(put(&mut record, path, file).err().map(|error| (path.clone(), error)));
    }
    Ok(failures)
}

#[cfg(test)]
mod tests {
    use corten_pki::Secret;
    use proptest::prelude::*;

    use super::*;

    fn file(content: &str, appends: bool) -> File {
        File { content: Secret::new(content), mode: Some(0o640), appends }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_last_config_shows_and_none_leaves_the_original(
            original in prop::option::of("[ab]{1,3}\n"),
            configs in prop::collection::vec(prop::option::of(("[xy]{0,2}", any::<bool>())), 1..5),
        ) {
            let root = tempfile::tempdir().unwrap();
            let (path, record) = (root.path().join("file"), root.path().join("record"));
            original.iter().for_each(|text| fs::write(&path, text).unwrap());
            let before = read(&path).unwrap();
            for config in configs.into_iter().chain([None]) {
                let wanted = config.iter().map(|(text, appends)| (path.display().to_string(), file(text, *appends))).collect();
                for _ in 0..2 {
                    prop_assert!(apply(&record, &wanted).unwrap().is_empty());
                }
                let kept = |appends: bool| original.clone().filter(|_| appends).unwrap_or_default();
                let expected = config.map(|(text, appends)| kept(appends) + &text).or(original.clone());
                prop_assert_eq!(fs::read_to_string(&path).ok(), expected);
            }
            prop_assert!(read(&path).unwrap() == before);
        }
    }

    #[test]
    fn a_link_is_not_followed_and_what_another_wrote_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| format!("{}/{name}", root.path().display());
        std::os::unix::fs::symlink(root.path(), at("link")).unwrap();
        let wanted = ["link/a", "new/b"].map(|name| (at(name), file("ours", false))).into();
        let failures = apply(at("record").as_ref(), &wanted).unwrap();
        assert_eq!(failures.iter().map(|(path, _)| path).collect::<Vec<_>>(), [&at("link/a")]);
        assert!(!Path::new(&at("a")).exists());

        fs::write(at("new/b"), "theirs").unwrap();
        for wanted in [wanted, BTreeMap::new()] {
            apply(at("record").as_ref(), &wanted).unwrap();
            assert_eq!(fs::read_to_string(at("new/b")).unwrap(), "theirs");
        }
    }

    #[test]
    fn a_write_that_was_cut_short_appends_once() {
        let root = tempfile::tempdir().unwrap();
        let (path, record) = (format!("{}/file", root.path().display()), root.path().join("record"));
        let stored = serde_json::json!({ &path: { "original": { "bytes": "610a", "mode": 420, "owner": nix::unistd::geteuid().as_raw() }, "done": null } });
        fs::write(&record, stored.to_string()).unwrap();
        fs::write(&path, "a\nb").unwrap();
        assert!(apply(&record, &[(path.clone(), file("b", true))].into()).unwrap().is_empty());
        assert_eq!(fs::read_to_string(&path).unwrap(), "a\nb");
    }
}
