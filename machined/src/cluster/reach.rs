//! Finding a control plane, and calling it on the port for joining.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use corten_api::corten::join_service_client::JoinServiceClient;
use corten_api::{JOIN_PORT, JOIN_SERVER_NAME};
use corten_config::{Cluster, Config};
use corten_pki::{Certificate, Identity, San};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::CertificateError;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use super::{Member, Refused, node_key};
use crate::http;
use crate::kubernetes::Server;
use crate::machine_config::MachineConfig;
use crate::network::NodeAddress;
use crate::runtime::Store;

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const ANSWER_WITHIN: Duration = Duration::from_secs(20);
/// How long a control plane is tried alone, before the next joins it.
const HEAD_START: Duration = Duration::from_millis(500);

pub type Client = JoinServiceClient<Channel>;

fn without_own(store: &Store, mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut seen = store.get::<NodeAddress>(NodeAddress::ID).map(|own| own.all.clone()).unwrap_or_default();
    addresses.retain(|address| !seen.contains(address) && (seen.push(*address), true).1);
    addresses
}

/// The addresses of the members that are control planes, each one's best first.
pub fn other_control_planes(store: &Store) -> Vec<IpAddr> {
    let mut members = store.list::<Member>();
    members.retain(|(_, member)| member.is_control_plane());
    fastrand::shuffle(&mut members);
    let mut ranked: Vec<_> = members.iter().flat_map(|(_, it)| it.addresses.iter().copied().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    without_own(store, ranked.into_iter().map(|(_, address)| address).collect())
}

pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    let found = async { anyhow::Ok(timeout(CONNECT_WITHIN, tokio::net::lookup_host((host, 0))).await??) };
    Ok(found.await.with_context(|| format!("looking up {host}"))?.map(|found| found.ip()).collect())
}

/// A load balancer may pass on only the Kubernetes API. The certificate of that says where its server is.
async fn behind_endpoint(cluster: &Cluster) -> Result<Vec<IpAddr>> {
    let Server { host, port } = Server::at_endpoint(cluster);
    let trusted: Vec<_> = [&cluster.ca].into_iter().chain(&cluster.accepted_cas).cloned().collect();
    // A bootstrap waits for this, while a virtual IP is nobody's yet.
    let stream = timeout(HEAD_START, http::dial((host.as_str(), port))).await??;
    let stream = http::start_tls(stream, host.try_into()?, b"http/1.1", &trusted, &node_key()?).await?;
    let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("no certificate")?;
    let addresses = Certificate::from_der(leaf)?.sans().into_iter().filter_map(|name| match name {
        San::Ip(address) if !address.is_loopback() && !cluster.api_service_addresses().contains(&address) => {
            Some(address)
        }
        _ => None,
    });
    Ok(addresses.collect())
}

/// Where the cluster endpoint leads.
pub async fn through_endpoint(store: &Store, cluster: &Cluster) -> Result<Vec<IpAddr>> {
    let mut found = resolve(&Server::at_endpoint(cluster).host).await?;
    found.extend(timeout(CONNECT_WITHIN, behind_endpoint(cluster)).await.ok().and_then(Result::ok).unwrap_or_default());
    Ok(without_own(store, found))
}

/// Every address at which another control plane may be.
pub async fn control_plane_addresses(store: &Store) -> Vec<IpAddr> {
    let mut addresses = other_control_planes(store);
    if let Some(active) = MachineConfig::active(store) {
        addresses.extend(through_endpoint(store, &active.config.cluster).await.unwrap_or_default());
    }
    without_own(store, addresses)
}

pub struct Caller {
    pub trusted: Vec<Certificate>,
    pub key: Identity,
    /// What it means that a control plane has another CA.
    pub on_other_ca: &'static str,
}

impl Caller {
    pub fn of_node(config: &Config) -> Result<Self> {
        Ok(Self {
            trusted: [&config.machine.ca].into_iter().chain(&config.machine.accepted_cas).cloned().collect(),
            key: node_key()?,
            on_other_ca: "its CA is not this node's machine.ca, so the config is from another cluster or names the wrong \
                          endpoint",
        })
    }

    async fn connect(&self, address: IpAddr) -> Result<Client> {
        let stream = timeout(CONNECT_WITHIN, http::dial((address, JOIN_PORT))).await.context("connecting")??;
        let stream = http::start_tls(stream, JOIN_SERVER_NAME.try_into()?, b"h2", &self.trusted, &self.key).await;
        let stream = stream.map_err(|error| {
            match error.downcast_ref::<std::io::Error>().map(|error| error.get_ref()?.downcast_ref()) {
                Some(Some(rustls::Error::InvalidCertificate(
                    CertificateError::UnknownIssuer | CertificateError::BadSignature,
                ))) => Refused(self.on_other_ca.to_owned()).into(),
                Some(None) => anyhow!("it closed the connection: it is no control plane, or has no config yet"),
                _ => error,
            }
        })?;
        Ok(JoinServiceClient::new(http::channel(Endpoint::from_static("http://join"), stream).await?))
    }

    /// The first answer that `is_whole`, or else any answer, with the address that gave it. `call` may reach several.
    pub async fn ask<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        addresses: Vec<IpAddr>,
        call: impl Fn(Client) -> F,
        is_whole: fn(&T) -> bool,
    ) -> Result<(IpAddr, T)> {
        let attempt = async |turn: u32, address: IpAddr| {
            sleep(HEAD_START * turn).await;
            let answer = async { call(self.connect(address).await?).await.map(Response::into_inner).map_err(explain) };
            let answer = timeout(ANSWER_WITHIN, answer).await.unwrap_or_else(|_| Err(anyhow!("it gave no answer")));
            answer.map(|answer| (address, answer)).with_context(|| format!("port {JOIN_PORT} of {address}"))
        };
        let mut attempts: FuturesUnordered<_> = (0..).zip(addresses).map(|(turn, it)| attempt(turn, it)).collect();
        let mut best = None;
        let worth = |outcome: &Result<_>| outcome.as_ref().map_or_else(|error| u8::from(error.is::<Refused>()), |_| 2);
        while let Some(outcome) = attempts.next().await {
            if outcome.as_ref().is_ok_and(|(_, answer)| is_whole(answer)) {
                return outcome;
            }
            if best.as_ref().is_none_or(|best| worth(&outcome) > worth(best)) {
                best = Some(outcome);
            }
        }
        best.context("cluster.controlPlane.endpoint leads to no other node")?
    }
}

fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::FailedPrecondition => Refused(status.message().to_owned()).into(),
        _ => anyhow!("{}", status.message()),
    }
}
