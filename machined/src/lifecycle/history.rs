//! The last configs that the node was given, and what became of each. A file each, in STATE.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use corten_node::paths;
use serde::{Deserialize, Serialize};

use crate::runtime::{Definition, Resource, Store};

const FOLDER: &str = "config-history.v1";
const MAX_ENTRIES: usize = 20;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Applied,
    Staged,
    #[serde(rename = "on trial")]
    OnTrial,
    Reverted,
    /// By another config, while it was staged or on trial.
    Replaced,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    pub time: jiff::Timestamp,
    pub by: String,
    pub outcome: Outcome,
    pub reason: String,
    /// The id of its trial, if it had one.
    pub trial: Option<String>,
}

impl Resource for Revision {
    const DEFINITION: Definition = Definition::new("config", "ConfigRevisions.config.corten.dev", "ConfigRevision")
        .columns(&[("Time", "{.time}"), ("Outcome", "{.outcome}"), ("Reason", "{.reason}")]);
}

impl Revision {
    /// Oldest first.
    pub fn all(store: &Store) -> Vec<std::sync::Arc<Self>> {
        let mut all: Vec<_> = store.list::<Self>().into_iter().map(|(_, revision)| revision).collect();
        all.sort_by_key(|revision| revision.number);
        all
    }
}

#[derive(Serialize, Deserialize)]
struct Entry {
    revision: Revision,
    documents: String,
}

/// Its methods block.
pub struct History {
    folder: PathBuf,
}

impl History {
    pub fn of_node() -> Self {
        Self { folder: Path::new(paths::STATE).join(FOLDER) }
    }

    /// Changes the node's history and publishes it. No apply or revert fails for want of a record.
    pub fn update(store: &Store, change: impl FnOnce(&Self) -> Result<()>) {
        let history = Self::of_node();
        if let Err(error) = change(&history) {
            tracing::warn!("recording the config's history: {error:#}");
        }
        store.replace_all(history.entries().map(|entry| (entry.revision.number.to_string(), entry.revision)));
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number}.json"))
    }

    /// Newest first.
    fn numbers(&self) -> Vec<u64> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut numbers: Vec<u64> =
            files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok()).collect();
        numbers.sort_by(|one, other| other.cmp(one));
        numbers
    }

    fn read(&self, number: u64) -> Option<Entry> {
        serde_json::from_slice(&fs::read(self.path(number)).ok()?).ok()
    }

    /// Newest first. A damaged one is passed over.
    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.numbers().into_iter().filter_map(|number| self.read(number))
    }

    fn write(&self, entry: &Entry) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        Ok(corten_node::fs::replace(&self.path(entry.revision.number), &serde_json::to_vec(entry)?, 0o600, None)?)
    }

    pub fn documents(&self, number: u64) -> Option<String> {
        Some(self.read(number)?.documents)
    }

    pub fn add(&self, documents: &str, by: &str, outcome: Outcome, trial: Option<String>) -> Result<()> {
        self.conclude(Outcome::Replaced, "another config was applied")?;
        let number = self.numbers().first().map_or(1, |newest| newest + 1);
        let time = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second())?;
        let revision = Revision { number, time, by: by.to_owned(), outcome, reason: String::new(), trial };
        self.write(&Entry { revision, documents: documents.to_owned() })?;
        let mut bytes = 0;
        for (index, path) in self.numbers().into_iter().map(|number| self.path(number)).enumerate() {
            bytes += path.metadata()?.len();
            if index >= MAX_ENTRIES || (index > 0 && bytes > MAX_BYTES) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Records what became of the newest config, if that was still open.
    pub fn conclude(&self, outcome: Outcome, reason: &str) -> Result<()> {
        let is_open = |entry: &Entry| matches!(entry.revision.outcome, Outcome::Staged | Outcome::OnTrial);
        let Some(Entry { revision, documents }) = self.entries().next().filter(is_open) else { return Ok(()) };
        self.write(&Entry { revision: Revision { outcome, reason: reason.to_owned(), ..revision }, documents })
    }

    /// Makes sure that the config which the node has settled on is listed as applied. It may have been staged, or be
    /// from a release that kept no history.
    pub fn note_good(&self, documents: &str) -> Result<()> {
        if self.entries().next().is_some_and(|newest| newest.documents == documents) {
            self.conclude(Outcome::Applied, "")?;
        }
        match self.entries().find(|entry| entry.revision.outcome == Outcome::Applied) {
            Some(entry) if entry.documents == documents => Ok(()),
            _ => self.add(documents, "unknown", Outcome::Applied, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(history: &History) -> Vec<String> {
        history.entries().map(|it| format!("{} {} {}", it.revision.number, it.documents, it.revision.outcome)).collect()
    }

    #[test]
    fn each_config_ends_with_one_outcome() {
        let state = tempfile::tempdir().unwrap();
        let history = History { folder: state.path().join(FOLDER) };
        history.note_good("a").unwrap();
        history.add("b", "me", Outcome::OnTrial, None).unwrap();
        history.conclude(Outcome::Reverted, "silence").unwrap();
        history.conclude(Outcome::Applied, "").unwrap();
        history.note_good("a").unwrap();
        history.add("c", "me", Outcome::Staged, None).unwrap();
        history.add("d", "me", Outcome::Staged, None).unwrap();
        history.note_good("d").unwrap();
        assert_eq!(listed(&history), ["4 d applied", "3 c replaced", "2 b reverted", "1 a applied"]);
    }

    #[test]
    fn it_is_bounded_in_number_and_size_and_outlives_a_damaged_entry() {
        let state = tempfile::tempdir().unwrap();
        let history = History { folder: state.path().join(FOLDER) };
        (0..25).for_each(|_| history.add("a", "me", Outcome::Applied, None).unwrap());
        fs::write(history.path(25), "{").unwrap();
        assert_eq!((history.numbers().len(), listed(&history)[0].as_str()), (MAX_ENTRIES, "24 a applied"));
        fs::File::create(history.path(24)).unwrap().set_len(MAX_BYTES).unwrap();
        history.add("b", "me", Outcome::Applied, None).unwrap();
        assert_eq!(history.numbers(), [26, 25]);
    }
}
