//! Which release an image is. It is a file in the root, so the same programs can go into any release.

use serde::{Deserialize, Serialize};

/// As Go and OCI name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Written by image-build at [`crate::paths::IMAGE`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub version: String,
    pub flavour: String,
    /// The public half of the key that signed this release.
    pub signing_key: String,
}
