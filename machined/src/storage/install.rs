//! Installing the running ISO to a disk.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use corten_config::InstallTarget;
use corten_disk::block::{BlockDisk, SYS_BLOCK};
use corten_disk::{Contents, Ids, Role, Root, RootSource, System, Table, iso, write_system_disk};
use corten_node::{cmdline, paths};
use nix::fcntl::OFlag;

use super::select::{permit_overwrite, select};
use super::{Disk, boot_entry, system_disk};

#[derive(Debug)]
pub struct Install {
    block: BlockDisk,
    disk: Disk,
    contents: Contents,
    wipe: bool,
}

impl Install {
    pub fn plan(settings: &corten_config::Install) -> Result<Self> {
        let RootSource::Iso { disk: boot_medium } = system_disk::root_source()? else {
            bail!("only a node that runs from the ISO can install");
        };
        let mut blocks = BlockDisk::list(Path::new(SYS_BLOCK))?;
        let mut disks: Vec<_> = blocks.iter().map(Disk::describe).collect();
        let mut target = settings.target.clone();
        // The links in /dev/disk/by-id lead to the kernel's name.
        if let Some(InstallTarget::Disk(path)) = &mut target
            && let Ok(device) = fs::canonicalize(&path)
        {
            *path = device.display().to_string();
        }
        let index = select(&disks, target.as_ref(), &format!("/dev/{boot_medium}"))?;
        let (block, disk) = (blocks.swap_remove(index), disks.swap_remove(index));
        let read = || Contents::of(&mut File::open(block.path())?, block.sector_size);
        let contents = read().with_context(|| format!("reading {disk}"))?;
        permit_overwrite(&disk, &contents, settings.wipe)?;
        Ok(Self { block, disk, contents, wipe: settings.wipe })
    }

    /// Returns the new system disk.
    pub fn run(self) -> Result<BlockDisk> {
        tracing::info!("starting to {self}");
        let table = self.write().with_context(|| format!("installing to {}", self.disk))?;
        system_disk::record_install(&self.block)?;
        if let Err(error) = boot_entry::boot_first(&table.get(Role::Efi)?, self.block.sector_size) {
            tracing::warn!("the firmware took no boot entry, so check its boot order: {error:#}");
        }
        tracing::info!("installed to {}", self.disk);
        Ok(self.block)
    }

    fn write(&self) -> Result<Table> {
        let arguments = cmdline::read()?;
        let root = cmdline::values(&arguments, Root::ARGUMENT).next().context("the kernel arguments name no root")?;
        let on_iso = |name| Path::new(paths::ISO).join(name);
        let system = System {
            boot_loader: &fs::read(on_iso(iso::BOOT_LOADER)).context(iso::BOOT_LOADER)?,
            uki: &fs::read(on_iso(iso::UKI)).context(iso::UKI)?,
            root: root.parse()?,
            root_image: &mut File::open(on_iso(iso::ROOT_IMAGE)).context(iso::ROOT_IMAGE)?,
        };
        let _lock = system_disk::lock(&self.block)?;
        // An exclusive open fails if anything has the disk or one of its partitions in use.
        let mut device =
            File::options().read(true).write(true).custom_flags(OFlag::O_EXCL.bits()).open(self.block.path())?;
        // The name may have passed to another disk since the plan was made.
        ensure!(Disk::describe(&self.block) == self.disk, "the disk was replaced");
        permit_overwrite(&self.disk, &Contents::of(&mut device, self.block.sector_size)?, self.wipe)?;
        Ok(write_system_disk(&mut device, self.block.sector_size, Ids::random(), system)?)
    }
}

impl fmt::Display for Install {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.contents {
            Contents::Blank => write!(formatter, "install to {}, which is blank", self.disk),
            contents => write!(formatter, "install to {}, destroying {contents}", self.disk),
        }
    }
}
