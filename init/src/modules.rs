//! The initrd's kernel modules, named `NNN-name.ko` so that name order is dependency order.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, vec};

use crate::console;

pub const FOLDER: &str = "/modules";
/// Loaded one by one, and only until the disk that we booted from appears: each costs time even
/// when it finds nothing. udevd loads the rest later. Any other module is loaded at once.
const ON_DEMAND: [&str; 17] = [
    "virtio_scsi",
    "virtio_blk",
    "nvme_auth",
    "nvme_core",
    "nvme",
    "libata",
    "libahci",
    "ahci",
    "ata_piix",
    "vmw_pvscsi",
    "hv_vmbus",
    "scsi_transport_fc",
    "hv_storvsc",
    "xen_blkfront",
    "cdrom",
    "sr_mod",
    "isofs",
];

/// The disk drivers that are not loaded yet.
pub struct Modules(vec::IntoIter<PathBuf>);

impl Modules {
    pub fn load_essential() -> io::Result<Self> {
        let mut files = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        files.sort();
        let (later, now): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_on_demand(file));
        now.iter().for_each(|file| load(file));
        Ok(Self(later.into_iter()))
    }

    /// Tells whether there was one left.
    pub fn load_next(&mut self) -> bool {
        self.0.next().map(|file| load(&file)).is_some()
    }
}

fn is_on_demand(file: &Path) -> bool {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.split_once('-').is_some_and(|(_, name)| ON_DEMAND.contains(&name))
}

/// A failure is only reported: some drivers refuse to load on another hypervisor.
fn load(file: &Path) {
    if let Err(error) = File::open(file).and_then(|module| Ok(rustix::system::finit_module(module, c"", 0)?)) {
        console::info(format_args!("{} did not load: {error}", file.display()));
    }
}
