//! The config in STATE, and in `/run` the one that this boot runs with.
//!
//! The two differ while a config is staged. Each holds the API's trust apart from the config's text, so
//! that a config which no longer parses still leaves the node in its owner's hands, and no one else's.
//!
//! A slot that the node leaves keeps a copy, for when it comes back to a config that it cannot read.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use corten_config::Parsed;
use corten_disk::slots::Slot;
use corten_node::paths;
use corten_pki::{Certificate, CertificateAuthority, PrivateKey};
use serde::{Deserialize, Serialize};

use super::trial::Record;
use super::{ApiTrust, change};
use crate::containers::DefaultVersions;
use crate::machine_config::{CortenConfig, MachineConfig};
use crate::runtime::{Condition, ConditionState, Store};

const FORMAT: u32 = 1;
const FILE: &str = "config.json";
/// The id of the condition that says why the stored config is not in use.
const CONDITION: &str = "stored-config";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredConfig {
    format: u32,
    documents: String,
    /// PEM, like the two below.
    ca_certificate: String,
    ca_key: String,
    accepted_cas: Vec<String>,
    names: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_worker: bool,
    /// Only in `/run`: these are the documents that the slot kept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_kept: bool,
}

fn saved_path() -> PathBuf {
    Path::new(paths::STATE).join(FILE)
}

fn kept_path(slot: Slot) -> PathBuf {
    Path::new(paths::STATE).join(format!("config-slot-{slot}.json"))
}

fn active_path() -> PathBuf {
    Path::new(paths::RUN).join(FILE)
}

impl StoredConfig {
    pub fn new(documents: String, trust: &ApiTrust) -> Self {
        Self {
            format: FORMAT,
            documents,
            ca_certificate: trust.ca.certificate().pem(),
            ca_key: trust.ca.key().pem(),
            accepted_cas: trust.accepted.iter().map(Certificate::pem).collect(),
            names: trust.names.iter().map(ToString::to_string).collect(),
            is_worker: trust.is_worker,
            is_kept: false,
        }
    }

    fn read(path: &Path) -> anyhow::Result<Option<Self>> {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        // serde's own message could quote a key.
        let damaged =
            |error: serde_json::Error| anyhow::anyhow!("{} is damaged at byte {}", path.display(), error.column());
        let stored: Self = serde_json::from_slice(&bytes).map_err(damaged)?;
        ensure!(stored.format == FORMAT, "{} has format {}, from a later release", path.display(), stored.format);
        Ok(Some(stored))
    }

    fn write(&self, path: &Path) -> anyhow::Result<()> {
        Ok(corten_node::fs::replace(path, &serde_json::to_vec(self)?, 0o600, None)?)
    }

    /// For the next boot. It blocks.
    pub fn save(&self) -> anyhow::Result<()> {
        let running = crate::storage::running_slot()?;
        if let Some(idle) = running.map(Slot::other).filter(|idle| self.outdates(*idle) == Some(true)) {
            drop_config_for(idle)?;
        }
        self.write(&saved_path())?;
        running.map_or(Ok(()), drop_config_for)
    }

    /// Whether going back to the slot's kept config would harm a cluster that has run this one.
    fn outdates(&self, slot: Slot) -> Option<bool> {
        let parse = |stored: &Self| Some(corten_config::parse_stored(stored.documents.as_bytes()).ok()?.config);
        let (kept, new) = (parse(&Self::read(&kept_path(slot)).ok()??)?, parse(self)?);
        let defaults = DefaultVersions::load().ok()?;
        Some(change::check_cluster(&new, &kept).and(change::check_api_server(&new, &kept, &defaults)).is_err())
    }

    fn trust(&self) -> anyhow::Result<ApiTrust> {
        Ok(ApiTrust {
            ca: CertificateAuthority::new(
                Certificate::from_pem(&self.ca_certificate)?,
                PrivateKey::from_pem(&self.ca_key)?,
            )?,
            accepted: self.accepted_cas.iter().map(Certificate::from_pem).collect::<Result<_, _>>()?,
            names: self.names.iter().filter_map(|name| name.parse().ok()).collect(),
            is_worker: self.is_worker,
        })
    }

