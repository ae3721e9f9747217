//! The calls that machined makes to containerd and its CRI.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use containerd_client::services::v1::images_client::ImagesClient;
use containerd_client::services::v1::snapshots::snapshots_client::SnapshotsClient;
use containerd_client::services::v1::snapshots::{RemoveSnapshotRequest, ViewSnapshotRequest};
use containerd_client::services::v1::{DeleteImageRequest, Image, ListImagesRequest, UpdateImageRequest};
use k8s_cri::v1 as cri;
use k8s_cri::v1::image_service_client::ImageServiceClient;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};

pub(super) const SNAPSHOTTER: &str = "overlayfs";

pub struct Containerd {
    pub(super) channel: Channel,
}

/// Addresses a call to the namespace that pods run in.
pub(super) fn for_pods<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}

/// containerd's words, without gRPC's.
pub(super) fn reply<T>(result: Result<tonic::Response<T>, tonic::Status>) -> anyhow::Result<T> {
    result.map(tonic::Response::into_inner).map_err(|status| anyhow!("containerd: {}", status.message()))
}

fn image_spec(name: &str) -> Option<cri::ImageSpec> {
    Some(cri::ImageSpec { image: name.to_owned(), ..Default::default() })
}

impl Containerd {
    pub async fn connect() -> anyhow::Result<Self> {
        let channel = Endpoint::try_from(format!("unix://{}", super::SOCKET))?.connect().await;
        Ok(Self { channel: channel.map_err(|_| anyhow!("containerd is not running"))? })
    }

    /// Succeeds once the CRI has found the pods of its last run and takes calls.
    pub async fn check(&self) -> anyhow::Result<()> {
        reply(RuntimeServiceClient::new(self.channel.clone()).version(cri::VersionRequest::default()).await).map(drop)
    }

    pub async fn images(&self) -> anyhow::Result<Vec<Image>> {
        let mut client = ImagesClient::new(self.channel.clone());
        Ok(reply(client.list(for_pods(ListImagesRequest::default())).await)?.images)
    }

    /// containerd records only the size of an image's manifest. The CRI knows that of its content.
    pub async fn images_with_sizes(&self) -> anyhow::Result<Vec<(Image, u64)>> {
        let mut sizes = HashMap::new();
        let mut client = ImageServiceClient::new(self.channel.clone());
        for image in reply(client.list_images(cri::ListImagesRequest::default()).await)?.images {
            let names = image.repo_tags.into_iter().chain(image.repo_digests).chain([image.id]);
            sizes.extend(names.map(|name| (name, image.size)));
        }
        let with_size = |image: Image| {
            let size = sizes.get(&image.name).copied().unwrap_or_default();
            (image, size)
        };
        Ok(self.images().await?.into_iter().map(with_size).collect())
    }

    /// It takes a whole record, since containerd crashes on one that has no target.
    pub(super) async fn add_labels(&self, mut image: Image, labels: &[(&str, &str)]) -> anyhow::Result<()> {
        image.labels.extend(labels.iter().map(|(label, value)| (label.to_string(), value.to_string())));
        let paths = labels.iter().map(|(label, _)| format!("labels.{label}")).collect();
        let update_mask = Some(prost_types::FieldMask { paths });
        let request = UpdateImageRequest { image: Some(image), update_mask, ..Default::default() };
        reply(ImagesClient::new(self.channel.clone()).update(for_pods(request)).await).map(drop)
    }

    /// Also waits until what only this image used is gone.
    pub(super) async fn delete_image(&self, name: &str) -> anyhow::Result<()> {
        let request = DeleteImageRequest { name: name.to_owned(), sync: true, ..Default::default() };
        reply(ImagesClient::new(self.channel.clone()).delete(for_pods(request)).await).map(drop)
    }

    pub async fn pull(&self, name: &str) -> anyhow::Result<()> {
        let request = cri::PullImageRequest { image: image_spec(name), ..Default::default() };
        reply(ImageServiceClient::new(self.channel.clone()).pull_image(request).await).map(drop)
    }

    /// The snapshot that holds the image's files, if pods can use the image.
    pub(super) async fn snapshot_of(&self, name: &str) -> anyhow::Result<Option<String>> {
        let request = cri::ImageStatusRequest { image: image_spec(name), verbose: true };
        let status = reply(ImageServiceClient::new(self.channel.clone()).image_status(request).await)?;
        let Some(info) = status.info.get("info") else { return Ok(None) };
        Ok(serde_json::from_str::<serde_json::Value>(info)?["chainID"].as_str().map(str::to_owned))
    }

    /// The folders that make up a snapshot, topmost first.
    pub(super) async fn layers(&self, snapshot: String) -> anyhow::Result<Vec<PathBuf>> {
        let mut client = SnapshotsClient::new(self.channel.clone());
        let (snapshotter, key) = (SNAPSHOTTER.to_owned(), format!("corten-{}", uuid::Uuid::new_v4()));
        let view = ViewSnapshotRequest {
            snapshotter: snapshotter.clone(),
            key: key.clone(),
            parent: snapshot,
            labels: HashMap::new(),
        };
        let mount = reply(client.view(for_pods(view)).await)?.mounts.pop().context("the image has no files")?;
        // The layers belong to the image and outlive the view. If this fails, containerd has collected it.
        let _ = client.remove(for_pods(RemoveSnapshotRequest { snapshotter, key })).await;
        let lower = mount.options.iter().find_map(|option| option.strip_prefix("lowerdir="));
        Ok(lower.unwrap_or(&mount.source).split(':').map(PathBuf::from).collect())
    }

    /// Stops each pod that has an address in one of the subnets.
    pub async fn stop_pods_in(&self, subnets: &[ipnet::IpNet]) -> anyhow::Result<()> {
        let mut client = RuntimeServiceClient::new(self.channel.clone());
        for pod in reply(client.list_pod_sandbox(cri::ListPodSandboxRequest::default()).await)?.items {
            let request = cri::PodSandboxStatusRequest { pod_sandbox_id: pod.id.clone(), verbose: false };
            let network = reply(client.pod_sandbox_status(request).await)?.status.and_then(|status| status.network);
            let address = network.and_then(|network| network.ip.parse::<std::net::IpAddr>().ok());
            if address.is_some_and(|address| subnets.iter().any(|subnet| subnet.contains(&address))) {
                reply(client.stop_pod_sandbox(cri::StopPodSandboxRequest { pod_sandbox_id: pod.id }).await)?;
            }
        }
        Ok(())
    }

    /// Stops all containers at once. Each has its pod's grace period, up to `longest_grace`.
    pub async fn stop_containers(&self, longest_grace: Duration) -> anyhow::Result<()> {
        let client = RuntimeServiceClient::new(self.channel.clone());
        let longest = i64::try_from(longest_grace.as_secs())?;
        let containers = reply(client.clone().list_containers(cri::ListContainersRequest::default()).await)?.containers;
        let running =
            containers.into_iter().filter(|container| container.state() == cri::ContainerState::ContainerRunning);
        let stops = running.map(async |container| {
            let grace = container.annotations.get("io.kubernetes.pod.terminationGracePeriod");
            let timeout = grace.and_then(|seconds| seconds.parse().ok()).unwrap_or(longest).min(longest);
            reply(
                client.clone().stop_container(cri::StopContainerRequest { container_id: container.id, timeout }).await,
            )
        });
        futures_util::future::join_all(stops).await.into_iter().try_for_each(|stop| stop.map(drop))
    }
}
