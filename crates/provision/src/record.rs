//! What a cluster consists of, as stored in its folder.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub(crate) const FILE: &str = "cluster.json";
const FORMAT: u32 = 1;

/// A cluster's network is a /24.
pub const MAX_NODES: usize = 250;

/// A cluster's name. It becomes a folder and the start of each node's host name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        ensure!(
            (1..=40).contains(&name.len()) && name.bytes().all(allowed) && name.trim_matches('-') == name,
            "a cluster's name is 1 to 40 lower-case letters, digits and inner hyphens"
        );
        Ok(Self(name))
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProvisionerKind {
    Qemu,
    Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    ControlPlane,
    Worker,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::ControlPlane => "controlplane",
            Self::Worker => "worker",
        })
    }
}

/// The size of each virtual machine. A sandbox shares its host's hardware.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    pub cpus: u16,
    pub memory_mib: u32,
    pub disk_gib: u16,
    /// Blank disks after the first.
    pub extra_disks: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub role: Role,
    /// Where the host reaches the node.
    pub address: Ipv4Addr,
    /// Where other nodes reach it.
    pub cluster_address: Ipv4Addr,
}

impl Node {
    /// The hardware address on the cluster's network. It is fixed, so that no peer's ARP entry goes stale.
    pub(crate) fn mac(&self) -> [u8; 6] {
        let [a, b, c, d] = self.cluster_address.octets();
        [0x02, 0xc0, a, b, c, d]
    }

    pub(crate) fn mac_text(&self) -> String {
        self.mac().map(|byte| format!("{byte:02x}")).join(":")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub name: Name,
    /// Random. It names what the cluster owns on the host, where clusters of one name can coexist.
    pub id: u32,
    pub provisioner: ProvisionerKind,
    /// Whether the cluster has no route out.
    pub isolated: bool,
    /// Whether the nodes have the ISO in a drive.
    pub iso: bool,
    /// The ports of the host's loopback that virtual machines reach.
    #[serde(default)]
    pub host_ports: Vec<u16>,
    /// Added to each virtual machine's command line, with `{node}` replaced by its number, from 1.
    #[serde(default)]
    pub qemu_arguments: Vec<String>,
    pub hardware: Hardware,
    /// The cluster's network is `10.5.SUBNET.0/24`.
    pub subnet: u8,
    pub nodes: Vec<Node>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    cluster: T,
}

impl Record {
    pub(crate) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let parse = || {
            let stored: Versioned<serde_json::Value> = serde_json::from_slice(&std::fs::read(&path)?)?;
            if stored.format != FORMAT {
                bail!("it has format {}; use the osctl that created the cluster", stored.format);
            }
            Ok(serde_json::from_value(stored.cluster)?)
        };
        parse().with_context(|| format!("reading {}", path.display()))
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let content = serde_json::to_vec_pretty(&Versioned { format: FORMAT, cluster: self })?;
        Ok(corten_node::fs::replace(&folder.join(FILE), &content, 0o644, None)?)
    }

    /// The name of the cluster's link and nftables table on the host. It fills a link name exactly.
    pub fn tag(&self) -> String {
        format!("corten-{:08x}", self.id)
    }

    pub(crate) fn network(&self) -> String {
        format!("{}/24", crate::addresses::in_subnet(self.subnet, 0))
    }

    pub(crate) fn gateway(&self) -> Ipv4Addr {
        crate::addresses::in_subnet(self.subnet, 1)
    }

    /// No node has this address, so control planes can share it.
    pub fn virtual_ip(&self) -> Ipv4Addr {
        crate::addresses::in_subnet(self.subnet, 253)
    }

    /// Forwards to the host's name server. In an isolated cluster nothing listens here.
    pub fn name_server(&self) -> Ipv4Addr {
        crate::addresses::in_subnet(self.subnet, 254)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_the_state_folder_or_break_a_host_name() {
        for good in ["a", "dev-1", "0", &"x".repeat(40)] {
            assert_eq!(good.parse::<Name>().unwrap().as_str(), good);
        }
        for bad in ["", ".", "..", "a/b", "-a", "a-", "A", "a b", "a\n", "é", "a,b", &"x".repeat(41)] {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_record_of_another_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE), r#"{"format": 2, "cluster": {}}"#).unwrap();
        assert!(format!("{:#}", Record::load(folder.path()).unwrap_err()).contains("format 2"));
    }
}