    pub fn documents(&self) -> &str {
        &self.documents
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept
    }

    pub fn is_readable(&self) -> bool {
        self.trust().is_ok() && corten_config::parse_stored(self.documents.as_bytes()).is_ok()
    }

    /// Hands it to the controllers.
    pub fn publish(&self, store: &Store) -> anyhow::Result<()> {
        store.put(ApiTrust::ID, self.trust()?);
        let bytes = self.documents.as_bytes();
        let Parsed { config, warnings } =
            corten_config::parse_stored(bytes).context("it is not valid; apply a corrected one")?;
        for warning in warnings.iter().filter(|warning| warning.is_passed_over()) {
            tracing::warn!("in the stored config, {warning}");
        }
        let documents = corten_config::split(bytes)?;
        store.replace_all(CortenConfig::of(&documents).map(|own| (MachineConfig::ID.to_owned(), own)));
        store.put(MachineConfig::ID, MachineConfig { config, documents });
        if self.is_kept {
            let reason = "a config that this release can read; it runs the one from before it was last left".to_owned();
            store.put(CONDITION, Condition { state: ConditionState::Waiting, reason });
        } else {
            store.remove::<Condition>(CONDITION);
        }
        Ok(())
    }

    /// Makes it the config that the next machined of this boot starts with.
    pub fn record_as_active(&self) {
        if let Err(error) = self.write(&active_path()) {
            // Without the copy the next machined reads STATE, which beats reading an outdated copy.
            tracing::warn!("{error:#}");
            let _ = std::fs::remove_file(active_path());
        }
    }
}

/// Copies the config for the running slot, if that can read it. It blocks.
pub fn keep_config_for(slot: Slot) -> anyhow::Result<()> {
    match StoredConfig::read(&saved_path()) {
        Ok(Some(saved)) if saved.is_readable() => saved.write(&kept_path(slot)),
        _ => Ok(()),
    }
}

pub fn drop_config_for(slot: Slot) -> anyhow::Result<()> {
    remove_durably(&kept_path(slot))
}

/// For a file directly in STATE, which need not exist.
pub(super) fn remove_durably(path: &Path) -> anyhow::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => Ok(removed.and_then(|()| std::fs::File::open(paths::STATE)?.sync_all())?),
    }
}

/// The saved config, or the kept one if this release cannot read that.
fn choose(saved: &Path, kept: Option<&Path>) -> anyhow::Result<Option<StoredConfig>> {
    let saved = StoredConfig::read(saved);
    let kept = match &saved {
        Ok(saved) if saved.as_ref().is_none_or(StoredConfig::is_readable) => None,
        _ => kept.and_then(|kept| StoredConfig::read(kept).ok()?),
    };
    Ok(match (saved, kept) {
        // Whoever has lost the node's trust since then must not get it back.
        (Ok(Some(saved)), Some(kept)) if saved.trust().is_ok() => {
            Some(StoredConfig { documents: kept.documents, is_kept: true, ..saved })
        }
        (_, Some(kept)) => Some(StoredConfig { is_kept: true, ..kept }),
        (saved, None) => saved?,
    })
}

/// What a boot runs with when no config is on trial.
pub(super) fn good() -> anyhow::Result<Option<StoredConfig>> {
    choose(&saved_path(), crate::storage::running_slot()?.map(kept_path).as_deref())
}

pub(super) fn active() -> anyhow::Result<Option<StoredConfig>> {
    StoredConfig::read(&active_path())
}

/// What the next boot runs with, unless a trial fails.
pub fn saved_documents() -> anyhow::Result<Option<String>> {
    Ok(match Record::read()? {
        Some(record) => Some(record.config.documents.clone()),
        None => StoredConfig::read(&saved_path())?.map(|saved| saved.documents),
    })
}

