//! etcd on a control plane. It starts only where a membership was recorded, so a node that has lost
//! its data joins the others, and never founds a new cluster by itself.

mod admin;
mod binary;
mod checkup;
mod client;
mod data;
mod defrag;
mod election;
mod follower;
mod founding;
mod membership;
mod plan;
#[cfg(test)]
mod plan_tests;
mod quorum;
mod records;
mod service;
mod snapshot;
mod steward;
mod survey;
mod version;
mod view;

pub use admin::{forfeit_leadership, hand_over, has_peers, leave, leave_for_reset, must_leave, rejoin, remove_member};
pub use binary::prepare_for_upgrade;
pub use checkup::faults;
pub use data::Interruption;
pub use defrag::defragment;
pub use follower::Follower;
pub use founding::{BootstrapError, Founder, bootstrap, found_from};
pub use membership::Membership;
pub use quorum::{check_quorum, quorum_is_lost_elsewhere};
pub use records::full_key;
pub use service::{CLIENT_PORT, client_files};
pub use snapshot::{save_snapshot, snapshot, snapshot_to_disk};
pub use {
    client::{Client, call},
    election::{Leadership, Term},
    records::Change,
};

use crate::runtime::Runtime;

pub const SERVICE: &str = "etcd";
const DATA: &str = "/var/lib/etcd";

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(service::EtcdService);
    runtime.spawn(binary::BinaryChooser);
    runtime.spawn(steward::Steward::default());
    runtime.spawn(defrag::Defragmenter);
    runtime.store().register::<Leadership>();
    tokio::spawn(election::stand(runtime.store().clone()));
}
