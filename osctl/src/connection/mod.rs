//! Reaching a node: [`Node`] says how, and [`Connection`] carries the calls.
//!
//! Each call names at most one target, in the pass-through header. A command on several nodes calls each itself.

mod endpoint;
mod options;
mod tls;

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use corten_api::machine::machine_service_client::MachineServiceClient;
use corten_api::{MAX_MESSAGE_BYTES, NODE_HEADER, RUNTIME_HEADER};
use futures_util::StreamExt;
use futures_util::future::{FutureExt, join_all, select_ok};
use futures_util::stream::FuturesUnordered;
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tokio::time::{MissedTickBehavior, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};

pub use endpoint::Endpoint;
pub use options::{InsecureOptions, Options, find_context, parse_osconfig};
pub use tls::{Credentials, DialError};

use crate::error;
use crate::progress::Progress;

/// With these, a node that vanishes without closing the connection is noticed in half a minute.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// The pause before another try at a node that refused the last one.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a dial that gets no answer runs before another joins it.
const DIAL_STAGGER: Duration = Duration::from_secs(1);
const IDENTIFY_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Node {
    /// What to call the node in output.
    pub name: String,
    /// The first of these to answer takes the calls.
    endpoints: Vec<Endpoint>,
    /// Unset when the calls are for whichever endpoint answers.
    target: Option<AsciiMetadataValue>,
    credentials: Credentials,
}

impl Node {
    /// The node that listens at `endpoint`.
    pub fn at(endpoint: Endpoint, credentials: Credentials) -> Node {
        Node { name: endpoint.to_string(), endpoints: vec![endpoint], target: None, credentials }
    }

    /// The ways to this node once it has taken `address`.
    pub fn moved_to(&self, address: std::net::IpAddr) -> Vec<Node> {
        let at = Node::at(Endpoint { host: address.into(), port: corten_api::PORT }, self.credentials.clone());
        let target = self.target.as_ref().and_then(|_| at.name.parse().ok());
        let through = target.map(|target| Node { name: at.name.clone(), target: Some(target), ..self.clone() });
        // Behind a forwarded port, the node's own addresses mean nothing on this machine.
        let is_forwarded = |endpoint: &Endpoint| {
            let host = endpoint.host.to_str();
            host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
        };
        through.into_iter().chain((!self.endpoints.iter().any(is_forwarded)).then_some(at)).collect()
    }

    /// Whether it is dialled itself, or is an endpoint under another name.
    pub async fn is_endpoint(&self) -> bool {
        let hostname = async |node: Node| {
            let reply =
                timeout(IDENTIFY_WITHIN, async { anyhow::Ok(node.connect().await?.machine().hostname(()).await?) });
            Some(reply.await.ok()?.ok()?.into_inner().messages.pop()?.hostname)
        };
        if self.target.is_none() {
            return true;
        }
        let endpoints = self.endpoints.iter().map(|endpoint| Node::at(endpoint.clone(), self.credentials.clone()));
        let names = join_all([self.clone()].into_iter().chain(endpoints).map(hostname)).await;
        names[0].is_some() && names[1..].contains(&names[0])
    }

    /// Tries once.
    pub async fn connect(&self) -> Result<Connection> {
        // An endpoint takes only so many handshakes at once.
        static THROUGH_ENDPOINTS: Semaphore = Semaphore::const_new(32);
        let _turn = if self.target.is_some() { Some(THROUGH_ENDPOINTS.acquire().await?) } else { None };
        let dials = self.endpoints.iter().map(|endpoint| self.credentials.dial(endpoint).boxed());
        let mut stream = Some(TokioIo::new(select_ok(dials).await?.0));
        // The channel must not dial again on its own: waiting commands need to see a connection end.
        let connector = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        let channel = tonic::transport::Endpoint::from_static("http://node")
            .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
            .keep_alive_timeout(KEEP_ALIVE_TIMEOUT)
            .connect_with_connector(connector)
            .await
            .map_err(|error| Status::unavailable(format!("starting HTTP/2: {error}")))?;
        Ok(Connection(InterceptedService::new(channel, Headers { target: self.target.clone() })))
    }

    /// Runs `call` on a new connection, again and again while the node is down or starting. It never gives up by
    /// itself: see [`Progress::within`].
    pub async fn retry<T>(&self, progress: &Progress, mut call: impl AsyncFnMut(Connection) -> Result<T>) -> Result<T> {
        loop {
            match call(self.connect_when_up(progress).await?).await {
                Err(failure) if error::may_pass(&failure) => progress.waiting_for_api(&failure),
                outcome => return outcome,
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// TCP backs off from an address that is silent, so fresh dials find a booting node sooner than one long one.
    async fn connect_when_up(&self, progress: &Progress) -> Result<Connection> {
        let mut dials = FuturesUnordered::new();
        let mut next_dial = tokio::time::interval(DIAL_STAGGER);
        next_dial.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = next_dial.tick() => {
                    if dials.len() == 1 {
                        progress.waiting("waiting for the node's API");
                    }
                    dials.push(self.connect());
                }
                Some(outcome) = dials.next() => match outcome {
                    Err(failure) if error::may_pass(&failure) => {
                        progress.waiting_for_api(&failure);
                        if dials.is_empty() {
                            next_dial.reset_after(RETRY_PAUSE);
                        }
                    }
                    outcome => return outcome,
                },
            }
        }
    }
}

/// Runs `work` on all nodes at once. Returns what succeeded, in order, and an error that names each node that failed.
pub async fn on_each<'n, T>(nodes: &'n [Node], work: impl AsyncFn(&'n Node) -> Result<T>) -> (Vec<T>, Result<()>) {
    let mut values = Vec::new();
    let mut failures = Vec::new();
    for (node, outcome) in nodes.iter().zip(join_all(nodes.iter().map(|node| work(node))).await) {
        match outcome {
            Ok(value) => values.push(value),
            Err(failure) => failures.push(format!("{}: {}", node.name, error::describe(&failure))),
        }
    }
    let outcome = match failures.as_slice() {
        [] => Ok(()),
        [failure] => Err(anyhow!("{failure}")),
        _ => Err(anyhow!("{} of {} nodes failed\n{}", failures.len(), nodes.len(), failures.join("\n"))),
    };
    (values, outcome)
}

pub type Transport = InterceptedService<Channel, Headers>;

#[derive(Clone)]
pub struct Connection(Transport);

impl Connection {
    pub fn machine(&self) -> MachineServiceClient<Transport> {
        MachineServiceClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// For the client of any other service.
    pub fn transport(&self) -> Transport {
        self.0.clone()
    }
}

/// The one message in the envelope of a reply from one node.
pub fn only<T>(messages: Vec<T>) -> Result<T> {
    messages.into_iter().next().context("the node sent an empty reply")
}

#[derive(Clone)]
pub struct Headers {
    target: Option<AsciiMetadataValue>,
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(RUNTIME_HEADER.0, AsciiMetadataValue::from_static(RUNTIME_HEADER.1));
        if let Some(target) = &self.target {
            request.metadata_mut().insert(NODE_HEADER, target.clone());
        }
        Ok(request)
    }
}
