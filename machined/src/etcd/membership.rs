//! The record that makes this node a member. It lies in etcd's folder, and so shares the data's fate.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use corten_node::accounts;
use serde::{Deserialize, Serialize};

use super::DATA;
use crate::facts::{ControlPlaneFacts, kubernetes_config};
use crate::runtime::{Definition, Resource, Store};
use crate::services::private_folder;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    format: u32,
    pub name: String,
    /// etcd remembers the address that a member was added with, so we do too.
    pub peer_address: IpAddr,
}

impl Resource for Membership {
    const DEFINITION: Definition = Definition::new("etcd", "EtcdMemberships.etcd.corten.dev", "EtcdMembership")
        .columns(&[("Name", "{.name}"), ("Peer address", "{.peerAddress}")]);
}

fn path() -> PathBuf {
    Path::new(DATA).join("corten-membership.json")
}

impl Membership {
    pub const ID: &str = "local";

    pub fn load() -> anyhow::Result<Option<Self>> {
        match std::fs::read(path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            stored => Self::decode(&stored?).map(Some).with_context(|| format!("reading {}", path().display())),
        }
    }

    /// Whether this node is a member and its config has it run etcd.
    pub fn is_active(store: &Store) -> anyhow::Result<bool> {
        let is_control_plane = kubernetes_config(store).is_some_and(|active| active.config.control_plane.is_some());
        Ok(is_control_plane && Self::load()?.is_some())
    }

    fn decode(stored: &[u8]) -> anyhow::Result<Self> {
        let membership: Self = serde_json::from_slice(stored)?;
        ensure!(membership.format == FORMAT, "it has format {}, from a later release", membership.format);
        Ok(membership)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BootstrapError {
    #[error("this node is already bootstrapped: a cluster is bootstrapped once. `osctl health` shows how it is")]
    AlreadyDone,
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// Makes this node the first member of a new cluster. It never yields, so two calls cannot both pass.
pub fn bootstrap(store: &Store, node: &ControlPlaneFacts) -> Result<(), BootstrapError> {
    if path().exists() || Path::new(DATA).join("member").exists() {
        return Err(BootstrapError::AlreadyDone);
    }
    let peer_address = node.addresses_in(&node.control_plane.etcd.advertised_subnets).next();
    let peer_address =
        peer_address.ok_or_else(|| anyhow!("no address of this node is in cluster.etcd.advertisedSubnets"))?;
    let membership = Membership { format: FORMAT, name: node.name.clone(), peer_address };
    private_folder(DATA, accounts::ETCD)?;
    let record = serde_json::to_vec(&membership).context("encoding the membership")?;
    corten_node::fs::replace(&path(), &record, 0o600, None).context("recording the membership")?;
    store.put(Membership::ID, membership);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        let stored = r#"{"format":1,"name":"cp-1","peerAddress":"10.5.0.2"}"#;
        let expected = Membership { format: 1, name: "cp-1".to_owned(), peer_address: [10, 5, 0, 2].into() };
        assert_eq!(Membership::decode(stored.as_bytes()).unwrap(), expected);
        assert!(Membership::decode(stored.replace(":1,", ":2,").as_bytes()).is_err());
    }
}
