//! Which binary each Kubernetes component runs: the bundled one, or the one in the image that the
//! config names. Nothing is ever substituted.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use corten_config::{Config, ImageRef};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::component::{read_record, write_record};
use super::{BinaryStore, Component, Containerd, DefaultVersions, SERVICE};
use crate::facts::{bundle, ephemeral_is_ready, kubernetes_config};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{ServiceStatus, is_ready};
use crate::storage::VolumeStatus;

/// Where the Kubernetes images keep their binary.
const IN_IMAGE: &str = "usr/local/bin";
/// The images that were in use at the latest changes of the boot slot, oldest first.
const RETAINED: &str = "retained.json";
/// An upgrade, and the rollback that returns to the config from before it.
const RETAINED_SETS: usize = 2;

/// The id is the component's name.
#[derive(Clone, PartialEq, Serialize)]
pub struct ComponentBinary {
    pub image: String,
    /// `None` until the image is pulled.
    pub path: Option<String>,
}

impl Resource for ComponentBinary {
    const DEFINITION: Definition = Definition::new("k8s", "ComponentBinaries.kubernetes.corten.dev", "ComponentBinary")
        .columns(&[("Image", "{.image}"), ("Path", "{.path}")]);
}

fn open_in_image(layers: &[PathBuf], name: &str) -> anyhow::Result<File> {
    let (path, flags) = (format!("{IN_IMAGE}/{name}"), OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK);
    for layer in layers {
        // A link in the image must not lead to a file of the node.
        let binary = match openat2(File::open(layer)?, &path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
            Err(rustix::io::Errno::NOENT) => continue,
            opened => File::from(opened?),
        };
        ensure!(binary.metadata()?.is_file(), "/{path} in the image is not a file");
        return Ok(binary);
    }
    bail!("the image has no /{path}")
}

/// The binary's path, if the node has it.
async fn find(component: Component, image: &ImageRef) -> anyhow::Result<Option<String>> {
    if let Some(bundled) = component.bundled(image)? {
        return Ok(Some(bundled));
    }
    let image = image.to_string();
    Ok(spawn_blocking(move || BinaryStore::of(component.name()).verified(&image)).await?)
}

async fn extract(component: Component, image: &ImageRef) -> anyhow::Result<String> {
    let (containerd, name, image) = (Containerd::connect().await?, component.name(), image.to_string());
    if containerd.snapshot_of(&image).await?.is_none() {
        containerd.pull(&image).await.context("pulling it (without a registry, use `osctl image import`)")?;
    }
    let layers = containerd.layers(containerd.snapshot_of(&image).await?.context("it is gone again")?).await?;
    spawn_blocking(move || BinaryStore::of(name).add(&image, open_in_image(&layers, name)?)).await?
}

/// The path of the component's binary from this image, which is pulled if need be.
pub async fn fetch_binary(component: Component, image: &ImageRef) -> anyhow::Result<String> {
    match find(component, image).await? {
        Some(path) => Ok(path),
        None => extract(component, image).await,
    }
}

/// Whether using the image takes a registry.
pub async fn needs_pull(component: Component, image: &ImageRef) -> anyhow::Result<bool> {
    let name = image.to_string();
    let is_imported = async { Containerd::connect().await.ok()?.snapshot_of(&name).await.ok()? };
    let is_here = component.bundled(image)?.is_some() || BinaryStore::of(component.name()).contains(&name);
    Ok(!is_here && is_imported.await.is_none())
}

pub async fn pull_warnings(config: &Config) -> anyhow::Result<Vec<String>> {
    let (defaults, bundled, mut warnings) = (DefaultVersions::load()?, &bundle()?.kubernetes, Vec::new());
    for component in Component::enabled(config) {
        let image = component.image(config, &defaults);
        if needs_pull(component, &image).await? {
            warnings
                .push(format!("{image} is not bundled and will be pulled; this image bundles Kubernetes {bundled}"));
        }
    }
    Ok(warnings)
}

