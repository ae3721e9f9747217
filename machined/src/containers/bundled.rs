//! Puts the images that the root carries into containerd, and keeps them there.

use containerd_client::services::v1::Image;
use corten_node::bundle::BundledImage;
use serde::Serialize;
use tokio::io::AsyncReadExt;

use super::import::CHUNK_BYTES;
use super::{Containerd, SERVICE};
use crate::facts::{bundle, kubernetes_config};
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::services::{ServiceStatus, is_ready};

/// The kubelet collects no image that has this label.
const PIN: (&str, &str) = ("io.cri-containerd.pinned", "pinned");
/// Set once the image is on the disk. Without it, a power cut may have left files empty.
const WHOLE: (&str, &str) = ("corten.dev/whole", "true");

/// Exists once pods can use the image named by the id.
#[derive(PartialEq, Serialize)]
pub struct BundledImageStatus {
    digest: String,
}

impl Resource for BundledImageStatus {
    const DEFINITION: Definition = Definition::new("runtime", "BundledImages.runtime.corten.dev", "BundledImage")
        .columns(&[("Digest", "{.digest}")]);
}

async fn ensure(containerd: &Containerd, bundled: &BundledImage) -> anyhow::Result<()> {
    let mut copies: Vec<Image> = containerd.images().await?;
    copies.retain(|image| image.target.as_ref().is_some_and(|target| target.digest == bundled.digest));
    if copies.iter().any(|image| image.name == bundled.name && image.labels.contains_key(WHOLE.0)) {
        return Ok(());
    }
    for doubtful in copies {
        containerd.delete_image(&doubtful.name).await?;
    }
    let chunks =
        futures_util::stream::try_unfold(tokio::fs::File::open(&bundled.archive).await?, async |mut archive| {
            let mut chunk = Vec::with_capacity(4 * CHUNK_BYTES);
            Ok((archive.read_buf(&mut chunk).await? > 0).then_some((chunk, archive)))
        });
    for image in containerd.import(chunks).await? {
        containerd.add_labels(image, &[PIN, WHOLE]).await?;
    }
    Ok(())
}

pub struct BundledImages;

impl Controller for BundledImages {
    const NAME: &'static str = "bundled-images";

    fn wire(wiring: &Wiring) {
        wiring.input::<ServiceStatus>().output::<BundledImageStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let bundle = bundle()?;
        let mut missing = vec![&bundle.pause, &bundle.coredns];
        missing.retain(|image| pass.get::<BundledImageStatus>(&image.name).is_none());
        if missing.is_empty() || kubernetes_config(pass).is_none() {
            return Ok(());
        }
        if !is_ready(pass, SERVICE) {
            pass.waiting("containerd to be ready");
            return Ok(());
        }
        let containerd = Containerd::connect().await?;
        for image in missing {
            match ensure(&containerd, image).await {
                Ok(()) => pass.put(&image.name, BundledImageStatus { digest: image.digest.clone() }),
                Err(error) => pass.failed(&image.name, error),
            }
        }
        Ok(())
    }
}
