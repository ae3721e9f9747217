//! The disk that holds this node's system, and making a volume on it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use corten_disk::block::{BlockDisk, SYS_BLOCK};
use corten_disk::slots::{Slot, Slots};
use corten_disk::{Ids, Partition, Role, RootSource, Table};
use corten_node::paths;

use super::ext4;

/// On a node that runs from the ISO, names the disk that it has installed to.
const INSTALLED: &str = "/run/corten/installed-disk";

pub fn root_source() -> Result<RootSource> {
    let text = fs::read_to_string(paths::ROOT_SOURCE).context(paths::ROOT_SOURCE)?;
    RootSource::parse(&text).with_context(|| format!("{} holds {text:?}", paths::ROOT_SOURCE))
}

/// `None` while the node runs from the ISO and has not installed.
pub fn find() -> Result<Option<BlockDisk>> {
    let name = match root_source()? {
        RootSource::Slot { disk, .. } => disk,
        RootSource::Iso { .. } => match fs::read_to_string(INSTALLED) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            name => name.context(INSTALLED)?,
        },
    };
    BlockDisk::named(Path::new(SYS_BLOCK), &name).with_context(|| format!("the system disk {name} is gone")).map(Some)
}

/// `None` in a sandbox and on the ISO.
pub fn running_slot() -> Result<Option<Slot>> {
    if corten_node::in_sandbox() {
        return Ok(None);
    }
    Ok(match root_source()? {
        RootSource::Slot { slot, .. } => Slot::of(slot),
        RootSource::Iso { .. } => None,
    })
}

/// Holds the disk's [`lock`] until it is dropped. It blocks.
pub fn open_slots() -> Result<Slots<File>> {
    let (running, disk) = running_slot()?.zip(find()?).context("the node does not run from a slot")?;
    open(&disk, running)
}

/// Like [`open_slots`], and also for a node that runs from the ISO and has installed itself.
pub fn open_next_boot() -> Result<Option<Slots<File>>> {
    if corten_node::in_sandbox() {
        return Ok(None);
    }
    find()?.map(|disk| open(&disk, running_slot()?.unwrap_or_default())).transpose()
}

fn open(disk: &BlockDisk, running: Slot) -> Result<Slots<File>> {
    let device = File::options().read(true).write(true).open(disk.path());
    let device = device.and_then(|device| device.lock().map(|()| device));
    Ok(Slots::new(device.with_context(|| format!("opening {}", disk.path().display()))?, read_table(disk)?, running))
}

/// The system disk, for reading, and the offset of a slot in it. It takes no lock: use it only on a slot that nothing writes.
pub fn open_slot(slot: Slot) -> Result<(File, u64)> {
    let disk = find()?.context("the node is not installed")?;
    let device = File::open(disk.path()).with_context(|| format!("opening {}", disk.path().display()))?;
    Ok((device, read_table(&disk)?.get(slot.role())?.offset))
}

pub fn record_install(disk: &BlockDisk) -> Result<()> {
    Ok(corten_node::fs::replace(Path::new(INSTALLED), disk.name.as_bytes(), 0o600, None)?)
}

pub fn read_table(disk: &BlockDisk) -> Result<Table> {
    disk.read_table().with_context(|| format!("reading {}", disk.path().display()))
}

/// While the lock is held, udevd does not probe the disk or make the kernel reread its table.
pub fn lock(disk: &BlockDisk) -> Result<File> {
    let locked = File::open(disk.path()).and_then(|device| device.lock().map(|()| device));
    locked.with_context(|| format!("locking {}", disk.path().display()))
}

/// Finds the volume or makes it. It is formatted before the table names it, so a partition in the
/// table has had a filesystem, and nothing ever needs to guess whether to format one.
pub fn ensure_volume(disk: &BlockDisk, role: Role) -> Result<Partition> {
    let mut table = read_table(disk)?;
    let existing = table.get(role).ok();
    let partition = match &existing {
        Some(partition) => partition.clone(),
        None => table.add(role)?,
    };
    disk.publish(&table).context("telling the kernel of the partitions")?;
    if existing.is_none() {
        tracing::info!("creating {role} on {}", disk.partition_path(&partition).display());
        ext4::format(&disk.partition_path(&partition), role.label())?;
        if table.ids() == Ids::IMAGE {
            table.set_ids(Ids::random());
        }
        table
            .write(&mut File::options().read(true).write(true).open(disk.path())?)
            .context("writing the partition table")?;
    }
    Ok(table.get(role)?)
}
