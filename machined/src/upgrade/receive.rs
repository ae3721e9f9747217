//! From a signed header to a whole [`Release`], without a write to either slot. Everything here blocks.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, ensure};
use corten_disk::Root;
use corten_node::paths;
use corten_upgrade::{Assembly, Header, Index, Manifest, Stored};
use nix::fcntl::OFlag;
use procfs::Current;
use rustix::fs::{MemfdFlags, memfd_create, statvfs};

use super::disk::running_root;
use super::release::installed;
use super::{Release, Trust};
use crate::runtime::Store;
use crate::{facts, storage};

/// What staging leaves free, on disk or in memory.
const SPARE_BYTES: u64 = 128 << 20;

/// A release that this node would install, of which it has only the header.
pub struct Offer {
    pub manifest: Manifest,
    pub layout: Vec<Stored>,
    root: Root,
}

impl Offer {
    pub fn accept(header: &Header) -> Result<Self> {
        let (manifest, layout) = header.manifest(&Trust::of_node()?.trusted()?)?;
        for (what, offered, own) in [
            ("architecture", &manifest.architecture, facts::ARCHITECTURE),
            ("flavour", &manifest.flavour, facts::image()?.flavour.as_str()),
        ] {
            ensure!(offered == own, "the upgrade is for the {what} {offered}, and this node needs one for {own}");
        }
        let root: Root = manifest.root.parse()?;
        ensure!(root.image_size() == manifest.slot_image.size, "the upgrade's slot image is not the size of its root");
        Ok(Self { manifest, layout, root })
    }

    /// Finds the chunks that the node has, in the running slot or in one that is prepared, and makes room for the others.
    pub fn compare(self, store: &Store) -> Result<Incoming> {
        let Self { manifest, layout, root } = self;
        let mut slots = storage::open_slots()?;
        let offered = installed(&manifest, &root);
        // A damaged slot is about to be rewritten, so nothing may be read from it.
        let (slot, size) = match slots.ledger()?.slots.remove(&slots.idle()) {
            Some(idle) if idle == offered && slots.verify_idle(&idle).is_ok() => (slots.idle(), root.image_size()),
            _ => (slots.running(), running_root()?.image_size()),
        };
        let uki = slots.uki(slot)?;
        drop(slots);
        let (disk, start) = storage::open_slot(slot)?;
        let own = Index::scan(disk, start..start + size);
        let staging = staging_file(store, own.lacks(&layout))?;
        let mut assembly = Assembly::new(layout, own, staging);
        assembly.copy_from(&uki[..]).context("staging the node's own kernel")?;
        Ok(Incoming(Release { manifest, root, assembly }))
    }
}

/// A release that may still lack chunks.
pub struct Incoming(Release);

impl Incoming {
    pub fn missing(&self) -> Vec<Stored> {
        self.0.assembly.missing()
    }

    pub fn receive(&mut self, stored: Stored, bytes: &[u8]) -> Result<()> {
        Ok(self.0.assembly.receive(stored, bytes)?)
    }

    pub fn finish(self) -> Result<Release> {
        ensure!(self.missing().is_empty(), "the upgrade is truncated: its last chunks never came");
        Ok(self.0)
    }
}

/// It has no name, so the kernel frees it however machined or the node ends.
fn staging_file(store: &Store, size: u64) -> Result<File> {
    let on_disk = || {
        ensure!(facts::ephemeral_is_ready(store), "it is not mounted");
        let space = statvfs(paths::EPHEMERAL)?;
        ensure!(space.f_bavail * space.f_frsize >= size + SPARE_BYTES, "it is too full");
        let mut options = File::options();
        Ok(options.read(true).write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(paths::EPHEMERAL)?)
    };
    on_disk().or_else(|reason: anyhow::Error| {
        ensure!(
            procfs::Meminfo::current()?.mem_available.unwrap_or(0) >= size + SPARE_BYTES,
            "there is no room for {} MiB of the upgrade, in memory or in /var ({reason}); free some of either",
            size.div_ceil(1 << 20)
        );
        tracing::warn!("staging the upgrade in memory, and not in /var: {reason}");
        Ok(memfd_create("upgrade", MemfdFlags::CLOEXEC)?.into())
    })
}
