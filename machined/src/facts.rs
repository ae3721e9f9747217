//! What several domains need to know about the node before they can act.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use corten_config::{Config, ControlPlane, SubnetFilter};
use corten_node::bundle::Bundle;
pub use corten_node::image::ARCHITECTURE;
use corten_node::image::Image;
use corten_node::{cmdline, paths};
use corten_pki::San;

use crate::cluster::WorkerCertificates;
use crate::machine_config::MachineConfig;
use crate::network::{HostnameStatus, NodeAddress};
use crate::runtime::{Store, Wiring};
use crate::storage::VolumeStatus;

pub fn ephemeral_is_ready(store: &Store) -> bool {
    store.get::<VolumeStatus>(VolumeStatus::EPHEMERAL).is_some_and(|volume| volume.ready)
}

pub fn bundle() -> anyhow::Result<&'static Bundle> {
    static BUNDLE: LazyLock<std::io::Result<Bundle>> =
        LazyLock::new(|| Ok(serde_json::from_slice(&std::fs::read(paths::BUNDLE)?)?));
    BUNDLE.as_ref().map_err(|error| anyhow::anyhow!("reading {}: {error}", paths::BUNDLE))
}

pub fn image() -> anyhow::Result<&'static Image> {
    static IMAGE: LazyLock<std::io::Result<Image>> =
        LazyLock::new(|| Ok(serde_json::from_slice(&std::fs::read(paths::IMAGE)?)?));
    IMAGE.as_ref().map_err(|error| anyhow::anyhow!("reading {}: {error}", paths::IMAGE))
}

/// The release that this node runs.
pub fn version() -> &'static str {
    image().map_or("unknown", |image| &image.version)
}

/// Every name and address by which this node may be called.
pub fn own_names(store: &Store) -> Vec<San> {
    let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned(), "::1".to_owned()];
    if let Some(name) = store.get::<HostnameStatus>(HostnameStatus::ID) {
        names.push(name.hostname.clone());
        names.extend(name.domain.iter().map(|domain| format!("{}.{domain}", name.hostname)));
    }
    if let Some(addresses) = store.get::<NodeAddress>(NodeAddress::ID) {
        names.extend(addresses.all.iter().map(ToString::to_string));
    }
    names.extend(cmdline::values(&cmdline::read().unwrap_or_default(), cmdline::EXTERNAL_ADDRESS).map(str::to_owned));
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

/// Its name among the members, in Kubernetes and in etcd, once that has settled.
pub fn node_name(store: &Store) -> Option<String> {
    let name = store.get::<HostnameStatus>(HostnameStatus::ID).filter(|name| name.settled)?;
    let is_full = MachineConfig::active(store).is_some_and(|active| active.config.machine.kubelet.register_with_fqdn);
    let domain = name.domain.as_ref().filter(|_| is_full).map(|domain| format!(".{domain}")).unwrap_or_default();
    Some(format!("{}{domain}", name.hostname).to_ascii_lowercase())
}

/// Why there are no [`NodeFacts`].
pub enum NoFacts {
    /// The node has no config, or its config turns Kubernetes off.
    Off,
    Waiting(&'static str),
}

/// A node with all that Kubernetes needs of it.
#[derive(Clone)]
pub struct NodeFacts {
    active: Arc<MachineConfig>,
    /// Its name in Kubernetes and in etcd.
    pub name: String,
    pub addresses: Arc<NodeAddress>,
    pub own_names: Vec<San>,
    /// Empty on a control plane, which issues its own.
    pub issued: Arc<WorkerCertificates>,
}

/// The config, if it asks for Kubernetes.
pub fn kubernetes_config(store: &Store) -> Option<Arc<MachineConfig>> {
    MachineConfig::active(store).filter(|active| active.config.kubernetes_enabled)
}

impl NodeFacts {
    pub fn wire<'a>(wiring: &'a Wiring<'a>) -> &'a Wiring<'a> {
        wiring.input::<WorkerCertificates>();
        wiring.input::<crate::time::TimeStatus>().input::<crate::firewall::FirewallStatus>();
        wiring.input::<MachineConfig>().input::<VolumeStatus>().input::<HostnameStatus>().input::<NodeAddress>()
    }

    pub fn gather(store: &Store) -> Result<Self, NoFacts> {
        let active = kubernetes_config(store).ok_or(NoFacts::Off)?;
        if !ephemeral_is_ready(store) {
            return Err(NoFacts::Waiting("EPHEMERAL to be mounted"));
        }
        let addresses = store.get::<NodeAddress>(NodeAddress::ID).filter(|addresses| addresses.primary.is_some());
        let addresses = addresses.ok_or(NoFacts::Waiting("a network address"))?;
        if crate::firewall::is_pending(store, &active.config) {
            return Err(NoFacts::Waiting("the firewall"));
        }
        if crate::time::is_pending(store) {
            return Err(NoFacts::Waiting("the clock to be set (`osctl get conditions time`)"));
        }
        let name = node_name(store).ok_or(NoFacts::Waiting("the node's name to settle"))?;
        let issued: Arc<WorkerCertificates> = store.get(WorkerCertificates::ID).unwrap_or_default();
        if active.config.control_plane.is_none() && issued.find(&crate::kubernetes::kubelet_request(&name)).is_none() {
            return Err(NoFacts::Waiting("its certificates from a control plane"));
        }
        Ok(Self { active, name, addresses, own_names: own_names(store), issued })
    }

    pub fn is_control_plane(&self) -> bool {
        self.config().control_plane.is_some()
    }

    pub fn as_control_plane(&self) -> Option<ControlPlaneFacts> {
        Some(ControlPlaneFacts { control_plane: self.config().control_plane.clone()?, node: self.clone() })
    }

    pub fn config(&self) -> &Config {
        &self.active.config
    }

    /// The addresses that the filter allows, best first.
    pub fn addresses_in(&self, filter: &SubnetFilter) -> impl Iterator<Item = IpAddr> {
        self.addresses.primary.iter().chain(&self.addresses.all).copied().filter(|address| filter.allows(*address))
    }
}

/// [`NodeFacts`] of a control plane.
pub struct ControlPlaneFacts {
    node: NodeFacts,
    pub control_plane: ControlPlane,
}

impl Deref for ControlPlaneFacts {
    type Target = NodeFacts;

    fn deref(&self) -> &NodeFacts {
        &self.node
    }
}

impl ControlPlaneFacts {
    pub fn wire<'a>(wiring: &'a Wiring<'a>) -> &'a Wiring<'a> {
        NodeFacts::wire(wiring)
    }

    /// [`NoFacts::Off`] on a worker.
    pub fn gather(store: &Store) -> Result<Self, NoFacts> {
        let control_plane = kubernetes_config(store).and_then(|active| active.config.control_plane.clone());
        Ok(Self { control_plane: control_plane.ok_or(NoFacts::Off)?, node: NodeFacts::gather(store)? })
    }
}
