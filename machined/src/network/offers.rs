//! The names and servers that leases and kernel arguments suggest, whatever their source.

use std::net::IpAddr;

use corten_config::KernelNetwork;

use super::dns_name::DnsName;
use super::{Dhcp6Status, DhcpStatus};
use crate::runtime::Store;

/// Each list is best first: DHCPv4 by metric, DHCPv6 by metric, then `ip=`.
#[derive(Default)]
pub struct Offers {
    pub dns_servers: Vec<IpAddr>,
    pub search_domains: Vec<DnsName>,
    pub time_servers: Vec<IpAddr>,
    pub hostname: Option<DnsName>,
    /// A client that may name the node has no lease yet, and no better one has given a name.
    pub name_may_come: bool,
}

pub fn gather(store: &Store, arguments: &KernelNetwork) -> Offers {
    let (mut ipv4, mut ipv6) = (store.list::<DhcpStatus>(), store.list::<Dhcp6Status>());
    ipv4.sort_by_key(|(_, status)| status.route_metric);
    ipv6.sort_by_key(|(_, status)| status.route_metric);
    let mut offers = Offers::default();
    offers.add_family(ipv4.iter().map(|(_, status)| {
        let lease = status.lease.as_ref();
        (status.ignore_hostname, lease.map(|it| (&it.dns_servers, &it.time_servers, &it.search_domains, &it.hostname)))
    }));
    offers.add_family(ipv6.iter().map(|(_, status)| {
        let lease = status.lease.as_ref();
        (status.ignore_hostname, lease.map(|it| (&it.dns_servers, &it.time_servers, &it.search_domains, &it.hostname)))
    }));
    offers.dns_servers.extend(&arguments.nameservers);
    offers.time_servers.extend(&arguments.time_servers);
    offers
}

/// A lease's name servers, time servers, search domains and hostname.
type Suggested<'a, Address> = (&'a Vec<Address>, &'a Vec<Address>, &'a Vec<DnsName>, &'a Option<DnsName>);

impl Offers {
    /// Each client comes with whether its hostname is ignored.
    fn add_family<'a, A: Copy + Into<IpAddr> + 'a>(
        &mut self,
        clients: impl Iterator<Item = (bool, Option<Suggested<'a, A>>)>,
    ) {
        let (mut asked, mut heard) = (false, false);
        for (ignore_hostname, lease) in clients {
            asked |= !ignore_hostname;
            let Some((dns_servers, time_servers, search_domains, hostname)) = lease else { continue };
            self.dns_servers.extend(dns_servers.iter().map(|server| (*server).into()));
            self.time_servers.extend(time_servers.iter().map(|server| (*server).into()));
            self.search_domains.extend(search_domains.iter().cloned());
            heard |= !ignore_hostname;
            self.hostname = self.hostname.take().or(hostname.clone().filter(|_| !ignore_hostname));
        }
        self.name_may_come |= asked && !heard && self.hostname.is_none();
    }
}
