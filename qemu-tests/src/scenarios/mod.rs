//! The tests. Those that take a provisioner have one body for both.

pub mod applying;
pub mod availability;
pub mod backups;
pub mod bad_upgrades;
pub mod by_hand;
pub mod certificates;
pub mod config_keys;
pub mod disks;
pub mod drain;
pub mod etcd;
pub mod etcd_space;
pub mod fallback;
pub mod host_kernel;
pub mod host_services;
pub mod joining;
pub mod kubernetes;
pub mod life;
pub mod links;
pub mod members;
pub mod network;
mod node_checks;
pub mod pod_network;
pub mod provisioner;
pub mod reset;
pub mod reverting;
pub mod rolling_kubernetes;
pub mod upgrades;
