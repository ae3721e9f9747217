//! Carving a cluster's pod and service ranges out of one IPv4 range.

use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::json;

use crate::{Errors, Patch};

/// Cluster DNS is at this offset in the service range.
const DNS_OFFSET: u32 = 10;
/// A node's block loses its first and last address, and the bridge's.
const UNUSABLE_PER_NODE: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges {
    /// The last block of the cluster's range.
    pub services: Ipv4Net,
    /// The first half of it: the largest single range that is apart from `services`, so that any CNI can take it.
    pub pods: Ipv4Net,
    pub node_mask: u8,
    pub pods_per_node: u64,
}

/// The prefix length of the smallest block that holds `count` addresses.
fn prefix_for(count: u32) -> u8 {
    u8::try_from(count.saturating_sub(1).leading_zeros()).unwrap_or(32)
}

impl Ranges {
    pub fn plan(cluster: Ipv4Net, max_services: u32, max_pods_per_node: u32) -> Result<Self, String> {
        let (cluster, service_mask, node_mask) =
            (cluster.trunc(), prefix_for(max_services), prefix_for(max_pods_per_node));
        let size = |mask: u8| 1_u64 << (32 - mask);
        if size(service_mask) <= DNS_OFFSET.into() {
            return Err("cluster DNS takes the tenth service address; ask for at least 9 services".to_owned());
        }
        if size(node_mask) <= UNUSABLE_PER_NODE {
            return Err("a node's block would have no address for a pod; ask for at least 3 pods per node".to_owned());
        }
        if service_mask < cluster.prefix_len() {
            return Err(format!("{cluster} has no room for {max_services} services; widen it, or ask for fewer"));
        }
        if service_mask.min(node_mask) <= cluster.prefix_len() {
            return Err(format!(
                "beside {max_services} services, {cluster} has no room for a node with {max_pods_per_node} pods; \
                 widen it, or ask for fewer"
            ));
        }
        Ok(Self {
            services: Ipv4Net::new_assert(cluster.broadcast(), service_mask).trunc(),
            pods: Ipv4Net::new_assert(cluster.network(), cluster.prefix_len() + 1),
            node_mask,
            pods_per_node: u64::from(max_pods_per_node).min(size(node_mask) - UNUSABLE_PER_NODE),
        })
    }

    pub fn dns(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.services.network().to_bits() + DNS_OFFSET)
    }

    pub fn nodes(&self) -> u64 {
        1 << (self.node_mask - self.pods.prefix_len())
    }

    pub fn patch(&self, for_control_plane: bool) -> Result<Patch, Errors> {
        let mut patch = json!({
            "machine": { "kubelet": { "extraConfig": { "maxPods": self.pods_per_node } } },
            "cluster": { "network": { "podSubnets": [self.pods], "serviceSubnets": [self.services] } },
        });
        if for_control_plane {
            let arguments = json!({ "node-cidr-mask-size": self.node_mask.to_string() });
            patch["cluster"]["controllerManager"] = json!({ "extraArgs": arguments });
        }
        Patch::parse(patch.to_string().as_bytes())
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { services, pods, node_mask, pods_per_node } = self;
        let (dns, nodes) = (self.dns(), self.nodes());
        writeln!(formatter, "services: {services}, with DNS at {dns}")?;
        write!(formatter, "pods: {pods}, for up to {nodes} nodes, each with a /{node_mask} and {pods_per_node} pods")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn plan(cluster: &str, services: u32, pods: u32) -> Result<String, String> {
        let it = Ranges::plan(cluster.parse().unwrap(), services, pods)?;
        Ok(format!("{} /{} {} {} {} {}", it.services, it.node_mask, it.dns(), it.pods, it.nodes(), it.pods_per_node))
    }

    #[test]
    fn services_take_the_last_block_and_pods_the_first_half() {
        for (cluster, services, pods, expected) in [
            ("10.244.0.0/16", 256, 256, "10.244.255.0/24 /24 10.244.255.10 10.244.0.0/17 128 253"),
            ("172.20.3.4/16", 1000, 110, "172.20.252.0/22 /25 172.20.252.10 172.20.0.0/17 256 110"),
            ("192.168.0.0/24", 32, 64, "192.168.0.224/27 /26 192.168.0.234 192.168.0.0/25 2 61"),
        ] {
            assert_eq!(plan(cluster, services, pods).unwrap(), expected);
        }
    }

    #[test]
    fn a_plan_without_room_is_refused() {
        for (cluster, services, pods, reason) in [
            ("192.168.0.0/24", 257, 64, "no room for 257 services"),
            ("10.244.0.0/16", 8, 256, "DNS"),
            ("192.168.0.0/25", 32, 256, "no room for a node"),
            ("192.168.0.0/24", 256, 64, "no room for a node"),
            ("10.244.0.0/16", 0, 64, "at least 9"),
            ("10.244.0.0/16", 256, 0, "at least 3"),
        ] {
            assert!(plan(cluster, services, pods).unwrap_err().contains(reason), "{reason}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_are_inside_and_apart(address: u32, mask in 0..=32_u8, counts: [u32; 2], shifts in [0..32, 0..32]) {
            let cluster = Ipv4Net::new_assert(address.into(), mask);
            if let Ok(it) = Ranges::plan(cluster, counts[0] >> shifts[0], counts[1] >> shifts[1]) {
                prop_assert!(cluster.contains(&it.pods) && cluster.contains(&it.services));
                prop_assert!(it.pods.broadcast() < it.services.network() && it.services.contains(&it.dns()));
                prop_assert!(it.nodes() >= 1 && it.pods_per_node >= 1);
            }
        }
    }
}
