//! `machined kube-prism PORT FILE`: a TCP proxy from loopback to the API servers that are ready.
//!
//! It is a process of its own, so that no connection ends with machined. TLS passes through it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::{FutureExt, select_ok};
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::readiness::{self, Health};
use crate::http::{ClientFiles, dial};
use crate::kubernetes::Server;
use crate::task::OwnedTask;

pub const COMMAND: &str = "kube-prism";

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_WITHIN: Duration = Duration::from_secs(2);
/// The head start of each upstream over the next.
const DIAL_STAGGER: Duration = Duration::from_millis(250);
const DIAL_WITHIN: Duration = Duration::from_secs(10);
/// When checks cut nothing, the kernel ends a connection that has been unanswered for this long.
const SILENCE: Duration = Duration::from_secs(30);

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Local,
    Member,
    /// It may be a balancer, whose next connection goes to another server than the one that was checked.
    Endpoint,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    #[serde(flatten)]
    pub server: Server,
    pub source: Source,
}

/// The file that machined writes, and that the proxy follows.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub upstreams: Vec<Upstream>,
    /// For the checks.
    pub files: ClientFiles,
}

#[derive(Default)]
struct Pool(BTreeMap<Server, (Source, Health)>);

impl Pool {
    /// With none ready all are tried, so the checks never make things worse than they would be without them.
    fn candidates(&self, random: &mut fastrand::Rng) -> Vec<Server> {
        let mut all: Vec<_> = self.0.iter().collect();
        random.shuffle(&mut all);
        all.sort_by_key(|(_, (source, _))| *source);
        let has_ready = self.has_ready();
        all.retain(|(_, (_, health))| !has_ready || *health == Health::Ready);
        all.into_iter().map(|(server, _)| server.clone()).collect()
    }

    fn has_ready(&self) -> bool {
        self.0.values().any(|(_, health)| *health == Health::Ready)
    }

    /// A client is cut off only when it has somewhere better to go.
    fn should_leave(&self, server: &Server) -> bool {
        self.has_ready() && self.0.get(server).is_none_or(|(_, health)| *health == Health::Down)
    }
}

pub fn run(port: &str, settings: &str) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.parse()?)).await;
        let listener = listener.with_context(|| format!("listening on port {port} (machine.features.kubePrism)"))?;
        let pool = watch::Sender::new(Pool::default());
        tokio::select! {
            biased;
            outcome = follow(settings, &pool) => outcome,
            () = serve(listener, &pool) => Ok(()),
        }
    })
}

/// Keeps the pool as the file says, with a check running on each upstream.
async fn follow(path: &str, pool: &watch::Sender<Pool>) -> anyhow::Result<()> {
    let (mut known, mut checks) = (Vec::new(), BTreeMap::new());
    loop {
        let Settings { upstreams, files } = serde_json::from_slice(&std::fs::read(path)?).context(path.to_owned())?;
        if upstreams != known {
            pool.send_modify(|pool| {
                let health = |server| pool.0.get(server).map(|(_, health)| *health).unwrap_or_default();
                pool.0 = upstreams.iter().map(|it| (it.server.clone(), (it.source, health(&it.server)))).collect();
            });
            // With one upstream there is nothing to decide.
            let checked = if upstreams.len() > 1 { &upstreams[..] } else { &[] };
            checks.retain(|server, _| checked.iter().any(|it| it.server == *server));
            for Upstream { server, .. } in checked {
                let start = || OwnedTask::spawn(check(server.clone(), files.clone(), pool.clone()));
                checks.entry(server.clone()).or_insert_with(start);
            }
            known = upstreams;
        }
        sleep(RELOAD_INTERVAL).await;
    }
}

async fn check(server: Server, files: ClientFiles, pool: watch::Sender<Pool>) {
    readiness::watch(&server, &files, CHECK_WITHIN, |health, reason| {
        eprintln!("{} is {health:?}{}{reason}", server.url(), if reason.is_empty() { "" } else { ": " });
        pool.send_modify(|pool| pool.0.get_mut(&server).into_iter().for_each(|entry| entry.1 = health));
    })
    .await;
}

