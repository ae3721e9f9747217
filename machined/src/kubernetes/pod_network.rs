//! The built-in pod network: a bridge with addresses from the Node's range, VXLAN to the other nodes, and NAT for
//! what leaves the cluster.

use std::path::Path;

use corten_config::Cni;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::pod_peers::{self, PodPeer};
use super::tunnel_plan::{self, Entry, Tunnel};
use super::{KubernetesNode, tunnel};
use crate::containers::Containerd;
use crate::facts::{NoFacts, NodeFacts};
use crate::network::{AddressStatus, ExtraRoute, LinkStatus};
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::task::OwnedTask;
use crate::tool;

const CNI_FILE: &str = "/etc/cni/net.d/10-corten.conflist";
const SERVICE_ROUTE_METRIC: u32 = 8192;

/// With room for the tunnel's headers, so that a pod's packets also fit between nodes.
fn pod_mtu(store: &Store, node: &NodeFacts) -> u32 {
    let is_ipv4 = node.config().cluster.service_subnets.first().is_some_and(|subnet| subnet.addr().is_ipv4());
    let address = node.addresses_in(&node.config().machine.kubelet.node_ip_subnets).find(|ip| ip.is_ipv4() == is_ipv4);
    let status = store.list::<AddressStatus>().into_iter().find(|(_, status)| Some(status.address.addr()) == address);
    let link = status.and_then(|(_, status)| store.get::<LinkStatus>(&status.link_name));
    // An address on loopback says nothing of the link that the packets take.
    let link_mtu = link.map(|link| link.mtu).filter(|mtu| *mtu <= u16::MAX.into()).unwrap_or(node.addresses.mtu);
    link_mtu.saturating_sub(if is_ipv4 { 50 } else { 70 }).max(1280)
}

fn cni_settings(node_subnets: &[IpNet], mtu: u32) -> Value {
    let ranges: Vec<_> = node_subnets.iter().map(|subnet| json!([{ "subnet": subnet }])).collect();
    json!({
        "cniVersion": "1.0.0",
        "name": "corten",
        "plugins": [
            {
                "type": "bridge",
                "bridge": "cni0",
                "isDefaultGateway": true,
                "hairpinMode": true,
                // A Node that was deleted comes back with another subnet.
                "forceAddress": true,
                "mtu": mtu,
                // No pod survives a boot, so its leases should not either.
                "ipam": { "type": "host-local", "ranges": ranges, "dataDir": "/run/cni/networks" },
            },
            { "type": "portmap", "backend": "nftables", "capabilities": { "portMappings": true } },
        ],
    })
}

fn configured_subnets(path: &Path) -> Vec<IpNet> {
    let settings: Value =
        std::fs::read(path).ok().and_then(|file| serde_json::from_slice(&file).ok()).unwrap_or_default();
    let ranges = settings["plugins"][0]["ipam"]["ranges"].as_array().into_iter().flatten();
    ranges.filter_map(|range| range[0]["subnet"].as_str()?.parse().ok()).collect()
}

/// One transaction that replaces our table. With no subnets it removes it.
fn nat_rules(pod_subnets: &[IpNet]) -> String {
    let mut rules = "add table inet corten-pods\ndelete table inet corten-pods\n".to_owned();
    if !pod_subnets.is_empty() {
        rules += "add table inet corten-pods\n";
        rules += "add chain inet corten-pods outbound { type nat hook postrouting priority srcnat + 1; }\n";
    }
    for subnet in pod_subnets {
        let (ip, multicast) = if subnet.addr().is_ipv4() { ("ip", "224.0.0.0/4") } else { ("ip6", "ff00::/8") };
        rules += &format!(
            "add rule inet corten-pods outbound {ip} saddr {subnet} {ip} daddr != {subnet} {ip} daddr != {multicast} masquerade fully-random\n"
        );
    }
    rules
}

#[derive(Default)]
pub struct PodNetwork {
    loaded_rules: Option<String>,
    /// Subnets that the Node no longer has, and that pods may still be in.
    abandoned: Vec<IpNet>,
}

