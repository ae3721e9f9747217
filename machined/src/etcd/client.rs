//! A connection to one member of etcd.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, anyhow};
use etcd_client::Member;
use futures_util::{Stream, TryStreamExt};
use tonic::transport::Endpoint;

use super::CLIENT_PORT;
use super::service::own_files;
use crate::facts::kubernetes_config;
use crate::http::ClientFiles;
use crate::runtime::Store;

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// How much of a snapshot may wait in memory for a slow reader.
const WINDOW_BYTES: u32 = 512 << 10;

pub(super) fn etcd_says(error: etcd_client::Error) -> anyhow::Error {
    match error {
        etcd_client::Error::GRpcStatus(status) => anyhow!("etcd: {}", status.message()),
        other => anyhow!("etcd: {other}"),
    }
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let late = |_| anyhow!("etcd gave no answer within {} s", limit.as_secs());
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// Gives a call on [`Client::raw`] a deadline and a readable error.
pub async fn call<T>(request: impl Future<Output = Result<T, etcd_client::Error>>) -> anyhow::Result<T> {
    within(ANSWER_WITHIN, async { request.await.map_err(etcd_says) }).await
}

/// Clones share the connection, which is not made again once it breaks.
#[derive(Clone)]
pub struct Client {
    raw: Box<etcd_client::Client>,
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
        let url = member.client_urls().first().context("it has never started")?;
        let address = url.trim_start_matches("https://").parse().with_context(|| format!("its URL is {url}"))?;
        Self::connect(address, self.files.clone()).await
    }

    async fn connect(address: SocketAddr, files: ClientFiles) -> anyhow::Result<Self> {
        let channel = within(ANSWER_WITHIN, async {
            let endpoint = Endpoint::from_static("http://etcd").initial_stream_window_size(WINDOW_BYTES);
            crate::http::channel(endpoint, files.connect(address, b"h2").await?).await
        });
        let raw = call(etcd_client::Client::from_channel(etcd_client::Channel::Tonic(channel.await?), None)).await?;
        Ok(Self { raw: Box::new(raw), files })
    }

    /// All of etcd's API.
    pub fn raw(&self) -> etcd_client::Client {
        (*self.raw).clone()
    }

    pub async fn members(&self) -> anyhow::Result<Vec<Member>> {
        Ok(call(self.raw().member_list()).await?.members().to_vec())
    }

    /// Passes if the member has no alarm and serves a read that needs the quorum.
    pub async fn check_health(&self) -> anyhow::Result<()> {
        let status = call(self.raw().status()).await?;
        anyhow::ensure!(status.errors().is_empty(), "{}", status.errors().join(", "));
        call(self.raw().get("health", None)).await.map(drop)
    }

    /// The database and then its SHA-256, read only as fast as the caller takes it.
    pub async fn snapshot(self) -> anyhow::Result<impl Stream<Item = anyhow::Result<Vec<u8>>> + Send + use<>> {
        let replies = call(self.raw().snapshot()).await?;
        let chunks = futures_util::stream::try_unfold(replies, async |mut replies| {
            anyhow::Ok(call(replies.message()).await?.map(|reply| (reply, replies)))
        });
        Ok(chunks.map_ok(|reply| reply.blob().to_vec()))
    }
}
