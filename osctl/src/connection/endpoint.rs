//! An address to dial, as people write it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result};
use rustls::pki_types::ServerName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// What the node's certificate must name.
    pub host: ServerName<'static>,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let text = text.trim();
            let text = text.strip_prefix("https://").map_or(text, |rest| rest.trim_end_matches('/'));
            if let Ok(address) = text.parse::<SocketAddr>() {
                return Some(Endpoint { host: address.ip().into(), port: address.port() });
            }
            let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
            if let Ok(address) = bare.parse::<IpAddr>() {
                return Some(Endpoint { host: address.into(), port: corten_api::PORT });
            }
            let (name, port) = match text.split_once(':') {
                Some((name, port)) => (name, port.parse().ok()?),
                None => (text, corten_api::PORT),
            };
            Some(Endpoint { host: name.to_ascii_lowercase().try_into().ok()?, port })
        };
        parse().with_context(|| format!("{text:?} is not an address or a host name, with an optional port"))
    }
}

/// Leaves out the usual port.
impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.to_str();
        match self.port {
            corten_api::PORT => formatter.write_str(&host),
            port if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            port => write!(formatter, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_an_endpoint_is_read() {
        for (written, expected) in [
            ("10.0.0.1", "10.0.0.1"),
            (" 10.0.0.1:50000", "10.0.0.1"),
            ("10.0.0.1:1", "10.0.0.1:1"),
            ("fd00:0::1", "fd00::1"),
            ("[fd00::1]", "fd00::1"),
            ("[fd00::1]:7", "[fd00::1]:7"),
            ("https://Node-1.example:7/", "node-1.example:7"),
        ] {
            assert_eq!(written.parse::<Endpoint>().unwrap().to_string(), expected);
        }
        for written in ["", "a b", "a:b", "a:70000", "10.0.0.256", "10.0.0.1/24", "a\r\nb: c"] {
            assert!(written.parse::<Endpoint>().is_err(), "{written}");
        }
    }
}