/// Shows what the next boot runs with, while that is another config than this one's. It blocks.
pub(super) fn publish_next_boot(store: &Store) -> anyhow::Result<()> {
    let next = match Record::read()? {
        Some(record) if !record.outlives_this_boot() => good()?.map(|good| good.documents),
        _ => saved_documents()?,
    };
    store.remove::<MachineConfig>(MachineConfig::NEXT_BOOT);
    if let Some((next, _)) = next.zip(active()?).filter(|(next, active)| !active.is_kept && *next != active.documents) {
        let (config, documents) =
            (corten_config::parse_stored(next.as_bytes())?.config, corten_config::split(next.as_bytes())?);
        store.put(MachineConfig::NEXT_BOOT, MachineConfig { config, documents });
    }
    Ok(())
}

/// A config that the node has not settled on: one that is staged for the next boot, or on trial.
pub fn staged_documents() -> anyhow::Result<Option<String>> {
    if let Some(record) = Record::read()? {
        return Ok(Some(record.config.documents.clone()));
    }
    let both = StoredConfig::read(&saved_path())?.zip(StoredConfig::read(&active_path())?);
    Ok(both
        .filter(|(saved, active)| !active.is_kept && saved.documents != active.documents)
        .map(|(saved, _)| saved.documents))
}

/// Puts the node's config, if it has one, into the store. It blocks.
pub fn load(store: &Store) {
    store.register::<MachineConfig>();
    store.register::<CortenConfig>();
    let load = || match StoredConfig::read(&active_path())? {
        Some(active) => active.publish(store),
        None if crate::storage::mount_state()? => good()?.map_or(Ok(()), |chosen| {
            chosen.record_as_active();
            chosen.publish(store)
        }),
        None => Ok(()),
    };
    if let Err(error) = load() {
        let reason = format!("the stored config is not in use: {error:#}");
        tracing::error!("{reason}");
        store.put(CONDITION, Condition { state: ConditionState::Failing, reason });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config_text;

    #[test]
    fn a_slot_uses_its_kept_config_only_for_one_that_it_cannot_read() {
        let stored = || {
            let documents = new_config_text();
            let trust = ApiTrust::of(&corten_config::parse(documents.as_bytes()).unwrap().config).unwrap();
            StoredConfig::new(documents, &trust)
        };
        let folder = tempfile::tempdir().unwrap();
        let (saved_file, kept_file) = (folder.path().join("saved"), folder.path().join("kept"));
        let chosen = || choose(&saved_file, Some(&kept_file)).unwrap().map(|it| (it.documents, it.ca_certificate));
        let (mut saved, kept) = (stored(), stored());
        kept.write(&kept_file).unwrap();
        assert!(chosen().is_none());

        saved.write(&saved_file).unwrap();
        assert!(chosen() == Some((saved.documents.clone(), saved.ca_certificate.clone())));
        saved.documents += "\n---\napiVersion: corten/v1\nkind: OfALaterRelease\n";
        saved.write(&saved_file).unwrap();
        assert!(chosen() == Some((kept.documents.clone(), saved.ca_certificate.clone())));
        saved.format += 1;
        saved.write(&saved_file).unwrap();
        assert!(chosen() == Some((kept.documents, kept.ca_certificate)));
    }

    #[test]
    fn a_format_1_config_that_no_longer_parses_keeps_the_api_closed_to_strangers() {
        let config = corten_config::parse(new_config_text().as_bytes()).unwrap().config;
        let trust = ApiTrust::of(&config).unwrap();
        let format_1 = serde_json::json!({
            "format": 1,
            "documents": "machine: [",
            "caCertificate": trust.ca.certificate().pem(),
            "caKey": trust.ca.key().pem(),
            "acceptedCas": [],
            "names": [],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format_1.to_string()).unwrap();

        let store = Store::default();
        assert!(StoredConfig::read(file.path()).unwrap().unwrap().publish(&store).is_err());
        assert!(*store.get::<ApiTrust>(ApiTrust::ID).unwrap() == trust);
        assert!(MachineConfig::active(&store).is_none());
    }
}
