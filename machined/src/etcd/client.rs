//! A connection to one member of etcd.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::{Stream, TryStreamExt};
use tokio::net::TcpStream;
use tonic::transport::Endpoint;

use super::CLIENT_PORT;
use super::service::own_files;
use crate::facts::kubernetes_config;
use crate::http::{ClientFiles, dial};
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
}

impl Client {
    /// To the member on this node.
    pub async fn local(store: &Store) -> anyhow::Result<Self> {
        let active = kubernetes_config(store);
        let control_plane = active.as_ref().and_then(|active| active.config.control_plane.as_ref());
        let files = own_files(&control_plane.context("this node runs no etcd: ask a control plane")?.etcd)?;
        let address = (Ipv4Addr::LOCALHOST, CLIENT_PORT);
        let client = within(ANSWER_WITHIN, async { Self::over(dial(address).await?, &files).await }).await;
        client.context("etcd is not answering on this node (see `osctl service etcd`)")
    }

    pub(super) async fn over(stream: TcpStream, files: &ClientFiles) -> anyhow::Result<Self> {
        // Every member's certificate has this name, and none has a virtual IP.
        let stream = files.secure(stream, "localhost", b"h2").await?;
        let endpoint = Endpoint::from_static("http://etcd").initial_stream_window_size(WINDOW_BYTES);
        Self::on_channel(crate::http::channel(endpoint, stream).await?).await
    }

    /// To an etcd that is no member, and listens on a Unix socket.
    pub async fn on_socket(path: &std::path::Path) -> anyhow::Result<Self> {
        let channel = Endpoint::from_shared(format!("unix://{}", path.display()))?.connect().await?;
        Self::on_channel(channel).await
    }

    async fn on_channel(channel: tonic::transport::Channel) -> anyhow::Result<Self> {
        let channel = etcd_client::Channel::Tonic(channel);
        Ok(Self { raw: Box::new(call(etcd_client::Client::from_channel(channel, None)).await?) })
    }

    /// All of etcd's API.
    pub fn raw(&self) -> etcd_client::Client {
        (*self.raw).clone()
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
