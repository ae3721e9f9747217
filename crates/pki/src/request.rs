//! What a leaf certificate is asked to say.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use crate::KeyAlgorithm;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeafRequest {
    /// Left out when empty.
    pub common_name: String,
    /// Roles for the node API, groups for Kubernetes. At most two.
    pub organizations: Vec<String>,
    /// Order and repeats do not matter.
    pub sans: Vec<San>,
    pub usage: Usage,
    pub lifetime: Duration,
    pub algorithm: KeyAlgorithm,
}

impl LeafRequest {
    /// A request for an ECDSA P-256 key, with no organisation and no other names.
    pub fn new(common_name: impl Into<String>, usage: Usage, lifetime: Duration) -> Self {
        Self {
            common_name: common_name.into(),
            organizations: Vec::new(),
            sans: Vec::new(),
            usage,
            lifetime,
            algorithm: KeyAlgorithm::EcdsaP256,
        }
    }

    #[must_use]
    pub fn organization(mut self, organization: impl Into<String>) -> Self {
        self.organizations.push(organization.into());
        self
    }

    #[must_use]
    pub fn sans(mut self, sans: impl IntoIterator<Item = San>) -> Self {
        self.sans.extend(sans);
        self
    }
}

/// The extended key usage of a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    ServerAndClient,
}

/// A subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum San {
    Dns(String),
    Ip(IpAddr),
}

impl From<IpAddr> for San {
    fn from(address: IpAddr) -> Self {
        Self::Ip(address)
    }
}

impl FromStr for San {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(address) => Ok(Self::Ip(address)),
            Err(_) if is_dns_name(text.strip_prefix("*.").unwrap_or(text)) => Ok(Self::Dns(text.to_ascii_lowercase())),
            Err(_) => Err("expected an IP address or a DNS name, without scheme or port"),
        }
    }
}

impl fmt::Display for San {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

/// Whether TLS clients take this as a name. A mistyped address such as `10.0.0.256` is not one.
pub fn is_dns_name(text: &str) -> bool {
    !text.ends_with('.') && rustls::pki_types::DnsName::try_from(text).is_ok()
}
