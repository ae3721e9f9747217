//! Links, addresses and routes as plain values: what is observed, and what is wanted.

use std::net::IpAddr;

use corten_config::{LinkFacts, MAIN_TABLE, Mac};
use ipnet::IpNet;
use rtnetlink::packet_route::link::InfoData;

/// The kernel's state, without the links of pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observed {
    /// Ordered by name, with `eth2` before `eth10`.
    pub links: Vec<Link>,
    /// In the kernel's order, which for IPv4 is oldest first.
    pub addresses: Vec<ObservedAddress>,
    /// The unicast routes of the main table, and ours in any other.
    pub routes: Vec<ObservedRoute>,
}

impl Observed {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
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
    /// What a member of a bond had before it took the bond's.
    pub mac_before_bond: Option<Mac>,
    pub multicast: bool,
    /// Its bond or bridge.
    pub master: Option<u32>,
    /// The link beneath a VLAN.
    pub parent: Option<u32>,
    /// It is in our group, so we made it.
    pub ours: bool,
    /// Free text, which iproute2 calls the alias.
    pub label: String,
    /// Of a link that we made.
    pub options: Option<InfoData>,
    /// Those of the config. The kernel does not know them.
    pub aliases: Vec<String>,
    pub device: Device,
}

impl Link {
    pub fn own_mac(&self) -> Option<Mac> {
        self.mac_before_bond.or(self.mac)
    }

    /// By name, with `eth2` before `eth10`.
    pub fn order(&self) -> (String, usize, String) {
        let stem = self.name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        (stem.to_owned(), self.name.len(), self.name.clone())
    }

    /// What udev could call it, if it renamed links.
    pub fn udev_names(&self) -> Vec<String> {
        let by_mac = self.permanent_mac.or(self.own_mac()).filter(|_| self.physical);
        self.device.names.iter().cloned().chain(by_mac.map(|mac| format!("enx{}", hex::encode(mac)))).collect()
    }

    pub fn facts(&self) -> LinkFacts {
        let Device { driver, bus_path, pci_id, .. } = self.device.clone();
        LinkFacts {
            hardware_addr: mac_text(self.own_mac()),
            permanent_addr: mac_text(self.permanent_mac),
            driver,
            bus_path,
            pci_id,
            kind: self.kind.clone().unwrap_or_default(),
            physical: self.physical,
            index: self.index,
            mtu: self.mtu,
            carrier: self.carrier,
        }
    }
}

/// The hardware behind a link. What is unknown is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub driver: String,
    pub bus_path: String,
    pub pci_id: String,
    /// Such as `enp0s3`.
    pub names: Vec<String>,
}

pub fn mac_text(mac: Option<Mac>) -> String {
    mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")).unwrap_or_default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub link: u32,
    pub address: IpNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObservedAddress {
    pub address: Address,
    /// The metric of the route to its subnet, or 0 for the default.
    pub priority: u32,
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
    pub table: u32,
}

impl Route {
    pub fn on_link(link: u32, destination: IpNet, metric: u32) -> Self {
        Self { link, destination, gateway: None, source: None, metric, mtu: None, table: MAIN_TABLE }
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0 && self.table == MAIN_TABLE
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
