//! Starting a cluster: an empty one, or one from restored data.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use corten_node::accounts;

use super::DATA;
use super::data::{self, Fate, Pause};
use super::membership::{Acquaintances, Membership};
use super::service::{advertisable, peer_url};
use super::survey::{Silence, Survey};
use crate::facts::ControlPlaneFacts;
use crate::runtime::Store;
use crate::services::private_folder;

#[derive(Debug, thiserror::Error)]
pub enum BootstrapError {
    #[error("the cluster is already bootstrapped, which is done once, on one node. `osctl health` shows how it is")]
    AlreadyDone,
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// What restored data must be made for.
pub struct Founder {
    pub name: String,
    pub peer_url: String,
    /// For `--initial-cluster-token`.
    pub token: String,
}

fn first_member(node: &ControlPlaneFacts) -> anyhow::Result<Membership> {
    let address = advertisable(node).first().copied();
    let address = address.context("no address of this node is in cluster.etcd.advertisedSubnets and listenSubnets")?;
    Ok(Membership { token: Some(uuid::Uuid::new_v4().to_string()), ..Membership::new(&node.name, address) })
}

/// Refuses if a cluster is in reach, and otherwise tells why each control plane gave no sign of one.
async fn look_around(
    store: &Store,
    node: &ControlPlaneFacts,
) -> Result<Vec<(std::net::IpAddr, Silence)>, BootstrapError> {
    let misses =
        Survey::new(node)?.find(store, &Acquaintances::load()?).await.err().ok_or(BootstrapError::AlreadyDone)?;
    match misses.0.iter().find(|(_, silence)| *silence == Silence::Foreign) {
        Some((address, silence)) => Err(anyhow!("{address} {silence}. Check cluster.controlPlane.endpoint").into()),
        None => Ok(misses.0),
    }
}

fn begin(store: &Store, membership: Membership) -> anyhow::Result<()> {
    data::set_departed(false)?;
    membership.save(store)
}

/// Makes this node the first member of a new cluster, unless another control plane may hold one.
pub async fn bootstrap(store: &Store, node: &ControlPlaneFacts) -> Result<(), BootstrapError> {
    let _turn = data::lock().await;
    if Membership::load()?.is_some() || data::folder().exists() {
        return Err(BootstrapError::AlreadyDone);
    }
    let (membership, known) = (first_member(node)?, Acquaintances::load()?);
    for (address, silence) in look_around(store, node).await? {
        // An endpoint that is a virtual IP has no host before there is a cluster. A stopped etcd keeps its data.
        if silence == Silence::NoQuorum || known.peers.contains(&address) {
            return Err(BootstrapError::Other(anyhow!(
                "the control plane {address} {silence}, and may hold the cluster's data. Bring it back, or use \
                 `osctl bootstrap --recover-from`. To start afresh, reset the control planes first, STATE included"
            )));
        }
    }
    Ok(begin(store, membership)?)
}

/// Makes this node the only member of a cluster with restored data. The other control planes then join it.
///
/// `restore` returns a `member` folder on EPHEMERAL. Nothing has changed if it fails.
pub async fn found_from(
    store: &Store,
    node: &ControlPlaneFacts,
    restore: impl AsyncFnOnce(&Founder) -> anyhow::Result<PathBuf>,
) -> Result<(), BootstrapError> {
    let _turn = data::lock().await;
    look_around(store, node).await?;
    let membership = Membership { restored_at: Some(jiff::Timestamp::now().as_second()), ..first_member(node)? };
    let (peer_url, token) = (peer_url(membership.peer_address), membership.token.clone().unwrap_or_default());
    let restored = restore(&Founder { name: node.name.clone(), peer_url, token }).await?;
    // A restore can take minutes, in which the other control planes may have come back.
    look_around(store, node).await?;

    let pause = Pause::begin(store).await?;
    pause.clear(Fate::SetAside).await?;
    private_folder(DATA, accounts::ETCD)?;
    std::fs::rename(restored, data::folder()).context("moving the restored data into place")?;
    Ok(begin(store, membership)?)
}
