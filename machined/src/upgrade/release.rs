//! A release that is ready to be written.

use std::io::Read;

use corten_disk::Root;
use corten_disk::slots::Installed;
use corten_upgrade::{Assembly, Manifest};

/// Signed by a trusted key, made for this kind of node, and fully received. Dropping it frees what was staged.
///
/// Its readers block, check every chunk, and take from the running slot what that slot already has.
pub struct Release {
    pub manifest: Manifest,
    /// `manifest.root`, whose image size is that of the slot image.
    pub root: Root,
    pub(super) assembly: Assembly,
}

impl Release {
    pub fn uki(&self) -> impl Read + Send {
        self.assembly.read(&self.manifest.uki)
    }

    pub fn slot_image(&self) -> impl Read + Send {
        self.assembly.read(&self.manifest.slot_image)
    }
}

/// What the ledger says of a slot that holds the release.
pub(super) fn installed(manifest: &Manifest, root: &Root) -> Installed {
    Installed {
        version: manifest.version.clone(),
        etcd_version: manifest.etcd.clone(),
        root: root.to_string(),
        uki_sha256: hex::encode(manifest.uki.sha256.0),
    }
}
