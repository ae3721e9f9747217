//! The disks of the running kernel.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise};

use crate::{Device, Partition, Result, Table};

pub const SYS_BLOCK: &str = "/sys/block";
/// sysfs counts in these, whatever the disk's sector size.
const SYSFS_UNIT: u64 = 512;

/// A whole disk or CD with hardware behind it: no loop, RAM or device-mapper device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockDisk {
    pub name: String,
    pub size: u64,
    pub sector_size: u64,
    pub sysfs: PathBuf,
}

impl BlockDisk {
    /// The disks under `sys_block`, by name.
    pub fn list(sys_block: &Path) -> io::Result<Vec<Self>> {
        let names = fs::read_dir(sys_block)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut disks: Vec<_> = names.filter_map(|name| Self::named(sys_block, &name)).collect();
        disks.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(disks)
    }

    pub fn named(sys_block: &Path, name: &str) -> Option<Self> {
        let sysfs = sys_block.join(name);
        let size = number(&sysfs, "size")? * SYSFS_UNIT;
        let sector_size = number(&sysfs, "queue/logical_block_size")?;
        // The hidden ones are the single paths of a multipath NVMe disk.
        let usable = size > 0 && sysfs.join("device").exists() && number(&sysfs, "hidden") != Some(1);
        usable.then(|| Self { name: name.to_owned(), size, sector_size, sysfs })
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    pub fn partition_path(&self, partition: &Partition) -> PathBuf {
        let separator = if self.name.ends_with(|last: char| last.is_ascii_digit()) { "p" } else { "" };
        format!("/dev/{}{separator}{}", self.name, partition.number).into()
    }

    pub fn read_table(&self) -> Result<Table> {
        Table::read(&mut File::open(self.path())?, self.sector_size)
    }

    /// Makes the kernel's partitions those of `table`. Unlike a reread, this works on a disk in use,
    /// and for a table that is not written yet or survives only as its backup.
    pub fn publish(&self, table: &Table) -> io::Result<()> {
        let disk = File::open(self.path())?;
        let wanted: Vec<_> = table.partitions().map(|wanted| (wanted.number, wanted.offset, wanted.size)).collect();
        let known: Vec<_> = fs::read_dir(&self.sysfs)?.filter_map(|entry| extent(&entry.ok()?.path())).collect();
        for (number, ..) in known.iter().filter(|extent| !wanted.contains(extent)) {
            corten_sys::partition::remove(&disk, *number)?;
        }
        for (number, offset, size) in wanted.iter().filter(|extent| !known.contains(extent)) {
            corten_sys::partition::add(&disk, *number, *offset, *size)?;
        }
        Ok(())
    }
}

impl Device for File {
    fn sync(&mut self) -> io::Result<()> {
        self.sync_all()?;
        Ok(fadvise(self, 0, None, Advice::DontNeed)?)
    }

    fn discard(&mut self, offset: u64, length: u64) {
        // Many disks cannot.
        let _ = corten_sys::discard::discard(self, offset, length);
    }
}

/// The number, offset and size of the partition that a sysfs folder describes.
fn extent(folder: &Path) -> Option<(u32, u64, u64)> {
    let partition = number(folder, "partition")?.try_into().ok()?;
    Some((partition, number(folder, "start")? * SYSFS_UNIT, number(folder, "size")? * SYSFS_UNIT))
}

fn number(folder: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok()
}
