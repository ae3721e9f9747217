//! The built-in pod network: a bridge, addresses from the Node's range, and NAT for what leaves the cluster.

use std::path::Path;

use corten_config::Cni;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::KubernetesNode;
use crate::containers::Containerd;
use crate::facts::{NoFacts, NodeFacts};
use crate::network::ExtraRoute;
use crate::runtime::{Controller, Pass, Wiring};
use crate::tool;

const CNI_FILE: &str = "/etc/cni/net.d/10-corten.conflist";
/// Room for a VXLAN header, so that a pod's packets also fit between nodes.
const TUNNEL_OVERHEAD: u32 = 50;
const SERVICE_ROUTE_METRIC: u32 = 8192;

fn cni_settings(node_subnets: &[IpNet], link_mtu: u32) -> Value {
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
                "mtu": link_mtu.saturating_sub(TUNNEL_OVERHEAD).max(1280),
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
        NodeFacts::wire(wiring).input::<KubernetesNode>().output::<ExtraRoute>();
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
        let link = node.addresses.primary_link.as_ref().filter(|_| !node.addresses.has_default_route);
        pass.replace_all(link.into_iter().flat_map(|link| {
            let route = |subnet: &IpNet| ExtraRoute {
                destination: *subnet,
                link: link.clone(),
                metric: SERVICE_ROUTE_METRIC,
                gateway: None,
            };
            cluster.service_subnets.iter().map(move |subnet| (subnet.to_string(), route(subnet)))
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
                let settings = cni_settings(&object.pod_subnets, node.addresses.mtu);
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
