//! What the network controllers publish, and what other domains may ask of them.

use std::net::IpAddr;

use corten_config::MAIN_TABLE;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::dhcp::Lease;
use super::dhcp6::Lease6;
use super::kernel::{Link, Observed, mac_text};
use crate::runtime::{Definition, Resource, Store};

/// The addresses by which the node is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeAddress {
    pub primary: Option<IpAddr>,
    pub primary_link: Option<String>,
    /// Of the primary link, and 1500 while there is none.
    pub mtu: u32,
    /// Whether there is one for the primary address's family.
    pub has_default_route: bool,
    /// The usable addresses of the node's own links, best first.
    pub all: Vec<IpAddr>,
}

impl NodeAddress {
    pub const ID: &str = "current";
}

impl Resource for NodeAddress {
    const DEFINITION: Definition = Definition::new("network", "NodeAddresses.net.talos.dev", "NodeAddress").columns(&[
        ("Primary", "{.primary}"),
        ("Link", "{.primaryLink}"),
        ("Addresses", "{.all}"),
    ]);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HostnameStatus {
    /// Without the domain.
    pub hostname: String,
    pub domain: Option<String>,
    /// The name and the machine id are saved. From now on only the config can change the name.
    pub settled: bool,
}

impl HostnameStatus {
    pub const ID: &str = "hostname";
}

impl Resource for HostnameStatus {
    const DEFINITION: Definition = Definition::new("network", "HostnameStatuses.net.talos.dev", "HostnameStatus")
        .aliases(&["hostname"])
        .columns(&[("Hostname", "{.hostname}"), ("Domain", "{.domain}"), ("Settled", "{.settled}")]);
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResolverStatus {
    pub servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
}

impl ResolverStatus {
    pub const ID: &str = "resolvers";
}

impl Resource for ResolverStatus {
    const DEFINITION: Definition = Definition::new("network", "ResolverStatuses.net.talos.dev", "ResolverStatus")
        .aliases(&["resolvers"])
        .columns(&[("Servers", "{.servers}"), ("Search Domains", "{.searchDomains}")]);
}

/// An on-link route that another domain wants. The id is that domain's choice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtraRoute {
    pub destination: IpNet,
    pub link: String,
    pub metric: u32,
}

impl Resource for ExtraRoute {
    const DEFINITION: Definition = Definition::new("network", "ExtraRoutes.net.corten.dev", "ExtraRoute").columns(&[
        ("Destination", "{.destination}"),
        ("Link", "{.link}"),
        ("Metric", "{.metric}"),
    ]);
}

/// One per link that runs DHCP, by the link's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DhcpStatus {
    pub route_metric: u32,
    pub ignore_hostname: bool,
    pub lease: Option<Lease>,
}

impl Resource for DhcpStatus {
    const DEFINITION: Definition = Definition::new("network", "DhcpStatuses.net.corten.dev", "DhcpStatus")
        .aliases(&["dhcp", "leases"])
        .columns(&[("Address", "{.lease.address}"), ("Server", "{.lease.server}"), ("Metric", "{.routeMetric}")]);
}

/// One per link that runs DHCPv6, by the link's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Dhcp6Status {
    pub route_metric: u32,
    pub ignore_hostname: bool,
    pub lease: Option<Lease6>,
}

impl Resource for Dhcp6Status {
    const DEFINITION: Definition = Definition::new("network", "Dhcp6Statuses.net.corten.dev", "Dhcp6Status")
        .aliases(&["dhcp6"])
        .columns(&[("Address", "{.lease.address}"), ("Server", "{.lease.server}")]);
}

/// The time servers that DHCP and `ip=` suggest, best first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TimeServerHints {
    pub servers: Vec<IpAddr>,
}

impl TimeServerHints {
    pub const ID: &str = "current";
}

impl Resource for TimeServerHints {
    const DEFINITION: Definition = Definition::new("network", "TimeServerHints.net.corten.dev", "TimeServerHint")
        .columns(&[("Servers", "{.servers}")]);
}

