//! `machine.network` and the documents that replace it, read into one description.

use super::values::{address, distinct, dns_name};
use super::{Documents, links};
use crate::cursor::Cursor;
use crate::{AddressOrder, HostEntry, Hostname, Network};

pub(super) fn network(machine: &Cursor, documents: &Documents) -> Network {
    let legacy = machine.get("network");
    let resolver = documents.of_kind("ResolverConfig").next();
    let setting = |old: &str, new: &str| either(legacy.get(old), resolver.as_ref().map(|resolver| resolver.get(new)));
    let in_resolver = resolver.as_ref().is_some_and(|resolver| has_content(&resolver.get("nameservers")));
    let nameserver = |item: &Cursor| if in_resolver { address(item.get("address").required()) } else { address(item) };
    let hosts = legacy.get("extraHostEntries").items().into_iter().map(|entry| host_entry(&entry, "ip", "aliases"));
    let static_hosts = documents.of_kind("StaticHostConfig").map(|entry| host_entry(&entry, "name", "hostnames"));
    let aliases = links::aliases(documents);
    Network {
        hostname: hostname(machine, documents.of_kind("HostnameConfig").next().as_ref()),
        interfaces: links::interfaces(&legacy, documents, &aliases),
        aliases,
        ethernet: links::ethernet(documents),
        address_order: machine.get("features.nodeAddressSortAlgorithm").alone(|key| key.parse_with(address_order)),
        nameservers: distinct(setting("nameservers", "nameservers").list(nameserver)),
        search_domains: distinct(setting("searchDomains", "searchDomains.domains").list(dns_name)),
        disable_search_domain: setting("disableSearchDomain", "searchDomains.disableDefault").is_true(),
        host_entries: hosts.chain(static_hosts).flatten().collect(),
    }
}

fn address_order(text: &str) -> Result<AddressOrder, &'static str> {
    match text {
        "v1" => Ok(AddressOrder::Lowest),
        "v2" => Ok(AddressOrder::MostSpecific),
        _ => Err("expected v1 or v2"),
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
