//! What the next machined needs to carry on unnoticed. It is kept in `/run`, and links are known by index.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::ExtraRoute;
use super::dhcp::Lease;
use super::dhcp6::Lease6;

#[derive(Default, Serialize, Deserialize)]
pub struct Memory {
    pub leases: BTreeMap<u32, Lease>,
    pub leases6: BTreeMap<u32, Lease6>,
    pub former_mtus: BTreeMap<u32, u32>,
    pub former_multicast: BTreeMap<u32, bool>,
    pub aliases: BTreeMap<String, u32>,
    /// The links that we made members of a bond or bridge.
    pub joined: BTreeSet<u32>,
    pub extra_routes: BTreeMap<String, ExtraRoute>,
    pub primary: Option<IpAddr>,
}
