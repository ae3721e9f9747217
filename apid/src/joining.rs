//! Port 50001 of a control plane, where callers have no certificate from the cluster yet. apid finds out which key
//! a caller holds, and keeps callers few, slow and brief. machined checks their tokens.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use corten_api::{Access, Caller, Method};
use corten_node::api_identity::Joining;
use corten_pki::{Certificate, Identity};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tonic::Status;

use crate::call::{name_caller, read_whole};
use crate::connection::{Server, network, server_builder};
use crate::grpc::{self, Body};
use crate::machined::Machined;
use crate::rate::RateLimit;
use crate::seats::Seats;
use crate::trust::server_tls;

const CONNECTIONS: usize = 128;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(30);
const CALLS_PER_CONNECTION: u32 = 2;
const MAX_REQUEST_BYTES: usize = 32 << 10;

pub fn tls(settings: &Joining) -> Result<Arc<ServerConfig>> {
    let algorithms = rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
    let identity = Identity::from_pem(&settings.certificate, &settings.key)?;
    server_tls(Some(Arc::new(AnyKey(algorithms))), &identity)
}

impl Server {
    /// A node that is no control plane closes each connection.
    pub async fn serve_joining(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let (seats, rate) = (Seats::new(CONNECTIONS), Arc::new(RateLimit::default()));
        loop {
            let (socket, address) = self.accept(&listener).await;
            if rate.admits(network(address.ip()), Instant::now())
                && let Some(tls) = self.trust.current().joining.clone()
            {
                let machined = Arc::new(Machined::new(self.machined_socket.clone()));
                let (seat, talk) = (seats.take(network(address.ip())), converse(socket, tls, machined, rate.clone()));
                tokio::spawn(async {
                    tokio::select! {
                        _ = seat => {}
                        _ = tokio::time::timeout(CONNECTION_LIFETIME, talk) => {}
                    }
                });
            }
            tokio::task::yield_now().await;
        }
    }
}

async fn converse(
    socket: TcpStream,
    tls: Arc<ServerConfig>,
    machined: Arc<Machined>,
    rate: Arc<RateLimit>,
) -> Option<()> {
    let peer: SocketAddr = socket.peer_addr().ok()?;
    let stream = TlsAcceptor::from(tls).accept(socket).await.ok()?;
    let name = Certificate::from_der(stream.get_ref().1.peer_certificates()?.first()?).ok()?.fingerprint();
    let caller = Caller { access: Access::Joining, name, peer };
    let service = hyper::service::service_fn(|request| {
        let (caller, machined, is_admitted) =
            (caller.clone(), machined.clone(), rate.admits(network(peer.ip()), Instant::now()));
        async move {
            let reply = match is_admitted {
                true => answer(request, &caller, &machined).await,
                false => Err(Status::resource_exhausted("too many calls come from this address; try again later")),
            };
            Ok::<_, Infallible>(reply.unwrap_or_else(Status::into_http))
        }
    });
    let mut builder = server_builder();
    builder.max_concurrent_streams(CALLS_PER_CONNECTION).initial_connection_window_size(64 << 10);
    builder.serve_connection(TokioIo::new(stream), service).await.ok()
}

async fn answer(request: Request<Incoming>, caller: &Caller, machined: &Machined) -> Result<Response<Body>, Status> {
    let (mut head, body) = request.into_parts();
    Method::authorize(head.uri.path(), &caller.access)?;
    name_caller(&mut head, caller)?;
    let too_large = || format!("a request on this port is at most {} KiB", MAX_REQUEST_BYTES >> 10);
    let body = read_whole(Body::new(body), MAX_REQUEST_BYTES, too_large).await?;
    Ok(grpc::write_reply(machined.call(Request::from_parts(head, Body::new(body))).await?))
}

/// Takes any certificate, and still makes the caller prove that it holds the key.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
