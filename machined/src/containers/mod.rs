//! containerd: its service, its images, and the binaries that come out of images.

mod binaries;
mod binary_store;
mod bundled;
mod client;
mod component;
mod import;
mod overrides;
mod registries;
mod service;
mod stop;

pub use binaries::{ComponentBinary, fetch_binary, needs_pull, pull_warnings, retain_binaries};
pub use binary_store::BinaryStore;
pub use bundled::BundledImageStatus;
pub use client::Containerd;
pub use component::{Component, DefaultVersions};

use crate::runtime::Runtime;

pub const SERVICE: &str = "containerd";
pub const SOCKET: &str = "/run/containerd/containerd.sock";

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(service::ContainerdService);
    runtime.spawn(bundled::BundledImages);
    runtime.spawn(binaries::Binaries::default());
}
