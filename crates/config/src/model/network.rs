//! The host's network.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::{AddressOrder, ClientId, EthernetSettings, LinkAlias, LinkFacts, Mac, VirtualLink};

/// The metric of a route, static or from DHCP, that names none.
pub const DEFAULT_ROUTE_METRIC: u32 = 1024;

/// The routing table that applies unless a rule names another.
pub const MAIN_TABLE: u32 = 254;

/// The default is what a node without a config uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub hostname: Hostname,
    /// In the config's order. A `LinkConfig` and a `DHCPv4Config` of the same name are one entry.
    pub interfaces: Vec<Interface>,
    pub aliases: Vec<LinkAlias>,
    /// By the link's name.
    pub ethernet: BTreeMap<String, EthernetSettings>,
    pub address_order: Option<AddressOrder>,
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub link: LinkMatch,
    /// Each is the address itself with its prefix length.
    pub addresses: Vec<IpNet>,
    /// For the addresses that set one, the metric of the route to their subnet.
    pub priorities: BTreeMap<IpNet, u32>,
    pub routes: Vec<Route>,
    pub mtu: Option<u32>,
    /// `Some` when DHCPv4 runs on the link.
    pub dhcp: Option<Dhcp>,
    pub dhcp6: Option<Dhcp>,
    /// Leave the link alone.
    pub ignore: bool,
    /// `None` for a link that exists without us.
    pub made: Option<VirtualLink>,
    /// Of a link that is made.
    pub hardware_addr: Option<Mac>,
    /// A bridge that the link is a port of, though the bridge does not list it.
    pub bridge: Option<String>,
    /// A link is brought up unless this is false.
    pub up: Option<bool>,
    pub multicast: Option<bool>,
}

impl Interface {
    /// Asks only that the link is up.
    pub fn new(link: LinkMatch) -> Self {
        Self { link, ..Self::default() }
    }

    pub fn named(name: &str) -> Self {
        Self::new(LinkMatch::Name(name.to_owned()))
    }

    pub fn has_addressing(&self) -> bool {
        !self.addresses.is_empty() || !self.routes.is_empty() || self.dhcp.is_some() || self.dhcp6.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkMatch {
    /// The kernel's name, an alias, or a name that udev would give.
    Name(String),
    Selector(DeviceSelector),
    /// This VLAN on each link that matches.
    VlanOf(DeviceSelector, u16),
    /// The first physical link, which is what `ip=` means if it names none.
    #[default]
    First,
}

impl LinkMatch {
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

/// A link must match every field that is set. At least one is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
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

impl DeviceSelector {
    /// Virtual links match only on request: a bridge takes the hardware address of its port.
    pub fn matches(&self, link: &LinkFacts) -> bool {
        let allows = |pattern: &Option<Glob>, text: &str| pattern.as_ref().is_none_or(|pattern| pattern.matches(text));
        self.physical.unwrap_or(true) == link.physical
            && allows(&self.hardware_addr, &link.hardware_addr)
            && allows(&self.permanent_addr, &link.permanent_addr)
            && allows(&self.bus_path, &link.bus_path)
            && allows(&self.pci_id, &link.pci_id)
            && allows(&self.driver, &link.driver)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dhcp {
    pub route_metric: u32,
    /// Whether the hostname in a lease is passed over.
    pub ignore_hostname: bool,
    pub client_id: ClientId,
}

impl Default for Dhcp {
    fn default() -> Self {
        Self { route_metric: DEFAULT_ROUTE_METRIC, ignore_hostname: false, client_id: ClientId::Mac }
    }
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
    pub table: u32,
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
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
