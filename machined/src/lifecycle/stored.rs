//! The config in STATE, and in `/run` the one that this boot runs with.
//!
//! The two differ while a config is staged. Each holds the API's trust apart from the config's text, so
//! that a config which no longer parses still leaves the node in its owner's hands, and no one else's.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use corten_node::paths;
use corten_pki::{Certificate, CertificateAuthority, PrivateKey};
use serde::{Deserialize, Serialize};

use super::ApiTrust;
use crate::machine_config::MachineConfig;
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
}

fn saved_path() -> PathBuf {
    Path::new(paths::STATE).join(FILE)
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
        self.write(&saved_path())
    }

    fn trust(&self) -> anyhow::Result<ApiTrust> {
        Ok(ApiTrust {
            ca: CertificateAuthority::new(
                Certificate::from_pem(&self.ca_certificate)?,
                PrivateKey::from_pem(&self.ca_key)?,
            )?,
            accepted: self.accepted_cas.iter().map(Certificate::from_pem).collect::<Result<_, _>>()?,
            names: self.names.iter().filter_map(|name| name.parse().ok()).collect(),
        })
    }

    fn publish(&self, store: &Store) -> anyhow::Result<()> {
        store.put(ApiTrust::ID, self.trust()?);
        let bytes = self.documents.as_bytes();
        let config = corten_config::parse(bytes).context("it is not valid; apply a corrected one")?.config;
        store.put(MachineConfig::ID, MachineConfig { config, documents: corten_config::split(bytes)? });
        store.remove::<Condition>(CONDITION);
        Ok(())
    }

    /// Makes it the config that the node runs with.
    pub fn activate(&self, store: &Store) -> anyhow::Result<()> {
        if let Err(error) = self.write(&active_path()) {
            // Without the copy the next machined reads STATE, which beats reading an outdated copy.
            tracing::warn!("{error:#}");
            let _ = std::fs::remove_file(active_path());
        }
        self.publish(store)
    }
}

/// Puts the node's config, if it has one, into the store. It blocks.
pub fn load(store: &Store) {
    store.register::<MachineConfig>();
    let load = || match StoredConfig::read(&active_path())? {
        Some(active) => active.publish(store),
        None if crate::storage::mount_state()? => {
            StoredConfig::read(&saved_path())?.map_or(Ok(()), |saved| saved.activate(store))
        }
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
    use crate::lifecycle::apply::tests::{control_plane, secrets};

    #[test]
    fn a_format_1_config_that_no_longer_parses_keeps_the_api_closed_to_strangers() {
        let config = corten_config::parse(control_plane(&secrets()).as_bytes()).unwrap().config;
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
