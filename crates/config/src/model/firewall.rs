//! The ingress firewall.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::SubnetFilter;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Firewall {
    /// Whether traffic that no rule covers is dropped.
    pub block: bool,
    pub rules: Vec<FirewallRule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirewallRule {
    /// Any text.
    pub name: String,
    pub protocol: IpProtocol,
    /// In order, and none overlaps another. Empty only for ICMP.
    pub ports: Vec<RangeInclusive<u16>>,
    /// Neither list has overlaps. With nothing in `include`, the rule admits nobody.
    pub sources: SubnetFilter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpProtocol {
    Tcp,
    Udp,
    Icmp,
    Icmpv6,
}

impl Firewall {
    pub fn filters(&self) -> bool {
        self.block || !self.rules.is_empty()
    }

    /// Whether a new TCP connection from `source` to this port of the node's address is dropped.
    ///
    /// Under `block` one rule that admits the source is enough. Otherwise every rule for the port must admit it.
    pub fn drops_tcp(&self, source: IpAddr, port: u16) -> bool {
        // A listener of both families reports IPv4 peers as mapped addresses.
        let source = source.to_canonical();
        let covers = |rule: &&FirewallRule| {
            rule.protocol == IpProtocol::Tcp && rule.ports.iter().any(|ports| ports.contains(&port))
        };
        let admits = |rule: &FirewallRule| !rule.sources.include.is_empty() && rule.sources.allows(source);
        let mut rules = self.rules.iter().filter(covers);
        !(source.is_loopback() || if self.block { rules.any(admits) } else { rules.all(admits) })
    }
}
