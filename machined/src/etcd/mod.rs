//! etcd on a control plane. It starts only where a membership was recorded, so a node that has lost
//! its data never founds a new cluster by itself.

mod binary;
mod client;
#[allow(dead_code)]
mod election;
mod membership;
mod quorum;
#[allow(dead_code)]
mod records;
mod service;
mod snapshot;
mod version;

pub use binary::prepare_for_upgrade;
pub use membership::{BootstrapError, Membership, bootstrap};
pub use quorum::check_quorum;
pub use service::{CLIENT_PORT, client_files};
pub use snapshot::{snapshot, snapshot_to_disk};
#[allow(unused_imports)]
pub use {
    client::{Client, call},
    election::{Leadership, Term},
    records::{Change, Record, Watch},
};

use crate::runtime::Runtime;

pub const SERVICE: &str = "etcd";
const DATA: &str = "/var/lib/etcd";

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(service::EtcdService);
    runtime.spawn(binary::BinaryChooser);
    runtime.store().register::<Leadership>();
    tokio::spawn(election::stand(runtime.store().clone()));
}