/// Makes the Kubernetes that runs now available to whichever OS image boots next, without a registry.
/// CoreDNS needs nothing: containerd keeps each bundled image pinned.
pub async fn retain_binaries(store: &Store) -> anyhow::Result<()> {
    let Some(active) = kubernetes_config(store).filter(|_| ephemeral_is_ready(store)) else { return Ok(()) };
    let retain = move || {
        let (defaults, mut in_use) = (DefaultVersions::load()?, Vec::new());
        for component in Component::enabled(&active.config) {
            let image = component.image(&active.config, &defaults);
            if let Some(bundled) = component.bundled(&image)? {
                BinaryStore::of(component.name()).add(&image.to_string(), File::open(bundled)?)?;
            }
            in_use.push(image.to_string());
        }
        let mut sets: Vec<Vec<String>> = read_record(RETAINED)?.unwrap_or_default();
        sets.retain(|set| *set != in_use);
        sets.push(in_use);
        write_record(RETAINED, &sets.split_off(sets.len().saturating_sub(RETAINED_SETS)))
    };
    spawn_blocking(retain).await?.context("keeping the Kubernetes binaries")
}

fn collect(in_use: &[(Component, ImageRef)]) -> anyhow::Result<()> {
    let retained: Vec<Vec<String>> = read_record(RETAINED)?.unwrap_or_default();
    for (component, image) in in_use {
        let image = image.to_string();
        BinaryStore::of(component.name()).collect(retained.iter().flatten().chain([&image]).map(String::as_str))?;
    }
    Ok(())
}

#[derive(Default)]
pub struct Binaries {
    collected_for: Vec<(Component, ImageRef)>,
}

impl Controller for Binaries {
    const NAME: &'static str = "kubernetes-binaries";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<VolumeStatus>().input::<ServiceStatus>();
        wiring.output::<ComponentBinary>().output::<DefaultVersions>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(active) = kubernetes_config(pass).filter(|_| ephemeral_is_ready(pass)) else { return Ok(()) };
        if DefaultVersions::current(pass).is_none() {
            let store = pass.clone();
            spawn_blocking(move || DefaultVersions::load()?.record(&store)).await??;
        }
        let defaults = DefaultVersions::current(pass).context("no default versions")?;
        let wanted: Vec<_> =
            Component::enabled(&active.config).map(|it| (it, it.image(&active.config, &defaults))).collect();

        // Every status first: a slow pull must not hold back a component that needs none.
        let mut to_pull = Vec::new();
        for (component, image) in &wanted {
            let known = pass.get::<ComponentBinary>(component.name()).filter(|it| it.image == image.to_string());
            let path = match known.and_then(|known| known.path.clone()) {
                None => find(*component, image).await?,
                verified => verified,
            };
            to_pull.extend(path.is_none().then_some((*component, image)));
            pass.put(component.name(), ComponentBinary { image: image.to_string(), path });
        }
        if to_pull.is_empty() && self.collected_for != wanted {
            self.collected_for = spawn_blocking(move || collect(&wanted).map(|()| wanted)).await??;
            return Ok(());
        }
        if !to_pull.is_empty() && !is_ready(pass, SERVICE) {
            pass.waiting("containerd to be ready");
            return Ok(());
        }
        for (component, image) in to_pull {
            let store = pass.clone();
            let config_changed = store.wait_for::<MachineConfig, _>(|store| {
                MachineConfig::active(store).filter(|now| !Arc::ptr_eq(now, &active))
            });
            // Cancel safety: a binary gets its name only when it is whole. A pull that hangs must not
            // outlast the config that asked for it.
            tokio::select! {
                extracted = extract(component, image) => match extracted {
                    Ok(path) => pass.put(component.name(), ComponentBinary { image: image.to_string(), path: Some(path) }),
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
    use std::fs;

    use super::*;

    #[test]
    fn the_topmost_binary_is_taken_and_a_link_cannot_leave_the_image() {
        let folder = tempfile::tempdir().unwrap();
        let layers = ["empty", "top", "bottom"].map(|layer| folder.path().join(layer));
        layers.iter().for_each(|layer| fs::create_dir_all(layer.join(IN_IMAGE)).unwrap());
        let outside = layers[2].join(IN_IMAGE).join("kubelet");
        fs::write(layers[1].join(IN_IMAGE).join("kubelet"), "new").unwrap();
        fs::write(&outside, "old").unwrap();
        assert_eq!(std::io::read_to_string(open_in_image(&layers, "kubelet").unwrap()).unwrap(), "new");

        std::os::unix::fs::symlink(&outside, layers[1].join(IN_IMAGE).join("kube-proxy")).unwrap();
        let error = open_in_image(&layers, "kube-proxy").unwrap_err();
        assert_eq!(error.to_string(), "the image has no /usr/local/bin/kube-proxy");
    }
}
