//! The client's file, in the format of talosconfig.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use corten_pki::{Certificate, Identity, KeyAlgorithm, LeafRequest, Usage};
use serde_json::{Value, json};

use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::{Errors, Object, SecretsBundle, keys, yaml};

const ADMIN_LIFETIME: Duration = Duration::from_hours(24 * 365);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OsConfig {
    /// The name of the current context.
    pub context: String,
    pub contexts: BTreeMap<String, Context>,
}

/// How to reach one cluster.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Context {
    pub endpoints: Vec<String>,
    pub nodes: Vec<String>,
    /// The CAs that a node's certificate may come from.
    pub cas: Vec<Certificate>,
    pub identity: Option<Identity>,
    /// Keys that only talosctl uses, kept so that rewriting the file loses nothing.
    pub other: Object,
}

/// For a client of the node API. It has no name, so a node's log calls it by its fingerprint.
pub fn client_request(roles: Vec<String>, lifetime: Duration) -> LeafRequest {
    let request = LeafRequest::new("", Usage::Client, lifetime);
    LeafRequest { organizations: roles, algorithm: KeyAlgorithm::Ed25519, ..request }
}

pub fn admin_request() -> LeafRequest {
    client_request(vec!["os:admin".to_owned()], ADMIN_LIFETIME)
}

impl OsConfig {
    /// One context, with an `os:admin` certificate that lasts a year.
    pub fn admin(
        cluster_name: &str,
        secrets: &SecretsBundle,
        endpoints: Vec<String>,
        now: SystemTime,
    ) -> Result<Self, corten_pki::Error> {
        let identity = secrets.os_ca.issue(&admin_request(), now)?;
        let cas = vec![secrets.os_ca.certificate().clone()];
        let context = Context { endpoints, cas, identity: Some(identity), ..Context::default() };
        Ok(Self { context: cluster_name.to_owned(), contexts: [(cluster_name.to_owned(), context)].into() })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Errors> {
        let report = Report::default();
        let root = yaml::read_one(bytes, &report)?;
        let cursor = Cursor::root(&root, "", &report);
        if let Some(entry) = cursor.map().iter().find(|entry| !["context", "contexts"].contains(&entry.key.as_str())) {
            cursor.name_of(entry).error("unknown key; a client file holds `context` and `contexts`");
            return report.finish(None).map(|(config, _)| config);
        }
        let contexts =
            cursor.get("contexts").entries().map(|(name, it)| (name.to_owned(), Context::read(&it))).collect();
        let config = Self { context: cursor.get("context").string().unwrap_or_default(), contexts };
        report.finish(Some(config)).map(|(config, _)| config)
    }

    pub fn to_yaml(&self) -> String {
        let contexts: Value = self.contexts.iter().map(|(name, context)| (name.clone(), context.to_json())).collect();
        yaml::write_json(json!({ "context": self.context, "contexts": contexts }))
    }
}

impl Context {
    fn read(cursor: &Cursor) -> Self {
        let (ca, crt, key) = (cursor.get("ca"), cursor.get("crt"), cursor.get("key"));
        let identity = || {
            let (certificate, private_key) = (keys::certificate(&crt), keys::private_key(&key));
            key.accept(Identity::new(certificate?, private_key?))
        };
        let mut other = cursor.object().unwrap_or_default();
        other.retain(|name, _| !["endpoints", "nodes", "ca", "crt", "key"].contains(&name.as_str()));
        Self {
            endpoints: cursor.get("endpoints").list(Cursor::string),
            nodes: cursor.get("nodes").list(Cursor::string),
            cas: keys::decode(&ca).and_then(|pem| ca.accept(Certificate::all_from_pem(pem))).unwrap_or_default(),
            identity: (crt.is_set() || key.is_set()).then(identity).flatten(),
            other,
        }
    }

    fn to_json(&self) -> Value {
        let cas: String = self.cas.iter().map(Certificate::pem).collect();
        let mut json = json!({
            "endpoints": self.endpoints,
            "nodes": (!self.nodes.is_empty()).then_some(&self.nodes),
            "ca": (!cas.is_empty()).then(|| keys::encode(cas)),
            "crt": self.identity.as_ref().map(|identity| keys::encode(identity.certificate.pem())),
            "key": self.identity.as_ref().map(|identity| keys::encode(identity.key.talos_pem())),
        });
        for (name, value) in &self.other {
            json[name] = value.clone();
        }
        json
    }
}

/// `other` may hold a password.
impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("endpoints", &self.endpoints)
            .field("nodes", &self.nodes)
            .finish_non_exhaustive()
    }
}
