//! A control plane's way to the other nodes. Connections are kept for the next call, whoever makes it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use corten_api::{FRESH_CONNECTION_HEADER, UNKNOWN_CERTIFICATE};
use corten_node::api_identity::{Forwarding, KnownNode};
use corten_pki::Identity;
use futures_util::future::{FutureExt, select_ok};
use futures_util::{StreamExt, TryFutureExt};
use http::Request;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tonic::{Code, Status};

use crate::connection::CALLS_PER_CONNECTION;
use crate::grpc::{self, Body, Messages};
use crate::machined::client_builder;
use crate::routing::parse_address;

/// A kernel answers at once however busy its node is, so these two can be short.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(5);
/// For whatever needs the other node's apid to run.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// How long one way to a node is tried alone, before the next joins it.
const HEAD_START: Duration = Duration::from_millis(250);
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

/// Each call holds a clone for as long as it lasts.
#[derive(Clone)]
struct Link {
    sender: SendRequest<Body>,
    holders: Arc<()>,
}

type Pool = Mutex<HashMap<String, Vec<Link>>>;

pub struct Forwarder {
    tls: TlsConnector,
    nodes: Vec<KnownNode>,
    pool: Arc<Pool>,
}

impl Forwarder {
    pub fn new(settings: Forwarding, roots: RootCertStore) -> Result<Forwarder> {
        let identity = Identity::from_pem(&settings.certificate, &settings.key)?;
        let mut tls = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![identity.certificate.to_rustls()], identity.key.to_rustls())?;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Forwarder { tls: Arc::new(tls).into(), nodes: settings.nodes, pool: Arc::default() })
    }

    /// A call is sent once at most.
    pub async fn call(&self, target: &str, port: u16, request: Request<Body>) -> Result<Messages, Status> {
        let mut link = match request.headers().contains_key(FRESH_CONNECTION_HEADER) {
            true => self.dial(target, port).await?,
            false => self.link(target, port).await?,
        };
        let response = link.sender.send_request(request).await.map_err(|_| grpc::broken_off())?;
        Ok(grpc::read_reply(response)?.inspect(move |_| _ = Arc::strong_count(&link.holders)).boxed())
    }

    /// A kept connection may be to a node that has died or restarted since, so it has to answer first.
    async fn link(&self, target: &str, port: u16) -> Result<Link, Status> {
        let Some(kept) = self.kept(target) else { return self.dial(target, port).await };
        // Cancel safety: neither has sent the call.
        tokio::select! {
            true = answers(kept.sender.clone()) => Ok(kept),
            dialled = sleep(HEAD_START).then(|()| self.dial(target, port)) => dialled,
        }
    }

    fn kept(&self, target: &str) -> Option<Link> {
        let pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        // The pool is a holder too.
        let has_room = |link: &&Link| Arc::strong_count(&link.holders) <= CALLS_PER_CONNECTION as usize;
        pool.get(target)?.iter().rev().filter(|link| !link.sender.is_closed()).find(has_room).cloned()
    }

    /// The name that the node's certificate must have, and where to look for it.
    async fn locate(&self, target: &str) -> Result<(ServerName<'static>, Vec<IpAddr>), Status> {
        let unknown = || {
            Status::failed_precondition(format!(
                "{target:?} is no address, no member's name and no name in DNS; see `osctl get members`"
            ))
        };
        let name = target.trim_end_matches('.').to_ascii_lowercase();
        if let Some(node) = self.nodes.iter().find(|node| node.name == name || node.aliases.contains(&name)) {
            return Ok((node.name.clone().try_into().map_err(|_| unknown())?, node.addresses.clone()));
        }
        if let Some(address) = parse_address(target) {
            return Ok((address.into(), vec![address]));
        }
        let server = ServerName::try_from(name).map_err(|_| unknown())?;
        let found = timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((target, 0))).await;
        Ok((server, found.ok().and_then(Result::ok).ok_or_else(unknown)?.map(|found| found.ip()).collect()))
    }

    async fn dial(&self, target: &str, port: u16) -> Result<Link, Status> {
        let (server, addresses) = self.locate(target).await?;
        if addresses.is_empty() {
            return Err(Status::unavailable(format!("no address of {target} is known")));
        }
        let dials = (0..).zip(addresses).map(|(turn, address)| {
            let handshake = self.handshake(server.clone(), (address, port).into());
            let dial = async move {
                if turn > 0 {
                    sleep(HEAD_START * turn).await;
                }
                timeout(ANSWER_TIMEOUT, handshake).await?
            };
            dial.map_err(move |error| explain(address, &error)).boxed()
        });
        let (sender, connection) = select_ok(dials).await?.0;
        let link = Link { sender, holders: Arc::default() };
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        pool.entry(target.to_owned()).or_default().push(link.clone());
        tokio::spawn(connection);
        tokio::spawn(drop_when_idle(Arc::downgrade(&self.pool), target.to_owned(), Arc::downgrade(&link.holders)));
        Ok(link)
    }

    async fn handshake(
        &self,
        server: ServerName<'static>,
        address: SocketAddr,
    ) -> io::Result<(SendRequest<Body>, impl Future<Output = hyper::Result<()>> + Send + use<>)> {
        let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT))?;
        let stream = TokioIo::new(self.tls.connect(server, socket).await?);
        let mut builder = client_builder();
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(ANSWER_TIMEOUT);
        let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
        Ok((sender, connection))
    }
}

/// apid itself refuses a method that does not exist, after it has checked the caller.
async fn answers(mut sender: SendRequest<Body>) -> bool {
    let Ok(request) = Request::post("https://node/probe").body(Body::empty()) else { return false };
    let status = sender.send_request(request).await.ok().and_then(|reply| Status::from_header_map(reply.headers()));
    status.is_some_and(|status| status.code() == Code::Unimplemented)
}

/// The connection closes with its last sender.
async fn drop_when_idle(pool: std::sync::Weak<Pool>, target: String, holders: std::sync::Weak<()>) {
    sleep(IDLE_LIFETIME).await;
    while holders.strong_count() > 1 {
        sleep(IDLE_LIFETIME).await;
    }
    let Some(pool) = pool.upgrade() else { return };
    let mut pool = pool.lock().unwrap_or_else(PoisonError::into_inner);
    let links = pool.entry(target.clone()).or_default();
    links.retain(|link| Arc::as_ptr(&link.holders) != holders.as_ptr());
    if links.is_empty() {
        pool.remove(&target);
    }
}

/// Always `Unavailable`, on which waiting clients try again: a node that is starting can fail in each way.
fn explain(address: IpAddr, error: &io::Error) -> Status {
    let fault = match error.get_ref().and_then(|error| error.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(fault)) => Some(fault),
        _ => None,
    };
    Status::unavailable(match fault {
        Some(CertificateError::UnknownIssuer | CertificateError::BadSignature) => format!(
            "{address} {UNKNOWN_CERTIFICATE}: it is in maintenance mode, has not joined yet, or is of another cluster"
        ),
        _ => format!("the endpoint cannot reach {address}: {error}"),
    })
}
