//! Links, addresses and routes as plain values: what is observed, and what is wanted.

use std::net::IpAddr;

use ipnet::IpNet;

use super::dhcp::Mac;

/// The kernel's state, without the links of pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observed {
    /// Ordered by name, with `eth2` before `eth10`.
    pub links: Vec<Link>,
    /// In the kernel's order, which for IPv4 is oldest first.
    pub addresses: Vec<ObservedAddress>,
    /// Unicast routes of the main table.
    pub routes: Vec<ObservedRoute>,
}

impl Observed {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `bridge`. Hardware has none.
    pub kind: Option<String>,
    pub physical: bool,
    pub loopback: bool,
    pub up: bool,
    pub carrier: bool,
    /// Reveals a loss of carrier that was over before we looked.
    pub carrier_changes: u32,
    pub mtu: u32,
    pub max_mtu: Option<u32>,
    pub mac: Option<Mac>,
    pub permanent_mac: Option<Mac>,
    pub device: Device,
}

/// The hardware behind a link. What is unknown is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub driver: String,
    pub bus_path: String,
    pub pci_id: String,
}

pub fn mac_text(mac: Option<Mac>) -> String {
    mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")).unwrap_or_default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub link: u32,
    pub address: IpNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObservedAddress {
    pub address: Address,
    /// It carries our protocol tag.
    pub ours: bool,
    /// Global in scope, and neither temporary, deprecated nor still being checked for duplicates.
    pub usable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub link: u32,
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    pub mtu: Option<u32>,
}

impl Route {
    pub fn on_link(link: u32, destination: IpNet, metric: u32) -> Self {
        Self { link, destination, gateway: None, source: None, metric, mtu: None }
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    pub fn is_ipv4(&self) -> bool {
        self.destination.addr().is_ipv4()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObservedRoute {
    pub route: Route,
    /// It carries our protocol tag.
    pub ours: bool,
}
