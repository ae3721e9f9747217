//! The few calls that machined makes to etcd, with only the fields that it reads.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::{Stream, TryStreamExt};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use super::CLIENT_PORT;
use super::service::own_files;
use crate::facts::kubernetes_config;
use crate::http::ClientFiles;
use crate::runtime::Store;

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// How much of a snapshot may wait in memory for a slow reader.
const WINDOW_BYTES: u32 = 512 << 10;

#[derive(Clone, Message)]
pub struct Member {
    /// Empty until the member has started once.
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub client_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

#[derive(Message)]
struct MemberListResponse {
    #[prost(message, repeated, tag = "2")]
    members: Vec<Member>,
}

#[derive(Message)]
struct RangeRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
}

#[derive(Message)]
struct StatusResponse {
    /// Alarms, and the lack of a leader.
    #[prost(string, repeated, tag = "8")]
    errors: Vec<String>,
}

#[derive(Message)]
struct SnapshotResponse {
    #[prost(bytes = "vec", tag = "3")]
    blob: Vec<u8>,
}

fn etcd_says(status: Status) -> anyhow::Error {
    anyhow!("etcd: {}", status.message())
}

async fn in_time<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let late = |_| anyhow!("etcd gave no answer within {} s", ANSWER_WITHIN.as_secs());
    tokio::time::timeout(ANSWER_WITHIN, work).await.map_err(late)?
}

pub struct Client {
    grpc: Grpc<Channel>,
    files: ClientFiles,
}

impl Client {
    /// To the member on this node.
    pub async fn local(store: &Store) -> anyhow::Result<Self> {
        let active = kubernetes_config(store);
        let control_plane = active.as_ref().and_then(|active| active.config.control_plane.as_ref());
        let files = own_files(&control_plane.context("this node runs no etcd: ask a control plane")?.etcd)?;
        let client = Self::connect((Ipv4Addr::LOCALHOST, CLIENT_PORT).into(), files).await;
        client.context("etcd is not answering on this node (see `osctl service etcd`)")
    }

    pub async fn of_member(&self, member: &Member) -> anyhow::Result<Self> {
        let url = member.client_urls.first().context("it has never started")?;
        let address = url.trim_start_matches("https://").parse().with_context(|| format!("its URL is {url}"))?;
        Self::connect(address, self.files.clone()).await
    }

    async fn connect(address: SocketAddr, files: ClientFiles) -> anyhow::Result<Self> {
        let channel = in_time(async {
            let endpoint = Endpoint::from_static("http://etcd").initial_stream_window_size(WINDOW_BYTES);
            crate::http::channel(endpoint, files.connect(address, b"h2").await?).await
        });
        Ok(Self { grpc: Grpc::new(channel.await?), files })
    }

    async fn call<R: Message + Default + 'static>(
        &mut self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> anyhow::Result<R> {
        in_time(async {
            self.grpc.ready().await?;
            let reply = self.grpc.unary(Request::new(request), PathAndQuery::from_static(path), ProstCodec::default());
            Ok(reply.await.map_err(etcd_says)?.into_inner())
        })
        .await
    }

    pub async fn members(&mut self) -> anyhow::Result<Vec<Member>> {
        Ok(self.call::<MemberListResponse>("/etcdserverpb.Cluster/MemberList", ()).await?.members)
    }

    /// Passes if the member has no alarm and serves a read that needs the quorum.
    pub async fn check_health(&mut self) -> anyhow::Result<()> {
        let status: StatusResponse = self.call("/etcdserverpb.Maintenance/Status", ()).await?;
        anyhow::ensure!(status.errors.is_empty(), "{}", status.errors.join(", "));
        self.call("/etcdserverpb.KV/Range", RangeRequest { key: b"health".into() }).await
    }

    /// The database and then its SHA-256, read only as fast as the caller takes it.
    pub async fn snapshot(mut self) -> anyhow::Result<impl Stream<Item = anyhow::Result<Vec<u8>>> + Send + use<>> {
        self.grpc.ready().await?;
        let path = PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot");
        let call = self.grpc.server_streaming(Request::new(()), path, ProstCodec::<(), SnapshotResponse>::default());
        let replies = in_time(async { call.await.map_err(etcd_says) }).await?.into_inner();
        let chunks = futures_util::stream::try_unfold(replies, async |mut replies| {
            let reply = in_time(async { replies.message().await.map_err(etcd_says) }).await?;
            anyhow::Ok(reply.map(|reply| (reply, replies)))
        });
        Ok(chunks.map_ok(|reply| reply.blob))
    }
}
