//! The TLS handshake with a node, and what each way it can fail means to the user.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use corten_pki::{Certificate, Identity};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, WebPkiServerVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Endpoint;

const DIAL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot reach {0}: {1}: check the address, and that the node has finished booting")]
    Unreachable(Endpoint, io::Error),
    #[error("the node is in maintenance mode and has no config yet: use --insecure")]
    Maintenance,
    #[error(
        "the node already has a config and asks for a client certificate: leave out --insecure and use its osconfig"
    )]
    Configured,
    #[error(
        "the node is a worker that has not joined its cluster, and so has no certificate to check: \
         `osctl get conditions --unverified` says why, and each other command takes that flag too"
    )]
    NotJoined,
    #[error("the node's certificate is from another cluster's CA: check the address, --osconfig and --context")]
    OtherCluster,
    #[error(
        "the node's certificate does not name {0}: use one of the node's own addresses, or add it to machine.certSANs"
    )]
    WrongName(String),
    #[error("the node's certificate has expired or is not yet valid: check the clocks of this machine and of the node")]
    NodeCertificateDates,
    #[error("the client certificate has expired by the node's clock: make a new osconfig from the cluster's secrets")]
    ClientExpired,
    #[error("the client certificate has been revoked: an admin makes a new one with `osctl config new`")]
    ClientRevoked,
    #[error("the node refused the client certificate ({0:?}): it must be from the node's CA and for clientAuth alone")]
    ClientRefused(AlertDescription),
    #[error("the node's certificate has the fingerprint {0}, not the one given: compare it with the node's console")]
    Fingerprint(String),
    #[error("{0} does not speak the node API: {1}")]
    Protocol(Endpoint, rustls::Error),
}

impl DialError {
    /// Whether a node that is still starting, or taking its first config, can fail this way.
    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(..)
                | Self::Maintenance
                | Self::NotJoined
                | Self::WrongName(_)
                | Self::NodeCertificateDates
        )
    }
}

/// Whom to believe, and what to show in return.
#[derive(Clone)]
pub struct Credentials {
    verifier: Arc<dyn ServerCertVerifier>,
    client: Option<Arc<CertifiedKey>>,
}

impl Credentials {
    /// For a node that has a config.
    pub fn mutual(authorities: &[Certificate], client: &Identity) -> Result<Self> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        for authority in authorities {
            roots.add(authority.to_rustls()).context("loading the CA certificate")?;
        }
        let chain = vec![client.certificate.to_rustls()];
        let key = CertifiedKey::from_der(chain, client.key.to_rustls(), &provider).context("loading the client key")?;
        let cluster = Some(WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?);
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(Verifier { cluster, fingerprints: Vec::new(), algorithms });
        Ok(Credentials { verifier, client: Some(Arc::new(key)) })
    }

    /// For a node in maintenance mode. With no fingerprints, any server is believed.
    pub fn insecure(fingerprints: Vec<String>) -> Self {
        Credentials { verifier: Verifier::pinned(fingerprints), client: None }
    }

    /// The same client certificate, for a server that is believed as by [`Self::insecure`].
    pub fn pinned(self, fingerprints: Vec<String>) -> Self {
        Credentials { verifier: Verifier::pinned(fingerprints), ..self }
    }

    pub(super) async fn dial(&self, endpoint: &Endpoint) -> Result<BufReader<TlsStream<TcpStream>>, DialError> {
        let resolver = Arc::new(ClientCertificate { key: self.client.clone(), asked: AtomicBool::new(false) });
        let handshake = async {
            let mut config = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
                .with_protocol_versions(&[&rustls::version::TLS13])
                .map_err(io::Error::other)?
                .dangerous()
                .with_custom_certificate_verifier(self.verifier.clone())
                .with_client_cert_resolver(resolver.clone());
            config.alpn_protocols = vec![b"h2".to_vec()];
            let socket = TcpStream::connect((&*endpoint.host.to_str(), endpoint.port)).await?;
            socket.set_nodelay(true)?;
            let connector = TlsConnector::from(Arc::new(config));
            let mut stream = BufReader::new(connector.connect(endpoint.host.clone(), socket).await?);
            // A refusal of our certificate comes after the handshake, in place of the server's first frame.
            if stream.fill_buf().await?.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Ok(stream)
        };
        let outcome = tokio::time::timeout(DIAL_TIMEOUT, handshake).await;
        let outcome = outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outcome.map_err(|error| self.explain(endpoint, error, resolver.asked.load(Ordering::Relaxed)))
    }

    /// Only a node with a config asks for a certificate, and it asks before it shows its own.
    fn explain(&self, endpoint: &Endpoint, error: io::Error, asked_for_certificate: bool) -> DialError {
        use CertificateError as Fault;
        use rustls::Error::{AlertReceived, General, InvalidCertificate};

        match error.downcast::<rustls::Error>() {
            Err(error) => DialError::Unreachable(endpoint.clone(), error),
            Ok(_) if asked_for_certificate && self.client.is_none() => DialError::Configured,
            Ok(General(fingerprint)) => DialError::Fingerprint(fingerprint),
            Ok(InvalidCertificate(_)) if !asked_for_certificate && self.client.is_some() => DialError::Maintenance,
            Ok(InvalidCertificate(Fault::ApplicationVerificationFailure)) => DialError::NotJoined,
            // Every cluster's CA has the same subject, so a foreign one shows as a bad signature.
            Ok(InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature)) => DialError::OtherCluster,
            Ok(InvalidCertificate(Fault::NotValidForNameContext { .. })) => {
                DialError::WrongName(endpoint.host.to_str().into_owned())
            }
            Ok(InvalidCertificate(Fault::ExpiredContext { .. } | Fault::NotValidYetContext { .. })) => {
                DialError::NodeCertificateDates
            }
            Ok(AlertReceived(AlertDescription::CertificateExpired)) => DialError::ClientExpired,
            Ok(AlertReceived(AlertDescription::CertificateRevoked)) => DialError::ClientRevoked,
            Ok(AlertReceived(alert)) if asked_for_certificate => DialError::ClientRefused(alert),
            Ok(error) => DialError::Protocol(endpoint.clone(), error),
        }
    }
}

/// Notes whether the server asked for it.
#[derive(Debug)]
struct ClientCertificate {
    key: Option<Arc<CertifiedKey>>,
    asked: AtomicBool,
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.asked.store(true, Ordering::Relaxed);
        self.key.clone()
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}

/// Believes a server by its CA or else by the fingerprint of its key, and always makes it prove that it holds the key.
#[derive(Debug)]
struct Verifier {
    cluster: Option<Arc<WebPkiServerVerifier>>,
    fingerprints: Vec<String>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn pinned(fingerprints: Vec<String>) -> Arc<Self> {
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        Arc::new(Self { cluster: None, fingerprints, algorithms })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
        match &self.cluster {
            Some(_) if parsed.is_signed_by(&parsed) => {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
            Some(cluster) => return cluster.verify_server_cert(certificate, intermediates, name, ocsp, now),
            None => {}
        }
        let fingerprint = parsed.fingerprint();
        if self.fingerprints.is_empty() || self.fingerprints.contains(&fingerprint) {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(rustls::Error::General(fingerprint))
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
