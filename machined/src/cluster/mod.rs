//! Who is in the cluster, and how a node gets in.
//!
//! A control plane enters itself in the [`ledger`], and binds the names and addresses of the workers that call it.
//! A worker calls one every few seconds, for its certificates and the list of members.

mod admission;
mod binding;
mod certificates;
mod control_plane;
mod join;
mod ledger;
mod member;
mod reach;
mod stored;
mod token_text;
pub mod tokens;
mod worker;

pub use admission::{Application, Grant, admit, forget, list_members, release};
pub use binding::Claim;
pub use certificates::WorkerCertificates;
pub use join::join;
pub use member::Member;
pub use reach::control_plane_addresses;
pub use stored::{load, node_key};

use std::time::Duration;

use corten_api::corten::LeaveRequest;

use crate::machine_config::MachineConfig;
use crate::runtime::{Runtime, Store};

const LEAVE_WITHIN: Duration = Duration::from_secs(10);

/// A refusal that trying again does not change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(control_plane::ControlPlaneMembers::default());
    runtime.spawn(worker::WorkerSync::default());
}

/// Frees this node's name, before a reset erases the key that it is bound to.
pub async fn leave(store: &Store) {
    let leave = async {
        let Some(active) = MachineConfig::active(store) else { return Ok(()) };
        let (caller, others) = (reach::Caller::of_node(&active.config)?, reach::other_control_planes(store));
        if others.is_empty() {
            return Ok(());
        }
        caller.ask(others, |mut client| async move { client.leave(LeaveRequest {}).await }, |_| true).await.map(drop)
    };
    if let Err(error) = async { tokio::time::timeout(LEAVE_WITHIN, leave).await? }.await {
        tracing::warn!("the node's name stays bound until `osctl member remove`: {error:#}");
    }
}
