//! What STATE keeps of the cluster, so that a node starts with every control plane down.

use std::path::Path;

use anyhow::Result;
use corten_node::paths;
use corten_pki::Identity;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::WorkerCertificates;
use super::member::{Member, Members};
use crate::lifecycle::ApiTrust;
use crate::runtime::Store;
use crate::state_file;

const KEY: &str = "node-key.json";
const CERTIFICATES: &str = "worker-certificates.json";
const MEMBERS: &str = "members.json";

#[derive(Serialize, Deserialize)]
struct Pem {
    certificate: String,
    key: String,
}

impl Pem {
    fn of(identity: &Identity) -> Self {
        Self { certificate: identity.certificate.pem(), key: identity.key.pem() }
    }

    fn parse(&self) -> Result<Identity> {
        Ok(Identity::from_pem(&self.certificate, &self.key)?)
    }
}

#[derive(Serialize, Deserialize)]
struct Certificates {
    api: Option<Pem>,
    kubernetes: Vec<Pem>,
}

pub fn read<T: DeserializeOwned>(file: &str) -> Result<Option<T>> {
    state_file::load(file)
}

pub fn write(file: &str, content: &impl Serialize) -> Result<()> {
    state_file::write_nested(&Path::new(paths::STATE).join(file), content)
}

/// The key that the node's name is bound to, in a self-signed certificate. It is made on first use.
pub fn node_key() -> Result<Identity> {
    static MAKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = MAKING.lock();
    if let Some(stored) = read::<Pem>(KEY)? {
        return stored.parse();
    }
    let key = Identity::self_signed(&[])?;
    write(KEY, &Pem::of(&key)).map(|()| key)
}

/// They are in use even if they cannot be saved.
pub fn keep_certificates(store: &Store, issued: WorkerCertificates) -> Result<()> {
    let stored = Certificates {
        api: issued.api.as_ref().map(Pem::of),
        kubernetes: issued.kubernetes.iter().map(Pem::of).collect(),
    };
    store.put(WorkerCertificates::ID, issued);
    write(CERTIFICATES, &stored)
}

pub fn keep_members(store: &Store, members: Members) -> Result<()> {
    store.replace_all(members.clone());
    write(MEMBERS, &members)
}

/// Call it before apid is given its identity. What cannot be read is fetched again.
pub fn load(store: &Store) {
    store.register::<Member>();
    let Some(trust) = store.get::<ApiTrust>(ApiTrust::ID) else { return };
    let certificates = || {
        if let Some(Certificates { api, kubernetes }) = read(CERTIFICATES)?.filter(|_| trust.is_worker) {
            let (api, kubernetes) = (api.as_ref().map(Pem::parse), kubernetes.iter().map(Pem::parse));
            let issued = WorkerCertificates {
                api: api.transpose()?,
                kubernetes: kubernetes.collect::<Result<_>>()?,
                withheld: Vec::new(),
            };
            store.put(WorkerCertificates::ID, issued);
        }
        Ok(())
    };
    let members = read::<Members>(MEMBERS).map(|members| store.replace_all(members.unwrap_or_default()));
    for error in [certificates(), members].into_iter().filter_map(Result::err) {
        tracing::warn!("{error:#}");
    }
}
