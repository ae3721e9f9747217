//! What an image carries besides Corten's own programs.

use serde::{Deserialize, Serialize};

/// Written by image-build at [`crate::paths::BUNDLE`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    /// Upstream versions, without a leading `v`.
    pub kubernetes: String,
    pub etcd: String,
    pub containerd: String,
    pub pause: BundledImage,
    pub coredns: BundledImage,
}

/// A container image, as an OCI archive in the root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundledImage {
    /// The full reference, with registry and tag.
    pub name: String,
    /// The digest that the archive's index gives for the image.
    pub digest: String,
    pub archive: String,
}
