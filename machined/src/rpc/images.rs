//! The images that pods run from.

use std::time::Duration;

use corten_api::common::ContainerdNamespace;
use corten_api::corten::image_service_server::ImageService;
use corten_api::corten::{Import, ImportRequest, ImportResponse, ImportedImage};
use corten_api::machine::ImageListResponse;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::{Node, Replies, Reply, failed};
use crate::containers::{Containerd, SERVICE};
use crate::facts::kubernetes_config;
use crate::runtime::Store;
use crate::services::{ServiceStatus, is_ready};

/// A call that follows the config or a boot at once waits this long for containerd.
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn containerd(store: &Store) -> Result<Containerd, Status> {
    if kubernetes_config(store).is_none() {
        return Err(Status::failed_precondition("this node runs no Kubernetes, so it keeps no images"));
    }
    let ready = store.wait_for::<ServiceStatus, _>(|store| is_ready(store, SERVICE).then_some(()));
    let not_ready = |_| Status::failed_precondition("containerd is not ready; see `osctl service containerd`");
    tokio::time::timeout(PATIENCE, ready).await.map_err(not_ready)?;
    Containerd::connect().await.map_err(failed)
}

pub async fn list(store: &Store, namespace: ContainerdNamespace) -> Result<Replies<ImageListResponse>, Status> {
    // Services run from the root, so Talos's namespace for their images is empty.
    if namespace == ContainerdNamespace::NsSystem {
        return Ok(stream::empty().boxed());
    }
    let images = containerd(store).await?.images_with_sizes().await.map_err(failed)?;
    let replies = images.into_iter().map(|(image, size)| {
        let digest = image.target.map(|target| target.digest).unwrap_or_default();
        let size = i64::try_from(size).unwrap_or(i64::MAX);
        Ok(ImageListResponse { metadata: None, name: image.name, digest, size, created_at: image.created_at })
    });
    Ok(stream::iter(replies).boxed())
}

#[tonic::async_trait]
impl ImageService for Node {
    async fn import(&self, request: Request<Streaming<ImportRequest>>) -> Reply<ImportResponse> {
        super::announce(&request, "import images")?;
        let archive = request.into_inner().map_ok(|part| part.chunk).map_err(anyhow::Error::from);
        let images = containerd(&self.store).await?.import(archive).await.map_err(failed)?;
        let images = images.into_iter().map(|image| {
            let digest = image.target.map(|target| target.digest).unwrap_or_default();
            ImportedImage { name: image.name, digest }
        });
        Ok(Response::new(ImportResponse { messages: vec![Import { metadata: None, images: images.collect() }] }))
    }
}
