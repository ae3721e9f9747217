//! What apid needs to know to serve. machined replaces the file whenever any of it changes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Certificates and keys are PEM. There is no `Debug`, because of the key.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiIdentity {
    pub certificate: String,
    pub key: String,
    /// The CAs whose clients may call. `None` in maintenance mode, where callers are anonymous.
    pub client_cas: Option<Vec<String>>,
    /// The fingerprints of clients that may not.
    pub revoked: BTreeSet<String>,
    /// The addresses and names that mean this node when a call names its target.
    pub local_names: Vec<String>,
    /// Both only on a control plane.
    #[serde(default)]
    pub forwarding: Option<Forwarding>,
    #[serde(default)]
    pub joining: Option<Joining>,
}

/// The client certificate with which apid calls other nodes, and where they are.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forwarding {
    pub certificate: String,
    pub key: String,
    pub nodes: Vec<KnownNode>,
}

/// Names are in lower case.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownNode {
    pub name: String,
    pub aliases: Vec<String>,
    /// Best first.
    pub addresses: Vec<IpAddr>,
}

/// What the port for joining nodes serves.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joining {
    pub certificate: String,
    pub key: String,
}
