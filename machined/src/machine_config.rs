//! The config that the node runs with.
//!
//! It is in the store before any controller starts. So here, and only here, absence has a meaning:
//! the node has no config.

use std::sync::Arc;

use corten_config::Config;
use serde::{Serialize, Serializer};

use crate::runtime::{Definition, Resource, Store};

#[derive(PartialEq)]
pub struct MachineConfig {
    pub config: Config,
    /// The documents that Talos clients can read, as the user wrote them.
    pub talos_documents: String,
}

impl MachineConfig {
    pub const ID: &str = "v1alpha1";

    /// `None` in maintenance mode.
    pub fn active(store: &Store) -> Option<Arc<Self>> {
        store.get(Self::ID)
    }
}

impl Serialize for MachineConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.talos_documents)
    }
}

impl Resource for MachineConfig {
    const DEFINITION: Definition =
        Definition::new("config", "MachineConfigs.config.talos.dev", "MachineConfig").aliases(&["mc", "mcs"]).sensitive();
}
