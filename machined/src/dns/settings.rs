//! What machined tells the server, and the answers that follow from that alone.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use hickory_proto::op::Query;
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

/// Short, since the config can change these names at any time.
const HOST_TTL: u32 = 10;
/// RFC 6598.
const SHARED_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Best first.
    pub upstreams: Vec<SocketAddr>,
    /// The pod subnets and the node's own addresses.
    pub clients: Vec<IpNet>,
    /// The subnets that the node's own links are in.
    pub neighbours: Vec<IpNet>,
    /// By name in lower case, with a final dot.
    pub hosts: BTreeMap<String, Vec<IpAddr>>,
}

impl Settings {
    pub fn add_host(&mut self, name: &str, addresses: impl IntoIterator<Item = IpAddr>) {
        for address in addresses {
            let known = self.hosts.entry(format!("{}.", name.to_ascii_lowercase())).or_default();
            if !known.contains(&address) {
                known.push(address);
            }
        }
    }

    /// No router passes on what is sent to a loopback or link-local address, so only neighbours can ask from outside.
    /// Another private address is a pod's, from a CNI that has ranges of its own.
    pub fn serves(&self, client: IpAddr) -> bool {
        let within = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&client));
        let is_private = matches!(client, IpAddr::V4(it) if it.is_private() || SHARED_RANGE.contains(&it));
        client.is_loopback()
            || super::is_own(&client)
            || within(&self.clients)
            || is_private && !within(&self.neighbours)
    }

    /// `None` for a question that is the upstream's to answer.
    pub fn host_records(&self, query: &Query) -> Option<Vec<Record>> {
        let record = |data| Record::from_rdata(query.name.clone(), HOST_TTL, data);
        match (query.query_class, query.query_type) {
            (DNSClass::IN, RecordType::A | RecordType::AAAA) => {
                let addresses = self.hosts.get(&query.name.to_ascii().to_ascii_lowercase())?;
                let records = addresses.iter().map(|address| record(RData::from(*address)));
                Some(records.filter(|record| record.record_type() == query.query_type).collect())
            }
            (DNSClass::IN, RecordType::PTR) => {
                let subnet = query.name.parse_arpa_name().ok().filter(|it| it.prefix_len() == it.max_prefix_len())?;
                let (name, _) = self.hosts.iter().find(|(_, addresses)| addresses.contains(&subnet.addr()))?;
                Some(vec![record(RData::PTR(PTR(Name::from_ascii(name).ok()?)))])
            }
            _ => None,
        }
    }
}
