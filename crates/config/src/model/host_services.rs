//! The host's DNS cache and its clock.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

const NTP_PORT: u16 = 123;

/// The other two are false unless it is enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostDns {
    pub enabled: bool,
    pub serves_pods: bool,
    pub resolves_members: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TimeSync {
    pub disabled: bool,
    /// Best first. When empty, those from DHCP or else the default.
    pub sources: Vec<TimeSource>,
    /// How long etcd and Kubernetes wait for the clock to be set.
    pub boot_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimeSource {
    /// The host is an address or a DNS name.
    Ntp { host: String, port: u16 },
    /// The path of a PTP clock.
    Ptp(String),
}

impl TimeSource {
    pub fn ntp(host: impl ToString) -> Self {
        Self::Ntp { host: host.to_string(), port: NTP_PORT }
    }
}

impl FromStr for TimeSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Opening some other device, such as the watchdog, has effects of its own.
        if let Some(suffix) = text.strip_prefix("/dev/ptp") {
            let is_plain = suffix.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            return is_plain.then(|| Self::Ptp(text.to_owned())).ok_or("expected a PTP device, such as /dev/ptp0");
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::ntp(address));
        }
        let named = || {
            let (host, port) = text.split_once(':').map_or((text, Ok(NTP_PORT)), |(host, port)| (host, port.parse()));
            corten_pki::is_dns_name(host.strip_suffix('.').unwrap_or(host)).then_some((host.to_owned(), port.ok()?))
        };
        let address = text.parse::<SocketAddr>().ok().map(|address| (address.ip().to_string(), address.port()));
        match address.or_else(named) {
            Some((host, port)) if port != 0 => Ok(Self::Ntp { host, port }),
            _ => Err("expected an IP address or a DNS name, perhaps with a port, or a PTP device such as /dev/ptp0"),
        }
    }
}

impl fmt::Display for TimeSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ptp(text) | Self::Ntp { host: text, port: NTP_PORT } => text.fmt(formatter),
            Self::Ntp { host, port } if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Self::Ntp { host, port } => write!(formatter, "{host}:{port}"),
        }
    }
}
