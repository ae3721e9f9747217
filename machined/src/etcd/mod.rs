//! etcd on a control plane. It starts only where a membership was recorded, so a node that has lost
//! its data never founds a new cluster by itself.

mod membership;
mod service;

pub use membership::{BootstrapError, Membership, bootstrap};
pub use service::{CLIENT_PORT, EtcdService, client_files};

pub const SERVICE: &str = "etcd";
const DATA: &str = "/var/lib/etcd";
