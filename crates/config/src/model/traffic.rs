//! How calls find an API server that works.

use std::net::IpAddr;

use super::LinkMatch;

pub const DEFAULT_KUBE_PRISM_PORT: u16 = 7445;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    /// Of the proxy on loopback. `None` turns it off.
    pub kube_prism_port: Option<u16>,
    /// A worker has none.
    pub virtual_ips: Vec<VirtualIp>,
}

/// An address that one control plane at a time holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualIp {
    pub address: IpAddr,
    pub link: LinkMatch,
    /// It is on this VLAN of the link.
    pub vlan: Option<u16>,
}
