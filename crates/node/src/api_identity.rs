//! What apid needs to know to serve. machined replaces the file whenever any of it changes.

use serde::{Deserialize, Serialize};

/// Certificates and keys are PEM. There is no `Debug`, because of the key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiIdentity {
    pub certificate: String,
    pub key: String,
    /// The CAs whose clients may call. `None` in maintenance mode, where callers are anonymous.
    pub client_cas: Option<Vec<String>>,
    /// The addresses and names that mean this node when a call names its target.
    pub local_names: Vec<String>,
}
