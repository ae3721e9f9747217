//! The TCP connection that brought a call, as the node that serves the call saw it.

use std::net::IpAddr;
use std::time::Duration;

use tonic::metadata::MetadataMap;

const HEADER: &str = "corten-arrival";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// For a forwarded call, the node that forwarded it.
    pub from: IpAddr,
    /// When it was accepted, since the boot.
    pub opened: Duration,
}

impl Arrival {
    /// Replaces whatever the headers claimed.
    pub fn write_header(&self, headers: &mut http::HeaderMap) {
        match format!("{} {}", self.from.to_canonical(), self.opened.as_micros()).parse() {
            Ok(value) => headers.insert(HEADER, value),
            Err(_) => headers.remove(HEADER),
        };
    }

    pub fn from_metadata(metadata: &MetadataMap) -> Option<Self> {
        let (from, opened) = metadata.get(HEADER)?.to_str().ok()?.split_once(' ')?;
        Some(Self { from: from.parse().ok()?, opened: Duration::from_micros(opened.parse().ok()?) })
    }
}
