//! The text of `/etc/hosts` and `/etc/resolv.conf`. Every name here has passed a check as a DNS name.

use std::net::IpAddr;

use corten_config::Network;

use super::ResolverStatus;
use super::dns_name::DnsName;
use super::offers::Offers;

/// Resolvers ignore any more, and the kubelet warns about them.
const MOST_NAMESERVERS: usize = 3;

pub fn resolvers(network: &Network, offers: &Offers, hostname: &DnsName) -> ResolverStatus {
    let mut servers = network.nameservers.clone();
    if servers.is_empty() {
        servers.extend(&offers.dns_servers);
    }
    let mut domains = network.search_domains.clone();
    if !network.disable_search_domain {
        if domains.is_empty() {
            domains.extend(offers.search_domains.iter().map(DnsName::to_string));
        }
        domains.extend(hostname.split().1.map(str::to_owned));
    }
    ResolverStatus { servers: without_repeats(servers), search_domains: without_repeats(domains) }
}

pub fn resolv_conf(resolvers: &ResolverStatus) -> String {
    let servers = resolvers.servers.iter().take(MOST_NAMESERVERS).map(|server| format!("nameserver {server}\n"));
    let search = Some(&resolvers.search_domains).filter(|domains| !domains.is_empty());
    servers.chain(search.map(|domains| format!("search {}\n", domains.join(" ")))).collect()
}

pub fn hosts(network: &Network, primary: Option<IpAddr>, hostname: &DnsName) -> String {
    let own_names = without_repeats(vec![hostname.to_string(), hostname.split().0.to_owned()]).join(" ");
    let own = primary.map(|address| format!("{address} {own_names}\n")).unwrap_or_default();
    let entries = network.host_entries.iter().map(|entry| format!("{} {}\n", entry.address, entry.names.join(" ")));
    format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{own}{}", entries.collect::<String>())
}

pub fn without_repeats<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    items.into_iter().fold(Vec::new(), |mut kept, item| {
        if !kept.contains(&item) {
            kept.push(item);
        }
        kept
    })
}
