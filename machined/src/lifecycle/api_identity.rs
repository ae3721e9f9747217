//! Gives apid its certificate, and tells it whom to let in.

use std::path::Path;
use std::time::SystemTime;

use corten_config::Config;
use corten_node::api_identity::{ApiIdentity, Forwarding, Joining, KnownNode};
use corten_node::{accounts, paths};
use corten_pki::{Certificate, CertificateAuthority, Identity, KeyAlgorithm, LeafRequest, San, Usage};
use serde::Serialize;

use crate::certificates::{self, Revoked};
use crate::cluster::{Member, WorkerCertificates};
use crate::facts::own_names;
use crate::network::{HostnameStatus, NodeAddress};
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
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
#[serde(rename_all = "camelCase")]
pub struct ApiCertificate {
    pub maintenance: bool,
    /// Also on a worker that has not joined yet.
    pub self_signed: bool,
    pub fingerprint: String,
    names: Vec<String>,
}

impl Resource for ApiCertificate {
    const DEFINITION: Definition = Definition::new("runtime", "ApiCertificates.runtime.corten.dev", "ApiCertificate")
        .columns(&[("Maintenance", "{.maintenance}"), ("Fingerprint", "{.fingerprint}")]);
}

pub fn served_api_identity() -> Option<ApiIdentity> {
    serde_json::from_slice(&std::fs::read(paths::API_IDENTITY).ok()?).ok()
}

fn is_self_signed(identity: &Identity) -> bool {
    identity.certificate.is_signed_by(&identity.certificate)
}

/// `current` is a certificate and its key, in PEM.
fn keep_or_issue(
    ca: &CertificateAuthority,
    current: Option<(&String, &String)>,
    request: &LeafRequest,
    now: SystemTime,
) -> anyhow::Result<Identity> {
    match current.and_then(|(certificate, key)| Identity::from_pem(certificate, key).ok()) {
        Some(identity) if ca.suits(&identity, request, now) => Ok(identity),
        _ => Ok(ca.issue(request, now)?),
    }
}

fn known_node(member: &Member) -> KnownNode {
    // A control plane's other aliases can be a load balancer's.
    let is_own =
        |alias: &&String| alias.split('.').next() == member.hostname.split('.').next() || alias.starts_with("127.");
    let aliases = member.aliases.iter().filter(is_own).cloned().collect();
    KnownNode { name: member.hostname.clone(), aliases, addresses: member.addresses.clone() }
}

fn forwarding(
    store: &Store,
    ca: &CertificateAuthority,
    old: Option<&ApiIdentity>,
    now: SystemTime,
) -> anyhow::Result<Forwarding> {
    let name = format!("apid:{}", crate::facts::node_name(store).unwrap_or_default());
    let request = LeafRequest::new(name, Usage::Client, LEAF_LIFETIME).organization(corten_api::FORWARDER_ROLE);
    let old = old.and_then(|old| old.forwarding.as_ref()).map(|old| (&old.certificate, &old.key));
    let Identity { certificate, key } = keep_or_issue(ca, old, &request, now)?;
    let nodes = store.list::<Member>().iter().map(|(_, member)| known_node(member)).collect();
    Ok(Forwarding { certificate: certificate.pem(), key: key.pem(), nodes })
}

fn joining(ca: &CertificateAuthority, old: Option<&ApiIdentity>, now: SystemTime) -> anyhow::Result<Joining> {
    let name = San::Dns(corten_api::JOIN_SERVER_NAME.to_owned());
    let request = LeafRequest::new("apid", Usage::Server, LEAF_LIFETIME).sans([name]);
    let old = old.and_then(|old| old.joining.as_ref()).map(|old| (&old.certificate, &old.key));
    let Identity { certificate, key } = keep_or_issue(ca, old, &request, now)?;
    Ok(Joining { certificate: certificate.pem(), key: key.pem() })
}

pub struct ApiIdentityFile;

impl Controller for ApiIdentityFile {
    const NAME: &'static str = "api-identity";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<ApiTrust>().input::<NodeAddress>().input::<HostnameStatus>();
        wiring.input::<crate::time::TimeStatus>();
        wiring.input::<WorkerCertificates>().input::<Member>().input::<Revoked>();
        wiring.output::<ApiCertificate>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (trust, now) = (pass.get::<ApiTrust>(ApiTrust::ID), SystemTime::now());
        let (mut names, old) = (own_names(pass), served_api_identity());
        // A restarted machined has yet to learn the node's addresses, which apid must go on answering to.
        let is_known = pass.get::<NodeAddress>(NodeAddress::ID).is_some()
            && pass.get::<HostnameStatus>(HostnameStatus::ID).is_some();
        if let Some(file) = old.as_ref().filter(|_| !is_known) {
            names = file.local_names.iter().filter_map(|name| name.parse().ok()).collect();
        }
        // The config's names can be a load balancer's, or other nodes': they are no reason to answer as them.
        let local_names = names.iter().map(ToString::to_string).collect();
        names.extend(trust.iter().flat_map(|trust| trust.names.clone()));
        let request = LeafRequest::new("apid", Usage::Server, LEAF_LIFETIME).sans(names.clone());
        let issuer = trust.as_ref().filter(|trust| !trust.is_worker).map(|trust| &trust.ca);
        let served = old.as_ref().map(|old| (&old.certificate, &old.key));
        let given = pass.get::<WorkerCertificates>(WorkerCertificates::ID).and_then(|issued| issued.api.clone());
        let identity = match (issuer, given) {
            (Some(ca), _) => keep_or_issue(ca, served, &request, now)?,
            (None, Some(given)) => given,
            // Someone may have read its fingerprint off the console.
            (None, None) => match served.and_then(|(certificate, key)| Identity::from_pem(certificate, key).ok()) {
                Some(identity) if is_self_signed(&identity) => identity,
                _ => Identity::self_signed(&names)?,
            },
        };
        let file = ApiIdentity {
            certificate: identity.certificate.pem(),
            key: identity.key.pem(),
            client_cas: trust.as_ref().map(|trust| trust.client_cas().map(Certificate::pem).collect()),
            revoked: certificates::revoked(),
            local_names,
            forwarding: issuer.map(|ca| forwarding(pass, ca, old.as_ref(), now)).transpose()?,
            joining: issuer.map(|ca| joining(ca, old.as_ref(), now)).transpose()?,
        };
        corten_node::fs::ensure(
            Path::new(paths::API_IDENTITY),
            &serde_json::to_vec(&file)?,
            0o400,
            Some(accounts::APID.id),
        )?;

        let names = identity.certificate.sans().iter().map(ToString::to_string).collect();
        let fingerprint = identity.certificate.fingerprint();
        pass.put(
            ApiTrust::ID,
            ApiCertificate { maintenance: trust.is_none(), self_signed: is_self_signed(&identity), fingerprint, names },
        );
        pass.put(system::APID, system::apid());
        Ok(())
    }
}
