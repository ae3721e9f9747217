//! containerd: its service, its images, and the binaries that come out of images.

mod binaries;
mod bundled;
mod client;
mod import;
mod service;

pub use binaries::{Component, ComponentBinary};
pub use bundled::BundledImageStatus;
pub use client::Containerd;

use crate::runtime::Runtime;

pub const SERVICE: &str = "containerd";
pub const SOCKET: &str = "/run/containerd/containerd.sock";

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(service::ContainerdService);
    runtime.spawn(bundled::BundledImages);
    runtime.spawn(binaries::Binaries);
}
