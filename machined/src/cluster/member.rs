//! A node of the cluster, as every other knows it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use corten_config::{Config, MachineType};
use corten_pki::San;
use serde::{Deserialize, Serialize};

use super::binding::everyones;
use super::ledger::Entry;
use crate::facts::{node_name, own_names, version};
use crate::machine_config::MachineConfig;
use crate::network::{HostnameStatus, NodeAddress};
use crate::runtime::{Definition, Resource, Store, Wiring};

/// By hostname.
pub type Members = BTreeMap<String, Member>;

pub fn all(store: &Store) -> Members {
    store.list::<Member>().into_iter().map(|(name, member)| (name, Member::clone(&member))).collect()
}

/// From a control plane's reply.
pub fn decode(specs: &[String]) -> Result<Members> {
    let members = specs.iter().map(|spec| serde_json::from_str::<Member>(spec));
    members.map(|member| Ok(member.map(|member| (member.hostname.clone(), member))?)).collect()
}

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

impl Entry for Member {
    const TABLE: &'static str = "members";
}

impl Member {
    pub(super) fn wire_own<'a>(wiring: &'a Wiring<'a>) -> &'a Wiring<'a> {
        wiring.input::<MachineConfig>().input::<NodeAddress>().input::<HostnameStatus>()
    }

    /// This node as it sees itself, once it has its name and an address.
    pub(super) fn own(store: &Store, config: &Config) -> Result<Option<Self>> {
        let addresses = store.get::<NodeAddress>(NodeAddress::ID).filter(|addresses| addresses.primary.is_some());
        let (Some(hostname), Some(addresses)) = (node_name(store), addresses) else { return Ok(None) };
        let mut own = Self {
            node_id: super::node_key()?.certificate.fingerprint(),
            hostname,
            role: config.machine_type(),
            operating_system: format!("Corten ({})", version()),
            addresses: addresses.all.clone(),
            aliases: Vec::new(),
            virtual_addresses: config.traffic.virtual_ips.iter().map(|shared| shared.address).collect(),
            api_server_port: config.control_plane.as_ref().map(|_| config.cluster.local_api_server_port),
        };
        let of_api_server = config.control_plane.iter().flat_map(|plane| &plane.api_server.cert_sans);
        let aliases = own_names(store).into_iter().chain(config.machine.cert_sans.iter().chain(of_api_server).cloned());
        let aliases: BTreeSet<_> = aliases.filter(|name| !own.owns(name) && !everyones().contains(name)).collect();
        own.aliases = aliases.iter().map(ToString::to_string).collect();
        Ok(Some(own))
    }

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
