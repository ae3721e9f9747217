//! Where logs and events go, besides the node's own store.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    /// Whether the services' logs are copied to the console.
    pub debug: bool,
    pub services: Vec<LogDestination>,
    pub kernel: Vec<LogDestination>,
    /// The `HOST:PORT` of a gRPC server.
    pub event_sink: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogDestination {
    pub transport: Transport,
    /// `HOST:PORT`.
    pub address: String,
    /// Fields to add to each record.
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}
