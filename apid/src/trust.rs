//! Who the node is and whom it believes, as machined last wrote it, and what that makes of a peer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use corten_api::{Access, Caller, FORWARDER_ROLE, Role};
use corten_node::api_identity::ApiIdentity;
use corten_pki::{Certificate, Identity, Usage};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
};
use tonic::Status;

use crate::forward::Forwarder;

/// How soon an idle connection or stream notices that its caller is no longer believed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Trust {
    pub tls: Arc<ServerConfig>,
    pub local_names: Vec<String>,
    /// Both only on a control plane.
    pub forwarder: Option<Forwarder>,
    pub joining: Option<Arc<ServerConfig>>,
    /// `None` in maintenance mode.
    verifier: Option<Arc<ClientVerifier>>,
}

impl Trust {
    fn parse(json: &[u8]) -> Result<Trust> {
        let file: ApiIdentity = serde_json::from_slice(json)?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        let verifier = match &file.client_cas {
            None => None,
            Some(authorities) => {
                for authority in Certificate::all_from_pem(authorities.join("\n"))? {
                    roots.add(authority.to_rustls())?;
                }
                let inner = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider).build()?;
                Some(Arc::new(ClientVerifier { inner, revoked: file.revoked }))
            }
        };
        let identity = Identity::from_pem(&file.certificate, &file.key)?;
        Ok(Trust {
            tls: server_tls(verifier.clone().map(|verifier| verifier as _), &identity)?,
            local_names: file.local_names,
            forwarder: file.forwarding.map(|settings| Forwarder::new(settings, roots)).transpose()?,
            joining: file.joining.as_ref().map(crate::joining::tls).transpose()?,
            verifier,
        })
    }
}

pub fn server_tls(verifier: Option<Arc<dyn ClientCertVerifier>>, identity: &Identity) -> Result<Arc<ServerConfig>> {
    let mut tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth))
        .with_single_cert(vec![identity.certificate.to_rustls()], identity.key.to_rustls())?;
    tls.alpn_protocols = vec![b"h2".to_vec()];
    // Clients do not resume sessions, so storing them would only cost memory.
    tls.session_storage = Arc::new(NoServerSessionStorage {});
    tls.send_tls13_tickets = 0;
    Ok(Arc::new(tls))
}

/// The identity file. It is read at each decision, so a change holds from the moment of machined's rename.
pub struct TrustFile {
    path: PathBuf,
    /// The bytes last seen, and the last content that made sense.
    loaded: Mutex<(Vec<u8>, Arc<Trust>)>,
}

impl TrustFile {
    pub fn open(path: PathBuf) -> Result<TrustFile> {
        let context = || format!("loading {}", path.display());
        let bytes = std::fs::read(&path).with_context(context)?;
        let trust = Arc::new(Trust::parse(&bytes).with_context(context)?);
        Ok(TrustFile { path, loaded: Mutex::new((bytes, trust)) })
    }

    pub fn current(&self) -> Arc<Trust> {
        let (seen, trust) = &mut *self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(bytes) = std::fs::read(&self.path)
            && bytes != *seen
        {
            match Trust::parse(&bytes) {
                Ok(parsed) => *trust = Arc::new(parsed),
                Err(error) => tracing::error!("keeping the old identity: loading {}: {error:#}", self.path.display()),
            }
            *seen = bytes;
        }
        trust.clone()
    }
}

/// The far end of a connection.
pub struct Peer {
    pub trust: Arc<TrustFile>,
    address: SocketAddr,
    chain: Vec<CertificateDer<'static>>,
    verdict: Mutex<Option<Verdict>>,
}

/// Holds until the trust changes or the certificate expires.
struct Verdict {
    under: Arc<Trust>,
    expires: SystemTime,
    caller: Caller,
}

impl Peer {
    /// `chain` is what the peer proved in the handshake to hold the key of, if anything.
    pub fn new(trust: Arc<TrustFile>, address: SocketAddr, chain: Vec<CertificateDer<'static>>) -> Peer {
        Peer { trust, address, chain, verdict: Mutex::default() }
    }

    /// Who the peer is now, which need not be who it was at the handshake.
    pub fn caller(&self) -> Result<Caller, Status> {
        let trust = self.trust.current();
        let Some(verifier) = &trust.verifier else {
            return Ok(Caller { access: Access::Maintenance, name: String::new(), peer: self.address });
        };
        let mut verdict = self.verdict.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(verdict) = &*verdict
            && Arc::ptr_eq(&verdict.under, &trust)
            && SystemTime::now() <= verdict.expires
        {
            return Ok(verdict.caller.clone());
        }
        let Some((leaf, intermediates)) = self.chain.split_first() else {
            return Err(Status::unauthenticated("the node now has a config, and needs a client certificate"));
        };
        let certificate = verifier.verify(leaf, intermediates, UnixTime::now()).map_err(|error| {
            Status::unauthenticated(format!("the node no longer accepts the client certificate: {error}"))
        })?;
        let roles = certificate.organizations().iter().filter_map(|name| Role::from_name(name)).collect();
        // The certificates that clients generate have no common name.
        let name = certificate.common_name().unwrap_or_else(|| certificate.fingerprint());
        let caller = Caller { access: Access::Roles(roles), name, peer: self.address };
        *verdict = Some(Verdict { under: trust, expires: certificate.not_after(), caller: caller.clone() });
        Ok(caller)
    }

    /// Whether it is another node's apid, whose word on who calls is believed. Ask after [`Self::caller`].
    pub fn is_forwarder(&self) -> bool {
        let certificate = self.chain.first().and_then(|leaf| Certificate::from_der(leaf).ok());
        certificate.is_some_and(|certificate| certificate.organizations().iter().any(|name| name == FORWARDER_ROLE))
    }

    pub fn check_still(&self, caller: &Caller) -> Result<(), Status> {
        if self.caller()? == *caller { Ok(()) } else { Err(Status::unauthenticated("the node has lost its config")) }
    }

    /// Returns when the peer stops being `caller`.
    pub async fn dismissed(&self, caller: &Caller) -> Status {
        loop {
            tokio::time::sleep(RECHECK_INTERVAL).await;
            if let Err(status) = self.check_still(caller) {
                return status;
            }
        }
    }
}

#[derive(Debug)]
struct ClientVerifier {
    inner: Arc<dyn ClientCertVerifier>,
    revoked: BTreeSet<String>,
}

impl ClientVerifier {
    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        mut now: UnixTime,
    ) -> Result<Certificate, rustls::Error> {
        // A certificate from the future shows that this node's clock is behind, and the owner needs a way in to fix it.
        while let Err(error) = self.inner.verify_client_cert(leaf, intermediates, now) {
            match error {
                rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })
                    if not_before > now =>
                {
                    now = not_before;
                }
                error => return Err(error),
            }
        }
        let certificate = Certificate::from_der(leaf).map_err(|_| CertificateError::BadEncoding)?;
        // Any other usage would let a node's own server certificate pass for a client's.
        if certificate.usage() != Some(Usage::Client) {
            return Err(CertificateError::InvalidPurpose.into());
        }
        if self.revoked.contains(&certificate.fingerprint()) {
            return Err(CertificateError::Revoked.into());
        }
        Ok(certificate)
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.verify(leaf, intermediates, now).map(|_| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}
