//! Erasing volumes and whole disks.
//!
//! One write of the table relabels every volume that is to go. From then on no system mounts them, and
//! whichever system runs next overwrites them and takes them out of the table.

use std::io::SeekFrom;

use crate::contents::INSTALL_MARK;
use crate::device::{write_at, zero};
use crate::layout::MIB;
use crate::{Device, Result, Role, Table};

/// Erases those of STATE, EPHEMERAL and META that `roles` names. Nothing may have them mounted.
pub fn volumes(disk: &mut impl Device, sector_size: u64, roles: &[Role]) -> Result<()> {
    let mut table = Table::read(disk, sector_size)?;
    for role in [Role::State, Role::Ephemeral].into_iter().filter(|role| roles.contains(role)) {
        table.condemn(role);
    }
    table.write(disk)?;
    if roles.contains(&Role::Meta) {
        let meta = table.get(Role::Meta)?;
        zero(disk, meta.offset, meta.size)?;
        disk.sync()?;
    }
    finish(disk, table)
}

/// Whether an erase was cut short, and needs [`finish`].
pub fn is_unfinished(table: &Table) -> bool {
    table.condemned().next().is_some()
}

pub fn finish(disk: &mut impl Device, mut table: Table) -> Result<()> {
    for (role, partition) in table.condemned().collect::<Vec<_>>() {
        if role == Role::State {
            // It holds the cluster's keys, and a discard promises nothing.
            zero(disk, partition.offset, partition.size)?;
        } else {
            disk.discard(partition.offset, partition.size);
            zero_ends(disk, partition.offset, partition.size)?;
        }
        disk.sync()?;
        table.remove(&partition);
    }
    table.write(disk)
}

/// Leaves a blank disk. The content of the slots stays, since the running system is read from one.
pub fn system_disk(disk: &mut impl Device, sector_size: u64) -> Result<()> {
    volumes(disk, sector_size, &Role::ALL)?;
    let efi = Table::read(disk, sector_size)?.get(Role::Efi)?;
    // In one write the disk stops booting, and becomes one that an installer may take.
    let mut mark = [0; 512];
    mark[..INSTALL_MARK.len()].copy_from_slice(INSTALL_MARK);
    write_at(disk, 0, &mark)?;
    disk.sync()?;
    let size = disk.seek(SeekFrom::End(0))?;
    zero_ends(disk, efi.offset, efi.size)?;
    zero_ends(disk, 512, size - 512)?;
    disk.sync()?;
    zero(disk, 0, 512)?;
    Ok(disk.sync()?)
}

/// Leaves nothing by which a filesystem, LVM, RAID or Ceph would know the disk or one of its partitions again.
pub fn user_disk(disk: &mut impl Device, sector_size: u64) -> Result<()> {
    let size = disk.seek(SeekFrom::End(0))?;
    let partitions: Vec<_> = Table::read(disk, sector_size).iter().flat_map(Table::partitions).collect();
    disk.discard(0, size);
    for partition in partitions {
        zero_ends(disk, partition.offset, partition.size)?;
    }
    zero_ends(disk, 0, size)?;
    Ok(disk.sync()?)
}

/// Two MiB, to reach the first partition of a table that is no GPT.
fn zero_ends(disk: &mut impl Device, offset: u64, size: u64) -> Result<()> {
    let length = size.min(2 * MIB);
    zero(disk, offset, length)?;
    Ok(zero(disk, offset + size - length, length)?)
}
