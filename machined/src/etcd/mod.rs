//! etcd on a control plane. It starts only where a membership was recorded, so a node that has lost
//! its data never founds a new cluster by itself.

mod client;
mod membership;
mod quorum;
mod service;
mod snapshot;
mod upgrade;
mod version;

pub use membership::{BootstrapError, Membership, bootstrap};
pub use quorum::check_quorum;
pub use service::{CLIENT_PORT, EtcdService, client_files};
pub use snapshot::{snapshot, snapshot_to_disk};
pub use upgrade::prepare_for_upgrade;

pub const SERVICE: &str = "etcd";
const DATA: &str = "/var/lib/etcd";
