//! `machine.network` and the documents that replace it, read into one description.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::Documents;
use super::values::{address, distinct, dns_name, glob, prefix};
use crate::cursor::Cursor;
use crate::{
    DEFAULT_ROUTE_METRIC, DeviceSelector, Dhcp, Glob, HostEntry, Hostname, Interface, LinkMatch, Network, Route,
};

pub(super) fn network(machine: &Cursor, documents: &Documents) -> Network {
    let legacy = machine.get("network");
    let resolver = documents.of_kind("ResolverConfig").next();
    let setting = |old: &str, new: &str| either(legacy.get(old), resolver.as_ref().map(|resolver| resolver.get(new)));
    let in_resolver = resolver.as_ref().is_some_and(|resolver| has_content(&resolver.get("nameservers")));
    let nameserver = |item: &Cursor| if in_resolver { address(item.get("address").required()) } else { address(item) };
    let hosts = legacy.get("extraHostEntries").items().into_iter().map(|entry| host_entry(&entry, "ip", "aliases"));
    let static_hosts = documents.of_kind("StaticHostConfig").map(|entry| host_entry(&entry, "name", "hostnames"));
    Network {
        hostname: hostname(machine, documents.of_kind("HostnameConfig").next().as_ref()),
        interfaces: interfaces(&legacy, documents),
        nameservers: distinct(setting("nameservers", "nameservers").list(nameserver)),
        search_domains: distinct(setting("searchDomains", "searchDomains.domains").list(dns_name)),
        disable_search_domain: setting("disableSearchDomain", "searchDomains.disableDefault").is_true(),
        host_entries: hosts.chain(static_hosts).flatten().collect(),
    }
}

fn has_content(cursor: &Cursor) -> bool {
    cursor.is_set() && cursor.node().is_some_and(|node| node.text().is_some() || !node.items().is_empty())
}

/// A setting that has a 1.11 key and a 1.12 key, of which a config may use one.
fn either<'a>(old: Cursor<'a>, new: Option<Cursor<'a>>) -> Cursor<'a> {
    let Some(new) = new.filter(has_content) else { return old };
    if has_content(&old) {
        new.error("also set under machine.network; keep one");
    }
    new
}

fn hostname(machine: &Cursor, document: Option<&Cursor>) -> Hostname {
    let explicit = either(machine.get("network.hostname"), document.map(|document| document.get("hostname")));
    let auto = document.map(|document| document.get("auto")).filter(Cursor::is_set);
    let stable = auto.as_ref().map(|auto| auto.text() == Some("stable"));
    let Some(name) = dns_name(&explicit) else {
        let stable = stable.or(machine.get("features.stableHostname").boolean()).unwrap_or(true);
        return if stable { Hostname::Stable } else { Hostname::FromAddress };
    };
    if name.contains('_') {
        explicit.error("Kubernetes takes no underscore in a node's name; use a hyphen");
    }
    if let Some(auto) = auto.filter(|_| stable == Some(true)) {
        auto.warn("has no effect: the explicit hostname wins");
    }
    Hostname::Explicit(name)
}

fn host_entry(entry: &Cursor, address_key: &str, names_key: &str) -> Option<HostEntry> {
    let (address, names) = (address(entry.get(address_key).required()), entry.get(names_key));
    if names.items().is_empty() {
        names.error("at least one name is required");
    }
    let names = distinct(names.list(dns_name));
    Some(HostEntry { address: address?, names })
}

fn interfaces(legacy: &Cursor, documents: &Documents) -> Vec<Interface> {
    let old = legacy.get("interfaces").items().into_iter().map(|item| (legacy_interface(&item), item));
    let links = documents.of_kind("LinkConfig").map(|document| (link_document(&document), document));
    let (mut interfaces, mut by_name) = (Vec::new(), HashMap::new());
    for (interface, cursor) in old.chain(links) {
        let Some(interface) = interface else { continue };
        if let LinkMatch::Name(name) = &interface.link
            && by_name.insert(name.clone(), interfaces.len()).is_some()
        {
            cursor.error("this link is already described; keep one description");
        }
        interfaces.push(interface);
    }
    for document in documents.of_kind("DHCPv4Config") {
        let dhcp = dhcp(&document, document.get("ignoreHostname").is_true());
        let Some(name) = link_name(&document.get("name")) else { continue };
        let index = by_name.get(&name).copied().unwrap_or_else(|| {
            interfaces.push(bare(LinkMatch::Name(name)));
            interfaces.len() - 1
        });
        if interfaces[index].dhcp.replace(dhcp).is_some() || interfaces[index].ignore {
            document.error("machine.network.interfaces already runs DHCP on this link, or ignores it; keep one");
        }
    }
    interfaces
}

fn bare(link: LinkMatch) -> Interface {
    Interface { link, addresses: Vec::new(), routes: Vec::new(), mtu: None, dhcp: None, ignore: false }
}

