//! The keys whose releases this node installs: its image's, plus those added, minus those removed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use corten_node::paths;
use corten_upgrade::PublicKey;
use serde::{Deserialize, Serialize};

use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::storage::VolumeStatus;

const FORMAT: u32 = 1;
const FILE: &str = "upgrade-keys.json";

/// Its id is the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct UpgradeKey {
    pub trusted: bool,
    pub reason: &'static str,
}

impl UpgradeKey {
    const IMAGE: Self = Self { trusted: true, reason: "image" };
    const ADDED: Self = Self { trusted: true, reason: "added" };
    const REMOVED: Self = Self { trusted: false, reason: "removed" };
}

impl Resource for UpgradeKey {
    const DEFINITION: Definition = Definition::new("runtime", "UpgradeKeys.runtime.corten.dev", "UpgradeKey")
        .columns(&[("Trusted", "{.trusted}"), ("Reason", "{.reason}")]);
}

pub type Keys = BTreeMap<PublicKey, UpgradeKey>;

/// What admins have decided. A removal is kept for good, because any slot's image may be built with that key.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    format: u32,
    added: BTreeSet<PublicKey>,
    removed: BTreeSet<PublicKey>,
}

pub struct Trust {
    path: PathBuf,
    image_key: PublicKey,
}

/// Every method blocks.
impl Trust {
    pub fn of_node() -> Result<Self> {
        Ok(Self { path: Path::new(paths::STATE).join(FILE), image_key: crate::facts::image()?.signing_key.parse()? })
    }

    /// The inner error is for a file that was read but makes no sense.
    fn read(&self) -> Result<Result<Stored>> {
        let bytes = match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Ok(Stored::default())),
            bytes => bytes.with_context(|| format!("reading {}", self.path.display()))?,
        };
        let parse = || {
            let stored: Stored = serde_json::from_slice(&bytes)?;
            ensure!(stored.format == FORMAT, "it has format {}, from a later release", stored.format);
            Ok(stored)
        };
        Ok(parse().context("the list of trusted keys cannot be read; `osctl trust add` starts a new one"))
    }

    pub fn keys(&self) -> Result<Keys> {
        let stored = self.read()??;
        let mut keys = Keys::from([(self.image_key, UpgradeKey::IMAGE)]);
        keys.extend(stored.added.into_iter().map(|key| (key, UpgradeKey::ADDED)));
        keys.extend(stored.removed.into_iter().map(|key| (key, UpgradeKey::REMOVED)));
        Ok(keys)
    }

    pub fn trusted(&self) -> Result<Vec<PublicKey>> {
        Ok(self.keys()?.into_iter().filter_map(|(key, status)| status.trusted.then_some(key)).collect())
    }

    pub fn set(&self, key: PublicKey, trusted: bool) -> Result<()> {
        static EDIT: Mutex<()> = Mutex::new(());
        let _turn = EDIT.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stored = match self.read()? {
            // The lost list may have removed the image's key.
            Err(_) if trusted => Stored { removed: [self.image_key].into(), ..Stored::default() },
            stored => stored?,
        };
        let Stored { added, removed, .. } = &mut stored;
        let (into, from) = if trusted { (added, removed) } else { (removed, added) };
        from.remove(&key);
        into.insert(key);
        let json = serde_json::to_vec(&Stored { format: FORMAT, ..stored })?;
        Ok(corten_node::fs::replace(&self.path, &json, 0o600, None)?)
    }

    pub fn publish(&self, store: &Store) -> Result<Keys> {
        let keys = self.keys();
        store.replace_all(keys.iter().flatten().map(|(key, status)| (key.to_string(), *status)));
        keys
    }
}

pub struct KeyController;

impl Controller for KeyController {
    const NAME: &'static str = "upgrade-keys";

    fn wire(wiring: &Wiring) {
        wiring.input::<VolumeStatus>().output::<UpgradeKey>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let store = Store::clone(pass);
        tokio::task::spawn_blocking(move || Trust::of_node()?.publish(&store).map(drop)).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(digit: u8) -> PublicKey {
        format!("ed25519:{}", hex::encode([digit; 32])).parse().unwrap()
    }

    fn image_with(digit: u8, state: &tempfile::TempDir) -> Trust {
        Trust { path: state.path().join(FILE), image_key: key(digit) }
    }

    #[test]
    fn decisions_outlast_the_image_that_they_were_made_on() {
        let state = tempfile::tempdir().unwrap();
        let node = image_with(1, &state);
        assert_eq!(node.trusted().unwrap(), [key(1)]);
        node.set(key(2), true).unwrap();
        node.set(key(1), false).unwrap();
        node.set(key(4), false).unwrap();
        assert_eq!(image_with(1, &state).trusted().unwrap(), [key(2)]);
        assert_eq!(image_with(3, &state).trusted().unwrap(), [key(2), key(3)]);
        assert_eq!(image_with(4, &state).trusted().unwrap(), [key(2)]);
        node.set(key(1), true).unwrap();
        assert_eq!(node.trusted().unwrap(), [key(1), key(2)]);
    }

    #[test]
    fn an_unreadable_list_trusts_nothing_until_a_key_is_added() {
        for content in ["{", r#"{"format":2,"added":[],"removed":[]}"#] {
            let state = tempfile::tempdir().unwrap();
            let node = image_with(1, &state);
            std::fs::write(&node.path, content).unwrap();
            assert!(node.trusted().unwrap_err().to_string().contains("osctl trust add"));
            assert!(node.set(key(2), false).is_err());
            node.set(key(2), true).unwrap();
            assert_eq!(node.trusted().unwrap(), [key(2)]);
        }
    }
}
