//! Gives apid its certificate, and tells it whom to let in.

use std::path::Path;
use std::time::SystemTime;

use corten_config::Config;
use corten_node::api_identity::ApiIdentity;
use corten_node::{accounts, paths};
use corten_pki::{Certificate, CertificateAuthority, Identity, KeyAlgorithm, LeafRequest, San, Usage};
use serde::Serialize;

use crate::facts::own_names;
use crate::network::{HostnameStatus, NodeAddress};
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::services::{LEAF_LIFETIME, ServiceSpec, system};

/// Who owns the node. Without it the node is in maintenance mode.
#[derive(PartialEq, Serialize)]
pub struct ApiTrust {
    /// On a worker, a CA that no other machine knows. With it machined can call its own API, and a release
    /// that has no workers still keeps strangers out.
    #[serde(skip)]
    pub ca: CertificateAuthority,
    /// On a worker, `machine.ca` comes first.
    #[serde(skip)]
    pub accepted: Vec<Certificate>,
    /// For the node's certificate, besides those that it finds itself.
    #[serde(skip)]
    pub names: Vec<San>,
    #[serde(skip)]
    pub is_worker: bool,
}

impl ApiTrust {
    pub const ID: &str = "api";

    pub fn of(config: &Config) -> anyhow::Result<Self> {
        let (mut accepted, names) = (config.machine.accepted_cas.clone(), config.machine.cert_sans.clone());
        let ca = match &config.control_plane {
            Some(control_plane) => control_plane.os_ca.clone(),
            None => {
                accepted.insert(0, config.machine.ca.clone());
                // A clock that is set later must not find it too new.
                let start = config.machine.ca.not_before();
                CertificateAuthority::generate(Some("corten-node"), KeyAlgorithm::Ed25519, start)?
            }
        };
        Ok(Self { ca, accepted, names, is_worker: config.control_plane.is_none() })
    }

    /// `machine.ca`.
    pub fn owner(&self) -> &Certificate {
        self.accepted.first().filter(|_| self.is_worker).unwrap_or(self.ca.certificate())
    }

    pub fn client_cas(&self) -> impl Iterator<Item = &Certificate> {
        [self.ca.certificate()].into_iter().chain(&self.accepted)
    }
}

impl Resource for ApiTrust {
    const DEFINITION: Definition = Definition::new("secrets", "ApiTrusts.secrets.corten.dev", "ApiTrust").sensitive();
}

/// The certificate that apid serves.
#[derive(PartialEq, Serialize)]
pub struct ApiCertificate {
    pub maintenance: bool,
    pub fingerprint: String,
    names: Vec<String>,
}

impl Resource for ApiCertificate {
    const DEFINITION: Definition = Definition::new("runtime", "ApiCertificates.runtime.corten.dev", "ApiCertificate")
        .columns(&[("Maintenance", "{.maintenance}"), ("Fingerprint", "{.fingerprint}")]);
}

fn current_file() -> Option<ApiIdentity> {
    serde_json::from_slice(&std::fs::read(paths::API_IDENTITY).ok()?).ok()
}

/// What apid serves now, and whether that is in maintenance mode.
fn current() -> Option<(Identity, bool)> {
    let file = current_file()?;
    Some((Identity::from_pem(file.certificate, file.key).ok()?, file.client_cas.is_none()))
}

pub struct ApiIdentityFile;

impl Controller for ApiIdentityFile {
    const NAME: &'static str = "api-identity";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<ApiTrust>().input::<NodeAddress>().input::<HostnameStatus>();
        wiring.output::<ApiCertificate>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (trust, now) = (pass.get::<ApiTrust>(ApiTrust::ID), SystemTime::now());
        let mut names = own_names(pass);
        // A restarted machined has yet to learn the node's addresses, which apid must go on answering to.
        let is_known = pass.get::<NodeAddress>(NodeAddress::ID).is_some()
            && pass.get::<HostnameStatus>(HostnameStatus::ID).is_some();
        if let Some(file) = current_file().filter(|_| !is_known) {
            names = file.local_names.iter().filter_map(|name| name.parse().ok()).collect();
        }
        // The config's names can be a load balancer's, or other nodes': they are no reason to answer as them.
        let local_names = names.iter().map(ToString::to_string).collect();
        names.extend(trust.iter().flat_map(|trust| trust.names.clone()));
        let request = LeafRequest::new("apid", Usage::Server, LEAF_LIFETIME).sans(names.clone());
        let identity = match (&trust, current()) {
            (Some(trust), Some((identity, _))) if trust.ca.suits(&identity, &request, now) => identity,
            (Some(trust), _) => trust.ca.issue(&request, now)?,
            // Someone may have read its fingerprint off the console.
            (None, Some((identity, true))) => identity,
            (None, _) => Identity::self_signed(&names)?,
        };
        let file = ApiIdentity {
            certificate: identity.certificate.pem(),
            key: identity.key.pem(),
            client_cas: trust.as_ref().map(|trust| trust.client_cas().map(Certificate::pem).collect()),
            local_names,
        };
        corten_node::fs::ensure(
            Path::new(paths::API_IDENTITY),
            &serde_json::to_vec(&file)?,
            0o400,
            Some(accounts::APID.id),
        )?;

        let names = identity.certificate.sans().iter().map(ToString::to_string).collect();
        let fingerprint = identity.certificate.fingerprint();
        pass.put(ApiTrust::ID, ApiCertificate { maintenance: trust.is_none(), fingerprint, names });
        pass.put(system::APID, system::apid());
        Ok(())
    }
}
