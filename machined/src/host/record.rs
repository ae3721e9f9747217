//! What a controller must know, after a restart of machined, to undo its changes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Record<T> {
    path: PathBuf,
    pub items: BTreeMap<String, T>,
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let items = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => BTreeMap::new(),
            // serde's own message could quote a file's content.
            bytes => serde_json::from_slice(&bytes?).ok().with_context(|| format!("{} is damaged", path.display()))?,
        };
        Ok(Self { path, items })
    }

    /// `None` removes the item. It is on the disk when this returns.
    pub fn set(&mut self, key: &str, item: Option<T>) -> Result<()> {
        match item {
            Some(item) => self.items.insert(key.to_owned(), item),
            None => self.items.remove(key),
        };
        std::fs::create_dir_all(self.path.parent().unwrap_or(Path::new("/")))?;
        corten_node::fs::ensure(&self.path, &serde_json::to_vec(&self.items)?, 0o600, None)?;
        Ok(())
    }

    /// The keys that `wanted` lacks.
    pub fn stale<V>(&self, wanted: &BTreeMap<String, V>) -> Vec<String> {
        self.items.keys().filter(|key| !wanted.contains_key(*key)).cloned().collect()
    }
}
