//! The Kubernetes programs, and the image that each is to come from.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use corten_config::{Config, ImageRef, StockImage};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::binary_store::FOLDER;
use crate::facts::bundle;
use crate::runtime::{Definition, Resource, Store};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Component {
    ApiServer,
    ControllerManager,
    Scheduler,
    Kubelet,
    Proxy,
}

impl Component {
    /// In the order of an upgrade.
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

    pub const fn stock(self) -> StockImage {
        match self {
            Self::ApiServer => StockImage::ApiServer,
            Self::ControllerManager => StockImage::ControllerManager,
            Self::Scheduler => StockImage::Scheduler,
            Self::Kubelet => StockImage::Kubelet,
            Self::Proxy => StockImage::Proxy,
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
                Self::Proxy => !config.cluster.proxy.disabled && config.registers_node(),
            }
    }

    pub fn enabled(config: &Config) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|component| component.is_enabled(config))
    }

    pub fn image(self, config: &Config, defaults: &DefaultVersions) -> ImageRef {
        let control_plane = config.control_plane.as_ref();
        let named = match self {
            Self::ApiServer => control_plane.and_then(|plane| plane.api_server.image.as_ref()),
            Self::ControllerManager => control_plane.and_then(|plane| plane.controller_manager.image.as_ref()),
            Self::Scheduler => control_plane.and_then(|plane| plane.scheduler.image.as_ref()),
            Self::Kubelet => config.machine.kubelet.image.as_ref(),
            Self::Proxy => config.cluster.proxy.image.as_ref(),
        };
        named.cloned().unwrap_or_else(|| self.stock().at(&defaults.kubernetes))
    }

    /// The binary in the root, if that is what `image` means.
    pub fn bundled(self, image: &ImageRef) -> anyhow::Result<Option<String>> {
        Ok(image.is_stock(self.stock(), &bundle()?.kubernetes).then(|| format!("/usr/bin/{}", self.name())))
    }
}

/// What a config means where it names no image: the bundle that the node first ran Kubernetes with.
/// It is recorded so that an OS upgrade does not change it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DefaultVersions {
    pub kubernetes: String,
    pub core_dns_image: String,
}

impl Resource for DefaultVersions {
    const DEFINITION: Definition = Definition::new("k8s", "DefaultVersions.kubernetes.corten.dev", "DefaultVersion")
        .columns(&[("Kubernetes", "{.kubernetes}"), ("CoreDNS", "{.coreDnsImage}")]);
}

impl DefaultVersions {
    const ID: &str = "local";
    const FILE: &str = "defaults.json";

    pub fn current(store: &Store) -> Option<std::sync::Arc<Self>> {
        store.get(Self::ID)
    }

    /// What is recorded, or else what will be.
    pub fn load() -> anyhow::Result<Self> {
        let bundle = bundle()?;
        let bundled = || Self { kubernetes: bundle.kubernetes.clone(), core_dns_image: bundle.coredns.name.clone() };
        Ok(read_record(Self::FILE)?.unwrap_or_else(bundled))
    }

    pub fn record(self, store: &Store) -> anyhow::Result<()> {
        write_record(Self::FILE, &self)?;
        store.put(Self::ID, self);
        Ok(())
    }
}

fn record_path(file: &str) -> PathBuf {
    Path::new(FOLDER).join(file)
}

/// From beside the binaries, whose folder names the format.
pub(super) fn read_record<T: DeserializeOwned>(file: &str) -> anyhow::Result<Option<T>> {
    match std::fs::read(record_path(file)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        stored => serde_json::from_slice(&stored?).with_context(|| format!("reading {FOLDER}/{file}")),
    }
}

pub(super) fn write_record(file: &str, record: &impl Serialize) -> anyhow::Result<()> {
    std::fs::create_dir_all(FOLDER)?;
    Ok(corten_node::fs::ensure(&record_path(file), &serde_json::to_vec(record)?, 0o644, None).map(drop)?)
}
