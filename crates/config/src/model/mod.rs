//! What a machine config means, whichever form it was written in.
//!
//! Defaults are applied and values are checked, so the code that reads this handles no bad input.

mod bond;
mod cluster;
mod firewall;
mod host;
mod host_services;
mod image;
mod link;
mod logging;
mod machine;
mod network;
mod proxies;
mod registry;
mod runtime;
mod traffic;

use std::collections::BTreeMap;

pub use bond::*;
pub use cluster::*;
pub use firewall::*;
pub use host::*;
pub use host_services::*;
pub use image::*;
pub use link::*;
pub use logging::*;
pub use machine::*;
pub use network::*;
pub use proxies::*;
pub use registry::*;
pub use runtime::*;
pub use traffic::*;

/// Command-line flags by name, without the leading `--`.
pub type Args = BTreeMap<String, String>;

/// A part of the config that is handed to Kubernetes as it is.
pub type Object = serde_json::Map<String, serde_json::Value>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub machine: Machine,
    pub logging: Logging,
    pub network: Network,
    pub firewall: Firewall,
    pub host_dns: HostDns,
    pub time: TimeSync,
    pub registries: Registries,
    pub cluster: Cluster,
    pub traffic: Traffic,
    /// `None` on a worker.
    pub control_plane: Option<ControlPlane>,
    /// When false, the node runs only its API.
    pub kubernetes_enabled: bool,
}

impl Config {
    /// Whether Kubernetes has a Node for this machine.
    pub fn registers_node(&self) -> bool {
        self.kubernetes_enabled && !self.machine.kubelet.skip_node_registration
    }

    pub fn machine_type(&self) -> MachineType {
        if self.control_plane.is_some() { MachineType::ControlPlane } else { MachineType::Worker }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MachineType {
    ControlPlane,
    Worker,
}

impl MachineType {
    /// The value of `machine.type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ControlPlane => "controlplane",
            Self::Worker => "worker",
        }
    }
}
