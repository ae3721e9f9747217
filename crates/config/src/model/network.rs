//! The host's network.

use std::net::IpAddr;

use ipnet::IpNet;

/// The metric of a route, static or from DHCP, that names none.
pub const DEFAULT_ROUTE_METRIC: u32 = 1024;

/// The default is what a node without a config uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub hostname: Hostname,
    /// In the config's order. A `LinkConfig` and a `DHCPv4Config` of the same name are one entry.
    pub interfaces: Vec<Interface>,
    /// When empty, those from DHCP.
    pub nameservers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
    /// Whether the hostname's domain is left out of the search list.
    pub disable_search_domain: bool,
    pub host_entries: Vec<HostEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Hostname {
    /// A valid DNS name in lower case, perhaps with a domain. It wins over DHCP.
    Explicit(String),
    /// From DHCP, or else derived from the node's identity.
    #[default]
    Stable,
    /// From DHCP, or else derived from the node's address.
    FromAddress,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub link: LinkMatch,
    /// Each is the address itself with its prefix length.
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub mtu: Option<u32>,
    /// `Some` when DHCPv4 runs on the link.
    pub dhcp: Option<Dhcp>,
    /// Leave the link alone.
    pub ignore: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkMatch {
    Name(String),
    Selector(DeviceSelector),
}

/// A link must match every field that is set. At least one is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSelector {
    pub bus_path: Option<Glob>,
    /// In lower case, like `permanent_addr` and `pci_id`.
    pub hardware_addr: Option<Glob>,
    pub permanent_addr: Option<Glob>,
    /// Against `vendor:device`, such as `8086:1533`.
    pub pci_id: Option<Glob>,
    pub driver: Option<Glob>,
    pub physical: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dhcp {
    pub route_metric: u32,
    /// Whether the hostname in a lease is passed over.
    pub ignore_hostname: bool,
}

/// All its addresses are of one family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// Without host bits. A default route has the prefix length 0.
    pub destination: IpNet,
    /// `None` for a destination that is on the link.
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    pub mtu: Option<u32>,
}

/// A line of `/etc/hosts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostEntry {
    pub address: IpAddr,
    pub names: Vec<String>,
}

/// Ranges to pick addresses from. The config writes an excluded one with a leading `!`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SubnetFilter {
    pub include: Vec<IpNet>,
    pub exclude: Vec<IpNet>,
}

impl SubnetFilter {
    /// With nothing in `include`, every address that is not excluded is allowed.
    pub fn allows(&self, address: IpAddr) -> bool {
        let within = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&address));
        (self.include.is_empty() || within(&self.include)) && !within(&self.exclude)
    }
}

/// A pattern in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(pub String);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        let Some((prefix, rest)) = self.0.split_once('*') else { return self.0 == text };
        let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
        text.strip_prefix(prefix)
            .and_then(|text| text.strip_suffix(suffix))
            .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
            .is_some()
    }
}