async fn serve(listener: TcpListener, pool: &watch::Sender<Pool>) {
    loop {
        match listener.accept().await {
            // A client learns of a failure when its connection closes, and the checks log the cause.
            Ok((client, _)) => _ = tokio::spawn(relay(client, pool.subscribe())),
            Err(error) => {
                eprintln!("accepting a connection: {error}");
                sleep(DIAL_STAGGER).await;
            }
        }
    }
}

async fn relay(mut client: TcpStream, mut pool: watch::Receiver<Pool>) -> anyhow::Result<()> {
    // The supervisor's probe only connects, and should not bother an API server.
    if client.peek(&mut [0]).await? == 0 {
        return Ok(());
    }
    client.set_nodelay(true)?;
    let candidates = pool.borrow().candidates(&mut fastrand::Rng::new());
    anyhow::ensure!(!candidates.is_empty(), "no upstream");
    let dials = candidates.iter().zip(0..).map(|(server, place)| {
        let connect = async move {
            if place > 0 {
                sleep(DIAL_STAGGER * place).await;
            }
            anyhow::Ok((server, dial((server.host.as_str(), server.port)).await?))
        };
        connect.boxed()
    });
    let (server, mut upstream) = timeout(DIAL_WITHIN, select_ok(dials)).await??.0;
    let socket = SockRef::from(&upstream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE / 2).with_interval(SILENCE / 6))?;
    socket.set_tcp_user_timeout(Some(SILENCE))?;
    // Cancel safety: either way both connections close.
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut upstream) => {}
        _ = pool.wait_for(|pool| pool.should_leave(server)) => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_client_always_has_an_upstream_and_is_never_sent_to_one_that_it_must_leave(
            entries in prop::collection::vec((0..3usize, 0..3usize), 1..6),
            seed: u64,
        ) {
            let sources = [Source::Local, Source::Member, Source::Endpoint];
            let healths = [Health::Ready, Health::Doubtful, Health::Down];
            let states = entries.iter().map(|(source, health)| (sources[*source], healths[*health]));
            let pool = Pool((1..).map(Server::on_loopback).zip(states).collect());
            let candidates = pool.candidates(&mut fastrand::Rng::with_seed(seed));
            prop_assert!(!candidates.is_empty());
            prop_assert!(candidates.is_sorted_by_key(|server| pool.0[server].0));
            prop_assert!(!candidates.iter().any(|server| pool.should_leave(server)));
        }
    }

    /// Answers each byte with its own `mark`.
    async fn upstream(mark: u8) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Server::on_loopback(listener.local_addr().unwrap().port());
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                while stream.read_u8().await.is_ok() && stream.write_u8(mark).await.is_ok() {}
            }
        });
        server
    }

    async fn exchange(stream: &mut TcpStream) -> Option<u8> {
        stream.write_u8(0).await.ok()?;
        stream.read_u8().await.ok()
    }

    #[tokio::test]
    async fn a_connection_to_a_failed_upstream_is_cut_once_another_is_ready() {
        let (local, member) = (upstream(1).await, upstream(2).await);
        let entries = [(local, (Source::Local, Health::Down)), (member.clone(), (Source::Member, Health::Down))];
        let pool = watch::Sender::new(Pool(entries.into()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, served) = (listener.local_addr().unwrap(), pool.clone());
        tokio::spawn(async move { serve(listener, &served).await });

        let mut first = TcpStream::connect(address).await.unwrap();
        assert_eq!(exchange(&mut first).await, Some(1));
        pool.send_modify(|pool| _ = pool.0.insert(member, (Source::Member, Health::Ready)));
        assert!(timeout(Duration::from_secs(60), first.read_u8()).await.unwrap().is_err());
        assert_eq!(exchange(&mut TcpStream::connect(address).await.unwrap()).await, Some(2));
    }
}