/// By the link's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkStatus {
    pub index: u32,
    pub kind: String,
    pub physical: bool,
    pub up: bool,
    /// Whether the link has a carrier.
    pub link_state: bool,
    pub mtu: u32,
    pub hardware_addr: String,
    pub permanent_addr: String,
    pub driver: String,
    pub bus_path: String,
    #[serde(rename = "pciID")]
    pub pci_id: String,
    /// The other names that the config can use for it.
    pub aliases: Vec<String>,
    /// Its bond or bridge.
    pub master: Option<String>,
    /// Whether machined made it.
    pub managed: bool,
    #[serde(skip)]
    pub(super) link: Link,
}

impl Resource for LinkStatus {
    const DEFINITION: Definition =
        Definition::new("network", "LinkStatuses.net.talos.dev", "LinkStatus").aliases(&["link", "links"]).columns(&[
            ("Kind", "{.kind}"),
            ("Master", "{.master}"),
            ("Hw Addr", "{.hardwareAddr}"),
            ("MTU", "{.mtu}"),
            ("Up", "{.up}"),
            ("Link State", "{.linkState}"),
        ]);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressStatus {
    pub address: IpNet,
    pub link_name: String,
    /// Whether machined added it.
    pub managed: bool,
}

impl Resource for AddressStatus {
    const DEFINITION: Definition = Definition::new("network", "AddressStatuses.net.talos.dev", "AddressStatus")
        .aliases(&["address", "addresses"])
        .columns(&[("Address", "{.address}"), ("Link", "{.linkName}")]);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RouteStatus {
    pub dst: IpNet,
    pub gateway: Option<IpAddr>,
    pub src: Option<IpAddr>,
    pub out_link_name: String,
    pub priority: u32,
    pub mtu: Option<u32>,
    pub table: u32,
    /// Whether machined added it from the config, a lease or an [`ExtraRoute`].
    pub managed: bool,
}

impl Resource for RouteStatus {
    const DEFINITION: Definition = Definition::new("network", "RouteStatuses.net.talos.dev", "RouteStatus")
        .aliases(&["route", "routes"])
        .columns(&[
            ("Destination", "{.dst}"),
            ("Gateway", "{.gateway}"),
            ("Link", "{.outLinkName}"),
            ("Metric", "{.priority}"),
        ]);
}

pub(super) fn publish_kernel_state(store: &Store, observed: &Observed) {
    store.replace_all(observed.links.iter().map(|link| {
        let status = LinkStatus {
            index: link.index,
            kind: link.kind.clone().unwrap_or_default(),
            physical: link.physical,
            up: link.up,
            link_state: link.carrier,
            mtu: link.mtu,
            hardware_addr: mac_text(link.mac),
            permanent_addr: mac_text(link.permanent_mac),
            driver: link.device.driver.clone(),
            bus_path: link.device.bus_path.clone(),
            pci_id: link.device.pci_id.clone(),
            aliases: [link.aliases.clone(), link.udev_names()].concat(),
            master: link.master.and_then(|master| Some(observed.link(master)?.name.clone())),
            managed: link.ours,
            // A bridge's options hold timers, which would change the status at each look.
            link: Link { options: None, ..link.clone() },
        };
        (link.name.clone(), status)
    }));
    store.replace_all(observed.addresses.iter().filter_map(|seen| {
        let (address, link_name) = (seen.address.address, observed.link(seen.address.link)?.name.clone());
        Some((format!("{link_name}/{address}"), AddressStatus { address, link_name, managed: seen.ours }))
    }));
    store.replace_all(observed.routes.iter().filter_map(|seen| {
        let route = seen.route;
        let link = &observed.link(route.link)?.name;
        let gateway = route.gateway.map(|gateway| gateway.to_string()).unwrap_or_default();
        let status = RouteStatus {
            dst: route.destination,
            gateway: route.gateway,
            src: route.source,
            out_link_name: link.clone(),
            priority: route.metric,
            mtu: route.mtu,
            table: route.table,
            managed: seen.ours,
        };
        let table = if route.table == MAIN_TABLE { String::new() } else { format!("{}/", route.table) };
        Some((format!("{table}{link}/{gateway}/{}/{}", route.destination, route.metric), status))
    }));
}
