//! What the VXLAN link between nodes should hold. No I/O.
//!
//! All of it follows from the Node objects, so nodes exchange nothing else: a tunnel end has the first address of
//! each of its node's pod subnets, and a hardware address made from the first of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::pod_peers::PodPeer;

pub type Mac = [u8; 6];

/// In the order in which they are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Address(IpAddr),
    /// Frames for this tunnel end go to this node.
    Remote(Mac, IpAddr),
    Neighbour(IpAddr, Mac),
    /// Through the subnet's first address.
    Route(IpNet),
}

#[derive(Debug, PartialEq)]
pub struct Tunnel {
    pub local: IpAddr,
    pub mac: Mac,
    pub entries: BTreeSet<Entry>,
}

fn mac_of(peer: &PodPeer) -> Option<Mac> {
    let hash = Sha256::digest(peer.pod_subnets.first()?.to_string());
    // Locally administered, and unicast.
    Some([hash[0] & 0xfc | 2, hash[1], hash[2], hash[3], hash[4], hash[5]])
}

/// `None` while there is no other node to reach.
pub fn tunnel<'a>(cluster: &[IpNet], own: &PodPeer, others: impl Iterator<Item = &'a PodPeer>) -> Option<Tunnel> {
    let (local, mac) = (*own.addresses.first()?, mac_of(own)?);
    // From the first address of each subnet to its last.
    let mut taken: BTreeMap<_, _> = own.pod_subnets.iter().map(|it| (it.network(), it.broadcast())).collect();
    let (mut others, mut entries) = (Vec::from_iter(others), BTreeSet::new());
    // A kubelet can register with subnets of its choice, so the older Node keeps what two claim.
    others.sort_by(|a, b| a.created.cmp(&b.created));
    for peer in others {
        let remote = peer.addresses.iter().find(|address| address.is_ipv4() == local.is_ipv4());
        let (Some(remote), Some(mac)) = (remote, mac_of(peer)) else { continue };
        // A Node under a former name of this node, or one that claims what is not its own, gets no traffic.
        let is_sound = |subnet: &IpNet| {
            let nearest = taken.range(..=subnet.broadcast()).next_back();
            cluster.iter().any(|range| range.contains(subnet))
                && nearest.is_none_or(|(_, last)| *last < subnet.network())
        };
        if *remote == local || !peer.pod_subnets.iter().all(is_sound) {
            continue;
        }
        entries.insert(Entry::Remote(mac, *remote));
        for subnet in &peer.pod_subnets {
            taken.insert(subnet.network(), subnet.broadcast());
            entries.extend([Entry::Neighbour(subnet.network(), mac), Entry::Route(subnet.trunc())]);
        }
    }
    entries.first()?;
    entries.extend(own.pod_subnets.iter().map(|subnet| Entry::Address(subnet.network())));
    Some(Tunnel { local, mac, entries })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn peer(host: u8, subnets: &[&str]) -> PodPeer {
        let pod_subnets = subnets.iter().map(|subnet| subnet.parse().unwrap()).collect();
        PodPeer { addresses: vec![[192, 0, 2, host].into()], pod_subnets, created: format!("{host:03}") }
    }

    fn cluster() -> Vec<IpNet> {
        peer(0, &["10.244.0.0/16", "fd00:10::/56"]).pod_subnets
    }

    #[test]
    fn no_tunnel_leads_to_this_node_to_its_subnet_or_out_of_the_pod_range() {
        let own = peer(1, &["10.244.1.0/24"]);
        for other in ["10.244.1.0/24", "10.244.1.128/25", "10.244.0.0/16", "192.0.2.0/24", "0.0.0.0/0"] {
            assert_eq!(tunnel(&cluster(), &own, [peer(2, &[other])].iter()), None, "{other}");
        }
        assert_eq!(tunnel(&cluster(), &own, [peer(1, &["10.244.2.0/24"])].iter()), None);
    }

    #[test]
    fn a_later_node_takes_no_part_of_an_earlier_ones_subnet() {
        let (own, earlier) = (peer(1, &["10.244.1.0/24"]), peer(2, &["10.244.2.0/24"]));
        for claim in ["10.244.2.0/24", "10.244.2.128/25", "10.244.2.0/23"] {
            let both = tunnel(&cluster(), &own, [&peer(3, &[claim]), &earlier].into_iter());
            assert_eq!(both, tunnel(&cluster(), &own, [&earlier].into_iter()), "{claim}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_node_expects_the_tunnel_end_that_the_other_makes(hosts in prop::collection::btree_set(any::<u8>(), 2..6)) {
            let node = |n: &u8| peer(*n, &[&format!("10.244.{n}.0/24"), &format!("fd00:10:0:{n:x}::/64")]);
            let nodes: Vec<_> = hosts.iter().map(node).collect();
            let tunnels: Vec<_> = nodes.iter().map(|own| tunnel(&cluster(), own, nodes.iter()).unwrap()).collect();
            for here in &tunnels {
                prop_assert_eq!(here.entries.len(), 2 + 5 * (nodes.len() - 1));
                for there in tunnels.iter().filter(|there| *there != here) {
                    prop_assert!(here.entries.contains(&Entry::Remote(there.mac, there.local)));
                    for entry in &there.entries {
                        if let Entry::Address(address) = entry {
                            prop_assert!(here.entries.contains(&Entry::Neighbour(*address, there.mac)));
                        }
                    }
                }
            }
        }
    }
}
