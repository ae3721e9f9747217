//! Loading an image archive through containerd's transfer service.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use containerd_client::services::v1::streaming_client::StreamingClient;
use containerd_client::services::v1::transfer_client::TransferClient;
use containerd_client::services::v1::{Image, StreamInit, TransferRequest};
use containerd_client::to_any;
use containerd_client::types::Platform;
use containerd_client::types::transfer::{Data, ImageImportStream, ImageReference, ImageStore, UnpackConfiguration};
use futures_util::{Stream, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Containerd;
use super::client::{SNAPSHOTTER, for_pods, reply};

/// The window that containerd's stream grants at a time.
pub const CHUNK_BYTES: usize = 64 * 1024;
/// Marks the images of one import, which is how their names are learned.
const IMPORT_LABEL: &str = "corten.dev/import";
/// The name of an image whose archive gives it none, or only a tag.
const UNNAMED: &str = "corten.invalid/imported";

fn destination(import: &str) -> ImageStore {
    let platform =
        Platform { os: "linux".to_owned(), architecture: crate::facts::ARCHITECTURE.to_owned(), ..Default::default() };
    let names = ImageReference {
        name: UNNAMED.to_owned(),
        is_prefix: true,
        allow_overwrite: true,
        add_digest: true,
        skip_named_digest: true,
    };
    ImageStore {
        labels: [(IMPORT_LABEL.to_owned(), import.to_owned())].into(),
        platforms: vec![platform.clone()],
        extra_references: vec![names],
        unpacks: vec![UnpackConfiguration { platform: Some(platform), snapshotter: SNAPSHOTTER.to_owned() }],
        ..Default::default()
    }
}

impl Containerd {
    /// Returns the archive's images once they are on the disk and pods can use them.
    pub async fn import(&self, archive: impl Stream<Item = anyhow::Result<Vec<u8>>>) -> anyhow::Result<Vec<Image>> {
        let import = uuid::Uuid::new_v4().to_string();
        self.transfer(&import, archive).await?;
        let sync =
            || rustix::fs::syncfs(std::fs::File::open(corten_node::paths::EPHEMERAL)?).map_err(std::io::Error::from);
        tokio::task::spawn_blocking(sync).await??;

        let mut images = self.images().await?;
        images.retain(|image| image.labels.get(IMPORT_LABEL) == Some(&import) && !image.name.starts_with("sha256:"));
        ensure!(!images.is_empty(), "the archive holds no image for linux/{}", crate::facts::ARCHITECTURE);
        for image in &images {
            self.wait_until_usable(&image.name).await?;
        }
        Ok(images)
    }

    async fn transfer(&self, import: &str, archive: impl Stream<Item = anyhow::Result<Vec<u8>>>) -> anyhow::Result<()> {
        let (sender, outgoing) = mpsc::channel(4);
        sender.send(to_any(&StreamInit { id: import.to_owned() })).await?;
        let mut streams = StreamingClient::new(self.channel.clone());
        let mut incoming = reply(streams.stream(for_pods(ReceiverStream::new(outgoing))).await)?;
        incoming.message().await?.context("containerd did not accept the stream")?;

        let feed = async move {
            let mut archive = pin!(archive);
            while let Some(bytes) = archive.try_next().await? {
                for chunk in bytes.chunks(CHUNK_BYTES) {
                    // containerd stops reading at the archive's end or at an error; the transfer tells which.
                    if sender.send(to_any(&Data { data: chunk.to_vec() })).await.is_err() {
                        return Ok(());
                    }
                }
            }
            anyhow::Ok(())
        };
        // HTTP/2 already holds us back, so containerd's window updates are only taken off the stream.
        let drain = async {
            while let Ok(Some(_)) = incoming.message().await {}
            Ok(())
        };
        let request = TransferRequest {
            source: Some(to_any(&ImageImportStream { stream: import.to_owned(), ..Default::default() })),
            destination: Some(to_any(&destination(import))),
            options: None,
        };
        let mut transfers = TransferClient::new(self.channel.clone());
        // Cancel safety: dropping the call cancels the transfer, and containerd discards what it got.
        tokio::select! {
            done = transfers.transfer(for_pods(request)) => reply(done).context("reading it as an OCI or docker archive"),
            Err(error) = futures_util::future::try_join(feed, drain) => Err(error),
        }
    }

    /// The CRI hears of a new image through an event. A pod that came before it would try to pull.
    async fn wait_until_usable(&self, name: &str) -> anyhow::Result<()> {
        for _ in 0..1000 {
            if self.snapshot_of(name).await?.is_some() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(anyhow!(
            "{name} was stored, but pods cannot use it; give it a full name such as docker.io/library/NAME:TAG"
        ))
    }
}
