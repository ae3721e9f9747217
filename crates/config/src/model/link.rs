//! The links that a node makes, and the settings of its network cards.

use std::collections::{BTreeMap, BTreeSet};

use corten_pki::Secret;
use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::{Bond, LinkExpression, LinkMatch};

pub type Mac = [u8; 6];

/// The kernel's limit, in bytes.
pub const LONGEST_LINK_NAME: usize = 15;

/// A link that the node makes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VirtualLink {
    Dummy,
    Bond(Bond),
    Bridge(Bridge),
    Vlan(Vlan),
    Wireguard(Wireguard),
}

impl VirtualLink {
    /// As the kernel calls it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Dummy => "dummy",
            Self::Bond(_) => "bond",
            Self::Bridge(_) => "bridge",
            Self::Vlan(_) => "vlan",
            Self::Wireguard(_) => "wireguard",
        }
    }

    /// A bond's members or a bridge's ports.
    pub fn members(&self) -> &[LinkMatch] {
        match self {
            Self::Bond(Bond { members, .. }) | Self::Bridge(Bridge { members, .. }) => members,
            _ => &[],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bridge {
    pub members: Vec<LinkMatch>,
    pub stp: bool,
    pub vlan_filtering: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vlan {
    pub parent: LinkMatch,
    pub id: u16,
    /// 802.1ad rather than 802.1Q.
    pub service_tag: bool,
}

/// The name of a VLAN that has none in the config. A long one is shortened as Talos does it.
pub fn vlan_name(parent: &str, id: u16) -> String {
    if parent.len() + ".4094".len() <= LONGEST_LINK_NAME {
        return format!("{parent}.{id}");
    }
    let start: String = parent.chars().take(4).collect();
    format!("{start}{}.{id}", hex::encode(&Sha256::digest(parent)[..3]))
}

/// Keys are 32 bytes in base64, in the form that the kernel reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wireguard {
    pub private_key: Secret,
    pub listen_port: Option<u16>,
    pub firewall_mark: u32,
    pub peers: Vec<WireguardPeer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireguardPeer {
    pub public_key: String,
    pub preshared_key: Option<Secret>,
    /// An address or a DNS name, and a port.
    pub endpoint: Option<(String, u16)>,
    /// 0 for none.
    pub keepalive_seconds: u16,
    /// No two peers share one.
    pub allowed_ips: BTreeSet<IpNet>,
}

/// Another name for the one physical link that matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkAlias {
    pub name: String,
    pub selector: LinkExpression,
}

/// Values by their key in `EthernetConfig`, such as `rings.rx` or `features.rx-gro`. A flag is 0 or 1,
/// and `wakeOnLan` has a bit for each of [`WAKE_ON_LAN`].
pub type EthernetSettings = BTreeMap<String, u32>;

/// In the order of the kernel's bits.
pub const WAKE_ON_LAN: &[&str] = &["phy", "unicast", "multicast", "broadcast", "arp", "magic", "magicsecure", "filter"];

/// How a DHCP client names itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ClientId {
    None,
    #[default]
    Mac,
    Duid(Vec<u8>),
}

/// `nodeAddressSortAlgorithm`: the order of the addresses of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOrder {
    Lowest,
    MostSpecific,
}

/// Six pairs of hex digits with colons or hyphens between, and an address that a link can have.
pub fn parse_mac(text: &str) -> Result<Mac, &'static str> {
    let pairs: Vec<_> = text.split([':', '-']).collect();
    let bytes = pairs.iter().all(|pair| pair.len() == 2).then(|| hex::decode(pairs.concat()).ok()).flatten();
    let mac = bytes.and_then(|bytes| Mac::try_from(bytes).ok()).filter(|mac| mac[0] & 1 == 0 && *mac != [0; 6]);
    mac.ok_or("expected a unicast hardware address, such as 02:00:00:00:00:01")
}

/// A name that the kernel takes for a new link.
pub(crate) fn check_new_link_name(name: &str) -> Result<(), &'static str> {
    let is_plain = name.chars().all(|c| c.is_ascii_graphic() && !"/:%".contains(c));
    match name {
        "" | "." | ".." | "lo" | "all" | "default" => Err("the kernel reserves this name; choose another"),
        _ if name.len() > LONGEST_LINK_NAME || !is_plain => {
            Err("a new link's name has at most 15 characters, and no `/`, `:` or `%`")
        }
        _ => Ok(()),
    }
}
