//! The config that the node runs with.
//!
//! It is in the store before any controller starts. So here, and only here, absence has a meaning:
//! the node has no config.

use std::sync::Arc;

use corten_config::{Config, Split};
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::runtime::{Definition, Resource, Store};

#[derive(PartialEq)]
pub struct MachineConfig {
    pub config: Config,
    /// As the user wrote them.
    pub documents: Split,
}

impl MachineConfig {
    pub const ID: &str = "v1alpha1";
    /// Exists only while the next boot would run with another config.
    pub const NEXT_BOOT: &str = "persistent";

    /// `None` in maintenance mode.
    pub fn active(store: &Store) -> Option<Arc<Self>> {
        store.get(Self::ID)
    }
}

/// Talos clients refuse kinds that they do not know, so only their documents are shown.
impl Serialize for MachineConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.documents.talos)
    }
}

impl Resource for MachineConfig {
    const DEFINITION: Definition = Definition::new("config", "MachineConfigs.config.talos.dev", "MachineConfig")
        .aliases(&["mc", "mcs"])
        .sensitive();
}

/// The `corten/v1` documents of the config that the node runs with, if it has any.
#[derive(PartialEq, Serialize)]
pub struct CortenConfig {
    documents: String,
}

impl CortenConfig {
    pub fn of(documents: &Split) -> Option<Self> {
        (!documents.corten.is_empty()).then(|| Self { documents: documents.corten.clone() })
    }
}

impl Resource for CortenConfig {
    const DEFINITION: Definition =
        Definition::new("config", "CortenConfigs.config.corten.dev", "CortenConfig").sensitive();
}

pub fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

#[cfg(test)]
pub mod tests {
    use corten_config::{Config, GenerateOptions, MachineType, SecretsBundle};

    /// A control plane's config, with new secrets.
    pub fn new_config_text() -> String {
        let secrets = SecretsBundle::generate(std::time::SystemTime::now()).unwrap();
        let options = GenerateOptions::new("test", corten_config::parse_endpoint("https://192.0.2.1:6443").unwrap());
        corten_config::generate(&options, &secrets, MachineType::ControlPlane)
    }

    pub fn new_config() -> Config {
        corten_config::parse(new_config_text().as_bytes()).unwrap().config
    }
}
