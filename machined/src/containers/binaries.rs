//! Which binary each Kubernetes component runs: the bundled one, or the one in the image that the
//! config names. Nothing is ever substituted.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use corten_config::{Config, ImageRef, StockImage};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Containerd, SERVICE};
use crate::facts::{bundle, ephemeral_is_ready, kubernetes_config};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::services::{ServiceStatus, is_ready};
use crate::storage::VolumeStatus;

/// A folder per image reference. The last part is the format's version.
const EXTRACTED: &str = "/var/lib/corten/binaries/v1";
/// Where the Kubernetes images keep their binary.
const IN_IMAGE: &str = "usr/local/bin";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Component {
    ApiServer,
    ControllerManager,
    Scheduler,
    Kubelet,
    Proxy,
}

impl Component {
    pub const ALL: [Self; 5] = [Self::ApiServer, Self::ControllerManager, Self::Scheduler, Self::Kubelet, Self::Proxy];

    /// Of its binary and of its service.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
            Self::Proxy => "kube-proxy",
        }
    }

    pub fn is_enabled(self, config: &Config) -> bool {
        let control_plane = config.control_plane.as_ref();
        config.kubernetes_enabled
            && match self {
                Self::ApiServer => control_plane.is_some(),
                Self::ControllerManager => control_plane.is_some_and(|plane| !plane.controller_manager.disabled),
                Self::Scheduler => control_plane.is_some_and(|plane| !plane.scheduler.disabled),
                Self::Kubelet => true,
                Self::Proxy => !config.cluster.proxy.disabled,
            }
    }

    /// The image to take the binary from, unless the config means the bundle.
    pub fn image_to_pull<'a>(self, config: &'a Config, bundled_version: &str) -> Option<&'a ImageRef> {
        let control_plane = config.control_plane.as_ref();
        let (image, stock) = match self {
            Self::ApiServer => (&control_plane?.api_server.image, StockImage::ApiServer),
            Self::ControllerManager => (&control_plane?.controller_manager.image, StockImage::ControllerManager),
            Self::Scheduler => (&control_plane?.scheduler.image, StockImage::Scheduler),
            Self::Kubelet => (&config.machine.kubelet.image, StockImage::Kubelet),
            Self::Proxy => (&config.cluster.proxy.image, StockImage::Proxy),
        };
        image.as_ref().filter(|image| self.is_enabled(config) && !image.is_stock(stock, bundled_version))
    }
}

/// The id is the component's name.
#[derive(Clone, PartialEq, Serialize)]
pub struct ComponentBinary {
    /// `None` for the bundle.
    pub image: Option<String>,
    /// `None` until the image is pulled.
    pub path: Option<String>,
}

impl Resource for ComponentBinary {
    const DEFINITION: Definition = Definition::new("k8s", "ComponentBinaries.kubernetes.corten.dev", "ComponentBinary")
        .columns(&[("Image", "{.image}"), ("Path", "{.path}")]);
}

fn copy_out(layers: &[PathBuf], name: &str, destination: &Path) -> anyhow::Result<()> {
    for layer in layers {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        // A link in the image must not lead to a file of the node.
        let mut binary = match openat2(
            File::open(layer)?,
            format!("{IN_IMAGE}/{name}"),
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT,
        ) {
            Err(rustix::io::Errno::NOENT) => continue,
            opened => File::from(opened?),
        };
        ensure!(binary.metadata()?.is_file(), "/{IN_IMAGE}/{name} in the image is not a file");
        let staged = destination.with_added_extension("partial");
        fs::create_dir_all(destination.parent().context("no folder")?)?;
        let mut copy = File::create(&staged)?;
        std::io::copy(&mut binary, &mut copy)?;
        copy.set_permissions(Permissions::from_mode(0o755))?;
        copy.sync_all()?;
        return Ok(fs::rename(staged, destination)?);
    }
    bail!("the image has no /{IN_IMAGE}/{name}")
}

async fn extract(image: &str, name: &'static str, destination: PathBuf) -> anyhow::Result<()> {
    let containerd = Containerd::connect().await?;
    if containerd.snapshot_of(image).await?.is_none() {
        containerd.pull(image).await.context("pulling it (without a registry, use `osctl image import`)")?;
    }
    let layers = containerd.layers(containerd.snapshot_of(image).await?.context("it is gone again")?).await?;
    tokio::task::spawn_blocking(move || copy_out(&layers, name, &destination)).await?
}

pub struct Binaries;

impl Controller for Binaries {
    const NAME: &'static str = "kubernetes-binaries";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<VolumeStatus>().input::<ServiceStatus>().output::<ComponentBinary>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(active) = kubernetes_config(pass).filter(|_| ephemeral_is_ready(pass)) else { return Ok(()) };
        // Every status first: a slow pull must not hold back a component that needs none.
        let mut to_pull = Vec::new();
        for component in Component::ALL {
            let name = component.name();
            let image = component.image_to_pull(&active.config, &bundle()?.kubernetes).map(ToString::to_string);
            let path = match &image {
                Some(image) => format!("{EXTRACTED}/{}/{name}", hex::encode(Sha256::digest(image))),
                None => format!("/usr/bin/{name}"),
            };
            let is_there = Path::new(&path).exists();
            to_pull.extend(image.clone().filter(|_| !is_there).map(|image| (name, image, path.clone())));
            pass.put(name, ComponentBinary { image, path: is_there.then_some(path) });
        }
        if !to_pull.is_empty() && !is_ready(pass, SERVICE) {
            pass.waiting("containerd to be ready");
            return Ok(());
        }
        for (name, image, path) in to_pull {
            let store = pass.clone();
            let config_changed = store.wait_for::<MachineConfig, _>(|store| {
                MachineConfig::active(store).filter(|now| !std::sync::Arc::ptr_eq(now, &active))
            });
            // Cancel safety: a binary gets its name only when it is whole. A pull that hangs must not
            // outlast the config that asked for it.
            tokio::select! {
                extracted = extract(&image, name, path.clone().into()) => match extracted {
                    Ok(()) => pass.put(name, ComponentBinary { image: Some(image), path: Some(path) }),
                    Err(error) => pass.failed(image, error),
                },
                _ = config_changed => break,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_topmost_binary_is_taken_and_a_link_cannot_leave_the_image() {
        let folder = tempfile::tempdir().unwrap();
        let layers = ["empty", "top", "bottom"].map(|layer| folder.path().join(layer));
        layers.iter().for_each(|layer| fs::create_dir_all(layer.join(IN_IMAGE)).unwrap());
        fs::write(layers[1].join(IN_IMAGE).join("kubelet"), "new").unwrap();
        fs::write(layers[2].join(IN_IMAGE).join("kubelet"), "old").unwrap();
        let destination = folder.path().join("out/kubelet");
        copy_out(&layers, "kubelet", &destination).unwrap();
        assert_eq!(fs::read_to_string(&destination).unwrap(), "new");

        std::os::unix::fs::symlink(&destination, layers[1].join(IN_IMAGE).join("kube-proxy")).unwrap();
        let error = copy_out(&layers, "kube-proxy", &folder.path().join("out/kube-proxy")).unwrap_err();
        assert_eq!(error.to_string(), "the image has no /usr/local/bin/kube-proxy");
    }
}
