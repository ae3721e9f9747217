//! Accepting connections, and the life of each: handshake, seat, HTTP/2.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::machined::Machined;
use crate::seats::{Seat, Seats};
use crate::trust::{Peer, TrustFile};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const STRANGER_CONNECTIONS: usize = 64;
const CLIENT_CONNECTIONS: usize = 256;
pub const CALLS_PER_CONNECTION: u32 = 64;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// How far a client may send ahead of machined.
const CALL_WINDOW_BYTES: u32 = 256 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 2 * CALL_WINDOW_BYTES;
pub const SEND_BUFFER_BYTES: usize = 64 << 10;
const BACKLOG: i32 = 1024;
/// Strangers must not be able to push a node's history out of the log store.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The pause after a failed accept, which would otherwise fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The accepted sockets inherit these options.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    // The peer's kernel answers these probes, so a client that is paused behind a pager stays connected.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    socket.set_tcp_keepalive(&probes.with_retries(3))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub fn server_builder() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .auto_date_header(false)
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_stream_window_size(CALL_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES);
    builder
}

pub struct Server {
    pub(crate) trust: Arc<TrustFile>,
    pub(crate) machined_socket: PathBuf,
    /// Handshakes and maintenance callers, by network.
    strangers: Seats<IpAddr>,
    /// Holders of certificates, by name.
    clients: Seats<String>,
    last_refusal_logged: Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(identity_file: PathBuf, machined_socket: PathBuf) -> Result<Arc<Server>> {
        Ok(Arc::new(Server {
            trust: Arc::new(TrustFile::open(identity_file)?),
            machined_socket,
            strangers: Seats::new(STRANGER_CONNECTIONS),
            clients: Seats::new(CLIENT_CONNECTIONS),
            last_refusal_logged: Mutex::default(),
        }))
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        loop {
            let (socket, address) = self.accept(&listener).await;
            let seat = self.strangers.take(network(address.ip()));
            tokio::spawn(self.clone().converse(socket, address, seat));
            // Lets a connection that lost its seat close before another opens.
            tokio::task::yield_now().await;
        }
    }

    pub(crate) async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        loop {
            match listener.accept().await {
                Ok(accepted) => return accepted,
                Err(error) => {
                    self.log_refusal(format_args!("accepting a connection: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream, address: SocketAddr, mut seat: Seat) {
        let arrival = corten_api::Arrival { from: address.ip(), opened: corten_node::since_boot() };
        let port = socket.local_addr().map_or(corten_api::PORT, |own| own.port());
        let handshake = TlsAcceptor::from(self.trust.current().tls.clone()).accept(socket);
        let stream = tokio::select! {
            _ = &mut seat => return,
            outcome = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake) => match outcome {
                Ok(Ok(stream)) => stream,
                Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    return self.log_refusal(format_args!("the handshake with {address} failed: {error}"));
                }
                // Probes of the port end here.
                _ => return,
            },
        };
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let peer = Arc::new(Peer::new(self.trust.clone(), address, chain));
        let Ok(caller) = peer.caller() else { return };
        if !caller.is_anonymous() {
            seat = self.clients.take(caller.name.clone());
        }

        let machined = Arc::new(Machined::new(self.machined_socket.clone()));
        let service = hyper::service::service_fn(|mut request: http::Request<_>| {
            arrival.write_header(request.headers_mut());
            let (peer, machined) = (peer.clone(), machined.clone());
            async move { Ok::<_, Infallible>(crate::call::answer(request, peer, machined, port).await) }
        });
        let mut connection = pin!(server_builder().serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut seat => return,
            _ = &mut connection => return,
            _ = peer.dismissed(&caller) => connection.as_mut().graceful_shutdown(),
        }
        // Calls in flight finish, such as the one that brought the new config.
        tokio::select! {
            _ = seat => {}
            _ = connection => {}
        }
    }

    fn log_refusal(&self, message: std::fmt::Arguments<'_>) {
        let mut last = self.last_refusal_logged.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= REFUSAL_LOG_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

/// One IPv6 host can use any address of its /64.
pub fn network(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).into(),
    }
}
