//! `machined dns SETTINGS ADDRESS...`: the listeners, and the way from a packet to its reply.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hickory_proto::op::{Message, ResponseCode};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use super::cache::Cache;
use super::question::{Question, Request};
use super::settings::Settings;
use super::upstream::{self, LARGEST_DATAGRAM, read_framed, write_framed};

/// Each is for one address, so that pods cannot crowd out the node.
const MOST_WAITING_DATAGRAMS: usize = 512;
const MOST_CONNECTIONS: usize = 64;
const IDLE_CONNECTION: Duration = Duration::from_secs(10);
const SETTINGS_CHECK: Duration = Duration::from_millis(100);
/// How long a server that did not answer is asked last.
const DEMOTION: Duration = Duration::from_secs(30);

pub fn run(settings: &str, addresses: &[String]) -> Result<()> {
    // Otherwise it would pass for machined in a list of processes.
    nix::sys::prctl::set_name(c"dns")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let server = Server::new(settings.into());
        for address in addresses {
            server.listen((address.parse::<IpAddr>()?, super::PORT).into())?;
            eprintln!("listening on {address}");
        }
        std::future::pending().await
    })
}

#[derive(Default)]
struct State {
    settings: Settings,
    /// The inode and the time of the file that they are from.
    version: Option<(u64, i64, i64)>,
    checked: Option<Instant>,
    cache: Cache,
    demoted: HashMap<SocketAddr, Instant>,
    /// Clients with one question share one search. This also ends a loop that leads back here through other servers.
    searches: HashMap<Question, Arc<OnceCell<Option<Message>>>>,
}

enum Outcome {
    Reply(Vec<u8>),
    Forward(Box<Request>, Question),
}

pub struct Server {
    settings_file: PathBuf,
    state: Mutex<State>,
}

fn bind(address: SocketAddr, kind: Type) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
    // The pods' address may not be on its link yet.
    socket.set_freebind_v4(true)?;
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    if kind == Type::STREAM { socket.listen(128).map(|()| socket) } else { Ok(socket) }
}

impl Server {
    pub fn new(settings_file: PathBuf) -> Arc<Self> {
        Arc::new(Self { settings_file, state: Mutex::default() })
    }

    pub fn listen(self: &Arc<Self>, address: SocketAddr) -> Result<()> {
        let open = |kind| bind(address, kind).with_context(|| format!("listening on {address}"));
        tokio::spawn(self.clone().serve_datagrams(UdpSocket::from_std(open(Type::DGRAM)?.into())?));
        tokio::spawn(self.clone().serve_connections(TcpListener::from_std(open(Type::STREAM)?.into())?));
        Ok(())
    }

    /// With the current settings.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.checked.is_none_or(|checked| checked.elapsed() > SETTINGS_CHECK) {
            state.checked = Some(Instant::now());
            if let Err(error) = self.reload(&mut state) {
                eprintln!("keeping the old settings: {error:#}");
            }
        }
        state
    }

    fn reload(&self, state: &mut State) -> Result<()> {
        let file = std::fs::metadata(&self.settings_file)?;
        let version = Some((file.ino(), file.mtime(), file.mtime_nsec()));
        if std::mem::replace(&mut state.version, version) != version {
            let settings: Settings = serde_json::from_slice(&std::fs::read(&self.settings_file)?)?;
            if settings.upstreams != state.settings.upstreams {
                eprintln!("forwarding to {:?}", settings.upstreams);
                (state.cache, state.demoted, state.searches) = Default::default();
            }
            state.settings = settings;
        }
        Ok(())
    }

    /// `None` drops the packet.
    fn consider(&self, packet: &[u8], client: IpAddr, over_tcp: bool) -> Option<Outcome> {
        let mut state = Some(self.state()).filter(|state| state.settings.serves(client))?;
        let request = Request::parse(packet, over_tcp)?;
        let reply = match request.question() {
            Err(code) => request.reply_with(code, Vec::new()),
            Ok(question) => match state.settings.host_records(&question.query) {
                Some(records) => request.reply_with(ResponseCode::NoError, records),
                None => match state.cache.answer(&question, Instant::now()) {
                    Some(answer) => request.reply(answer),
                    None => return Some(Outcome::Forward(Box::new(request), question)),
                },
            },
        };
        reply.map(Outcome::Reply)
    }

    async fn forward(&self, request: &Request, question: Question) -> Option<Vec<u8>> {
        let search = self.state().searches.entry(question.clone()).or_default().clone();
        let answer = search.get_or_init(|| self.search(&question)).await.clone();
        answer
            .and_then(|answer| request.reply(answer))
            .or_else(|| request.reply_with(ResponseCode::ServFail, Vec::new()))
    }

    async fn search(&self, question: &Question) -> Option<Message> {
        let upstreams = self.state().settings.upstreams.clone();
        let mut order = upstreams.clone();
        order.sort_by_key(|server| self.state().demoted.get(server).is_some_and(|since| since.elapsed() < DEMOTION));
        let found = upstream::ask(&order, question).await;
        let mut state = self.state();
        state.searches.remove(question);
        let (mut answer, silent) = found?;
        if state.settings.upstreams == upstreams {
            state.demoted.extend(silent.into_iter().map(|server| (server, Instant::now())));
            state.cache.store(question, &mut answer, Instant::now());
        }
        Some(answer)
    }

    async fn serve_datagrams(self: Arc<Self>, socket: UdpSocket) {
        let (socket, seats) = (Arc::new(socket), Arc::new(Semaphore::new(MOST_WAITING_DATAGRAMS)));
        let mut packet = vec![0; LARGEST_DATAGRAM];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut packet).await else { continue };
            match self.consider(&packet[..length], client.ip(), false) {
                Some(Outcome::Reply(reply)) => drop(socket.send_to(&reply, client).await),
                Some(Outcome::Forward(request, question)) => {
                    let Ok(seat) = seats.clone().try_acquire_owned() else { continue };
                    let (server, socket) = (self.clone(), socket.clone());
                    tokio::spawn(async move {
                        let _seat = seat;
                        socket.send_to(&server.forward(&request, question).await?, client).await.ok()
                    });
                }
                None => {}
            }
        }
    }

    async fn serve_connections(self: Arc<Self>, listener: TcpListener) {
        let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(seat) = seats.clone().acquire_owned().await {
            let Ok((stream, client)) = listener.accept().await else { continue };
            if self.state().settings.serves(client.ip()) {
                let server = self.clone();
                tokio::spawn(async move {
                    let _seat = seat;
                    server.converse(stream, client.ip()).await
                });
            }
        }
    }

    async fn converse(&self, mut stream: TcpStream, client: IpAddr) -> Option<()> {
        loop {
            let packet = timeout(IDLE_CONNECTION, read_framed(&mut stream)).await.ok()?.ok()?;
            let reply = match self.consider(&packet, client, true)? {
                Outcome::Reply(reply) => reply,
                Outcome::Forward(request, question) => self.forward(&request, question).await?,
            };
            timeout(IDLE_CONNECTION, write_framed(&mut stream, &reply)).await.ok()?.ok()?;
        }
    }
}
