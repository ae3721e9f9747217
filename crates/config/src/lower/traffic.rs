//! `machine.features.kubePrism`, and virtual IPs in both their forms.

use std::net::IpAddr;

use super::Documents;
use super::links::{device_selector, link_name};
use super::values::address;
use crate::cursor::Cursor;
use crate::{Cluster, DEFAULT_KUBE_PRISM_PORT, LinkMatch, MachineType, Network, Traffic, VirtualIp};

/// Those that a node's other services listen on.
const TAKEN_PORTS: [u16; 10] = [2379, 2380, 10248, 10249, 10250, 10256, 10257, 10259, 50000, 50001];

pub(super) fn traffic(
    machine: &Cursor,
    documents: &Documents,
    network: &Network,
    cluster: &Cluster,
    role: MachineType,
) -> Traffic {
    let prism = machine.get("features.kubePrism");
    let port = || prism.get("port").alone(|port| prism_port(port, cluster)).unwrap_or(DEFAULT_KUBE_PRISM_PORT);
    let kube_prism_port = (prism.get("enabled").boolean() != Some(false)).then(port);

    let mut virtual_ips = Vec::<VirtualIp>::new();
    if role == MachineType::Worker {
        return Traffic { kube_prism_port, virtual_ips };
    }
    let mut add = |ip: Cursor, link: &dyn Fn() -> Option<LinkMatch>, vlan: Option<u16>| {
        let read = ip.alone(|ip| {
            let read = VirtualIp { address: address(ip.required())?, link: link()?, vlan };
            match objection(read.address, network, cluster) {
                Some(objection) => ip.refuse(objection),
                None if virtual_ips.contains(&read) => None,
                None if virtual_ips.iter().any(|other| other.address == read.address) => {
                    ip.refuse("this virtual IP is on another link too; keep one")
                }
                None => Some(read),
            }
        });
        virtual_ips.extend(read);
    };
    for interface in machine.get("network.interfaces").items().iter().filter(|it| !it.get("ignore").is_true()) {
        // The interface's own errors are reported where it is read.
        let link = || match interface.get("interface").string() {
            Some(name) => Some(LinkMatch::Name(name)),
            None => device_selector(&interface.get("deviceSelector")).map(LinkMatch::Selector),
        };
        let vlans = interface.get("vlans").items().into_iter();
        let vlans = vlans.filter_map(|vlan| Some((Some(vlan.get("vlanId").integer(0..=4094)?), vlan)));
        for (vlan, holder) in [(None, interface.clone())].into_iter().chain(vlans) {
            let is_of_a_cloud = ["vip.hcloud", "vip.equinixMetal"].iter().any(|key| holder.get(key).is_set());
            if holder.get("vip").is_set() && !is_of_a_cloud {
                add(holder.get("vip.ip"), &link, vlan);
            }
        }
    }
    for document in documents.of_kind("Layer2VIPConfig") {
        add(document.get("name"), &|| link_name(document.get("link").required()).map(LinkMatch::Name), None);
    }
    Traffic { kube_prism_port, virtual_ips }
}

fn prism_port(cursor: &Cursor, cluster: &Cluster) -> Option<u16> {
    match cursor.nonzero(1024..=65535)? {
        port if TAKEN_PORTS.contains(&port) || port == cluster.local_api_server_port => {
            cursor.refuse("another service of the node listens on this port")
        }
        port => Some(port),
    }
}

fn objection(ip: IpAddr, network: &Network, cluster: &Cluster) -> Option<&'static str> {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    if ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || is_link_local {
        Some("expected a unicast address of the link's network")
    } else if network.interfaces.iter().flat_map(|interface| &interface.addresses).any(|own| own.addr() == ip) {
        Some("this is the node's own address; a virtual IP must be one that no machine has")
    } else if cluster.pod_subnets.iter().chain(&cluster.service_subnets).any(|subnet| subnet.contains(&ip)) {
        Some("it lies in the pod or service subnets; choose an unused address of the link's network")
    } else {
        None
    }
}