impl Controller for PodNetwork {
    const NAME: &'static str = "pod-network";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<KubernetesNode>().input::<LinkStatus>().output::<ExtraRoute>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let node = match NodeFacts::gather(pass) {
            Ok(node) => node,
            Err(why) => {
                match why {
                    NoFacts::Off => pass.replace_all::<ExtraRoute>([]),
                    NoFacts::Waiting(reason) => pass.waiting(reason),
                }
                return Ok(());
            }
        };
        let cluster = &node.config().cluster;

        // The node must find some route to a Service's address before the proxy's rules can rewrite it.
        let is_routed = |subnet: &IpNet| {
            node.addresses.has_default_route
                && node.addresses.primary.is_some_and(|ip| ip.is_ipv4() == subnet.addr().is_ipv4())
        };
        pass.replace_all(node.addresses.primary_link.iter().flat_map(|link| {
            let route =
                |subnet: &IpNet| ExtraRoute { destination: *subnet, link: link.clone(), metric: SERVICE_ROUTE_METRIC };
            cluster
                .service_subnets
                .iter()
                .filter(|subnet| !is_routed(subnet))
                .map(move |subnet| (subnet.to_string(), route(subnet)))
        }));

        let is_built_in = cluster.cni == Cni::BuiltIn;
        let rules = nat_rules(if is_built_in { &cluster.pod_subnets } else { &[] });
        if self.loaded_rules.as_ref() != Some(&rules) {
            tool::run("nft", &["--file", "-"], &rules).await?;
            self.loaded_rules = Some(rules);
        }

        let path = Path::new(CNI_FILE);
        match pass.get::<KubernetesNode>(&node.name).filter(|object| !object.pod_subnets.is_empty()) {
            _ if !is_built_in && path.exists() => std::fs::remove_file(path)?,
            _ if !is_built_in => {}
            None => pass.waiting("the controller manager to give the node a pod subnet"),
            Some(object) => {
                self.abandoned.extend(configured_subnets(path));
                self.abandoned.retain(|subnet| !object.pod_subnets.contains(subnet));
                let settings = cni_settings(&object.pod_subnets, pod_mtu(pass, &node));
                corten_node::fs::ensure(path, format!("{settings:#}\n").as_bytes(), 0o644, None)?;
                if !self.abandoned.is_empty() {
                    // The kubelet starts them again, with addresses that work.
                    Containerd::connect().await?.stop_pods_in(&self.abandoned).await?;
                    self.abandoned.clear();
                }
            }
        }
        Ok(())
    }
}

/// One transaction that replaces our table. VXLAN has no authentication, so only nodes may send to the tunnel:
/// not a stranger, and not a pod, whose packets NAT would give its node's address.
fn tunnel_rules(tunnel: Option<&Tunnel>) -> String {
    let mut rules = "add table inet corten-tunnel\ndelete table inet corten-tunnel\n".to_owned();
    let Some(tunnel) = tunnel else { return rules };
    let remotes = tunnel.entries.iter().filter_map(|entry| match entry {
        Entry::Remote(_, address) => Some(address.to_string()),
        _ => None,
    });
    let (ip, remotes) = (if tunnel.local.is_ipv4() { "ip" } else { "ip6" }, Vec::from_iter(remotes).join(", "));
    let ours = format!("udp dport {} @th,96,24 {}", tunnel::PORT, tunnel::NETWORK_ID);
    rules += &format!(
        "table inet corten-tunnel {{
            chain input {{
                type filter hook input priority filter
                {ours} {ip} saddr {{ {remotes} }} iifname != \"cni0\" accept
                {ours} drop
            }}
            chain forward {{
                type filter hook forward priority filter
                iifname \"cni0\" {ours} drop
            }}
        }}\n"
    );
    rules
}

/// The part between nodes. A cluster of one node has none of it.
#[derive(Default)]
pub struct PodTunnel {
    watch: Option<OwnedTask>,
    loaded_rules: Option<String>,
}

impl Controller for PodTunnel {
    const NAME: &'static str = "pod-tunnel";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<KubernetesNode>().input::<LinkStatus>().input::<PodPeer>().output::<PodPeer>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (mut wanted, mut mtu) = (None, 0);
        match NodeFacts::gather(pass) {
            Err(NoFacts::Waiting(_)) => return Ok(()),
            Ok(node) if node.config().cluster.cni == Cni::BuiltIn => {
                // The Node is the sign that the API answers.
                if KubernetesNode::own(pass).is_some() {
                    self.watch.get_or_insert_with(|| pod_peers::watch(pass));
                }
                // What an earlier machined set up carries traffic until the Nodes are known.
                let Some(own) = pass.get::<PodPeer>(&node.name) else {
                    pass.waiting("this node's Node to have an address and a pod subnet");
                    return Ok(());
                };
                let peers = pass.list::<PodPeer>();
                wanted = tunnel_plan::tunnel(
                    &node.config().cluster.pod_subnets,
                    &own,
                    peers.iter().map(|(_, peer)| &**peer),
                );
                mtu = pod_mtu(pass, &node);
            }
            _ => {
                self.watch = None;
                pass.replace_all::<PodPeer>([]);
            }
        }
        if wanted.is_none() && self.loaded_rules.is_none() && !tunnel::exists() {
            return Ok(());
        }
        let rules = tunnel_rules(wanted.as_ref());
        if self.loaded_rules.as_ref() != Some(&rules) {
            tool::run("nft", &["--file", "-"], &rules).await?;
            self.loaded_rules = Some(rules);
        }
        for (entry, error) in tunnel::ensure(wanted.as_ref(), mtu).await? {
            pass.failed(format!("{entry:?}"), error);
        }
        Ok(())
    }
}
