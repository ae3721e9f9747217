//! What a node records of its place in the cluster.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use corten_node::{accounts, paths};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::DATA;
use super::view::Id;
use crate::facts::kubernetes_config;
use crate::runtime::{Definition, Resource, Store};
use crate::services::private_folder;

const FORMAT: u32 = 1;

/// The record that makes this node a member. It lies in etcd's folder, and so shares the data's fate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    pub name: String,
    /// etcd remembers the address that a member was added with, so we do too.
    pub peer_address: IpAddr,
    /// A founder learns them from its etcd.
    pub ids: Option<Ids>,
    /// A founder's. etcd makes the cluster's id from it, which would otherwise be that of any earlier cluster here.
    pub token: Option<String>,
    /// A joiner's: the members that etcd must find at its first start. It stays, so that etcd's flags never change.
    pub initial_cluster: Option<String>,
    #[serde(default)]
    pub is_learner: bool,
    /// Whether Kubernetes' controllers elect a leader. They do from the moment that there is a second member.
    #[serde(default)]
    pub elects: bool,
    /// See [`super::view::Announcement`].
    pub restored_at: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    pub cluster: Id,
    pub member: Id,
}

impl Resource for Membership {
    const DEFINITION: Definition = Definition::new("etcd", "EtcdMemberships.etcd.corten.dev", "EtcdMembership")
        .columns(&[("Name", "{.name}"), ("Peer address", "{.peerAddress}"), ("Learner", "{.isLearner}")]);
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    fields: T,
}

fn decode<T: DeserializeOwned>(stored: &[u8]) -> anyhow::Result<T> {
    let Stored::<serde_json::Value> { format, fields } = serde_json::from_slice(stored)?;
    ensure!(format == FORMAT, "it has format {format}, from a later release");
    Ok(serde_json::from_value(fields)?)
}

pub(super) fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        stored => decode(&stored?).map(Some).with_context(|| format!("reading {}", path.display())),
    }
}

pub(super) fn save(path: &Path, fields: &impl Serialize) -> anyhow::Result<()> {
    corten_node::fs::ensure(path, &serde_json::to_vec(&Stored { format: FORMAT, fields })?, 0o600, None)?;
    Ok(())
}

pub(super) fn marker_path() -> PathBuf {
    Path::new(DATA).join("corten-membership.json")
}

/// Whether etcd has a log, and so ignores its `--initial-*` flags.
pub(super) fn has_log() -> bool {
    Path::new(DATA).join("member/wal").exists()
}

impl Membership {
    pub const ID: &str = "local";

    pub(super) fn new(name: &str, peer_address: IpAddr) -> Self {
        let (ids, token, initial_cluster, restored_at) = Default::default();
        let name = name.to_owned();
        Self { name, peer_address, ids, token, initial_cluster, is_learner: false, elects: false, restored_at }
    }

    pub fn load() -> anyhow::Result<Option<Self>> {
        // A voter that has lost its log must never start: it would found a cluster anew, or break its word to raft.
        Ok(load::<Self>(&marker_path())?.filter(|it| it.ids.is_none() || it.is_learner || has_log()))
    }

    pub(super) fn save(self, store: &Store) -> anyhow::Result<()> {
        private_folder(DATA, accounts::ETCD)?;
        save(&marker_path(), &self).context("recording the membership")?;
        store.put(Self::ID, self);
        Ok(())
    }

    /// Whether this node is a member and its config has it run etcd.
    pub fn is_active(store: &Store) -> anyhow::Result<bool> {
        let is_control_plane = kubernetes_config(store).is_some_and(|active| active.config.control_plane.is_some());
        Ok(is_control_plane && Self::load()?.is_some())
    }
}

/// Kept in STATE, so that a node that has lost EPHEMERAL finds its way back.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Acquaintances {
    /// The other members.
    pub peers: Vec<IpAddr>,
    /// The member that this node is or last was.
    pub own_id: Option<Id>,
}

impl Acquaintances {
    fn path() -> PathBuf {
        Path::new(paths::STATE).join("etcd-peers.json")
    }

    pub fn load() -> anyhow::Result<Self> {
        Ok(load(&Self::path())?.unwrap_or_default())
    }

    pub fn save(&self) -> anyhow::Result<()> {
        save(&Self::path(), self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        let stored = r#"{"format":1,"name":"cp-1","peerAddress":"10.5.0.2"}"#;
        assert_eq!(decode::<Membership>(stored.as_bytes()).unwrap(), Membership::new("cp-1", [10, 5, 0, 2].into()));
        assert!(decode::<Membership>(stored.replace(":1,", ":2,").as_bytes()).is_err());
    }

    #[test]
    fn a_full_record_reads_back_and_keeps_the_fields_of_the_first_release() {
        let (folder, ids) = (tempfile::tempdir().unwrap(), Ids { cluster: Id(u64::MAX), member: Id(1) });
        let path = folder.path().join("marker");
        let full = Membership { ids: Some(ids), elects: true, ..Membership::new("cp-1", [10, 5, 0, 2].into()) };
        save(&path, &full).unwrap();
        assert_eq!(load(&path).unwrap(), Some(full));
        let text = std::fs::read_to_string(path).unwrap();
        assert!(text.starts_with(r#"{"format":1,"name":"cp-1","peerAddress":"10.5.0.2","#), "{text}");
    }
}
