//! A node of the cluster, as every other knows it.
#![allow(dead_code)]

use std::net::IpAddr;

use corten_config::MachineType;
use corten_pki::San;
use serde::{Deserialize, Serialize};

use crate::runtime::{Definition, Resource};

/// The id is the hostname. etcd and STATE hold it in this form too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The fingerprint of the key that the name is bound to.
    pub node_id: String,
    pub hostname: String,
    #[serde(rename = "machineType")]
    pub role: MachineType,
    pub operating_system: String,
    /// Best first.
    pub addresses: Vec<IpAddr>,
    /// The other names and addresses in its certificates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The virtual IPs that a control plane may hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub virtual_addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_server_port: Option<u16>,
}

impl Resource for Member {
    const DEFINITION: Definition = Definition::new("cluster", "Members.cluster.talos.dev", "Member").columns(&[
        ("Hostname", "{.hostname}"),
        ("Machine Type", "{.machineType}"),
        ("OS", "{.operatingSystem}"),
        ("Addresses", "{.addresses}"),
    ]);
}

impl Member {
    pub fn is_control_plane(&self) -> bool {
        self.role == MachineType::ControlPlane
    }

    /// Every name and address that is bound to it.
    pub fn sans(&self) -> impl Iterator<Item = San> {
        let names = [&self.hostname].into_iter().chain(&self.aliases).filter_map(|name| name.parse().ok());
        names.chain(self.addresses.iter().copied().map(San::Ip))
    }

    pub fn owns(&self, name: &San) -> bool {
        self.sans().any(|own| own == *name)
    }
}