fn legacy_interface(cursor: &Cursor) -> Option<Interface> {
    let name = cursor.get("interface");
    let link = match (name.is_set(), device_selector(&cursor.get("deviceSelector"))) {
        (true, None) => link_name(&name).map(LinkMatch::Name),
        (false, Some(selector)) => Some(LinkMatch::Selector(selector)),
        _ => cursor.refuse("expected either `interface` or a `deviceSelector` with at least one field"),
    };
    let addresses =
        distinct(cursor.get("addresses").list(link_address).into_iter().chain(link_address(&cursor.get("cidr"))));
    let routes = routes(cursor.get("routes").items(), "network");
    let options = cursor.get("dhcpOptions");
    let dhcp =
        (cursor.get("dhcp").is_true() && options.get("ipv4").boolean() != Some(false)).then(|| dhcp(&options, false));
    let (mtu, ignore) = (mtu(cursor), cursor.get("ignore").is_true());
    if ignore && (dhcp.is_some() || mtu.is_some() || !addresses.is_empty() || !routes.is_empty()) {
        cursor.get("ignore").warn("the link is left alone, so its other settings have no effect");
    }
    Some(Interface { link: link?, addresses, routes, mtu, dhcp, ignore })
}

fn link_document(cursor: &Cursor) -> Option<Interface> {
    let addresses = distinct(cursor.get("addresses").list(|item| link_address(item.get("address").required())));
    let in_main_table = |route: &Cursor| route.get("table").text().is_none_or(|table| table == "main");
    let routes = routes(cursor.get("routes").items().into_iter().filter(in_main_table), "destination");
    let mtu = mtu(cursor);
    Some(Interface { addresses, routes, mtu, ..bare(LinkMatch::Name(link_name(&cursor.get("name"))?)) })
}

pub(super) fn link_name(cursor: &Cursor) -> Option<String> {
    cursor.parse_with(|name| {
        let valid = name.len() <= 127 && name.chars().all(|c| c.is_ascii_graphic() && !"/:".contains(c));
        valid.then(|| name.to_owned()).ok_or("expected a link's name, such as eth0")
    })
}

fn link_address(cursor: &Cursor) -> Option<IpNet> {
    let address = prefix(cursor)?;
    if address.addr().is_unspecified() || address.addr().is_multicast() {
        return cursor.refuse("expected a unicast address");
    }
    if !cursor.text()?.contains('/') {
        cursor.warn(format_args!(
            "has no prefix length, so it is read as /{} and reaches no neighbour",
            address.prefix_len()
        ));
    }
    Some(address)
}

pub(super) fn device_selector(cursor: &Cursor) -> Option<DeviceSelector> {
    let lower_case = |key| cursor.get(key).text().map(|text| Glob(text.to_ascii_lowercase()));
    let selector = DeviceSelector {
        bus_path: glob(&cursor.get("busPath")),
        hardware_addr: lower_case("hardwareAddr"),
        permanent_addr: lower_case("permanentAddr"),
        pci_id: lower_case("pciID"),
        driver: glob(&cursor.get("driver")),
        physical: cursor.get("physical").boolean(),
    };
    (selector != DeviceSelector::default()).then_some(selector)
}

fn dhcp(options: &Cursor, ignore_hostname: bool) -> Dhcp {
    Dhcp { route_metric: metric(&options.get("routeMetric")), ignore_hostname }
}

fn metric(cursor: &Cursor) -> u32 {
    cursor.nonzero(1..=u32::MAX.into()).unwrap_or(DEFAULT_ROUTE_METRIC)
}

fn mtu(parent: &Cursor) -> Option<u32> {
    parent.get("mtu").nonzero(68..=65536)
}

fn routes<'a>(items: impl IntoIterator<Item = Cursor<'a>>, destination_key: &str) -> Vec<Route> {
    distinct(items.into_iter().filter_map(|item| route(&item, destination_key)))
}

fn route(cursor: &Cursor, destination_key: &str) -> Option<Route> {
    let (gateway, source) = (address(&cursor.get("gateway")), address(&cursor.get("source")));
    let (metric, mtu) = (metric(&cursor.get("metric")), mtu(cursor));
    let destination = cursor.get(destination_key);
    let destination = if destination.is_set() {
        prefix(&destination)?.trunc()
    } else if cursor.get("gateway").is_set() {
        IpNet::new(gateway?, 0).ok()?.trunc()
    } else {
        return cursor.refuse(format_args!("expected a `{destination_key}`, a `gateway` or both"));
    };
    if gateway.iter().chain(&source).any(|address| address.is_ipv4() != destination.addr().is_ipv4()) {
        return cursor.refuse("the route mixes IPv4 and IPv6 addresses");
    }
    let gateway = gateway.filter(|gateway: &IpAddr| !gateway.is_unspecified());
    Some(Route { destination, gateway, source, metric, mtu })
}
