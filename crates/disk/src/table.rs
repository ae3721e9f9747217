//! The GPT of a system disk.

use std::io::{self, Read, Seek, SeekFrom, Write};

use gptman::{GPT, GPTHeader, GPTPartitionEntry};
use uuid::Uuid;

use crate::device::{read_at, write_at};
use crate::layout::MIB;
use crate::{Device, Error, Ids, Result, Role};

/// The label of a volume that is being erased.
const CONDEMNED: &str = "ERASING";

/// One partition. Offsets and sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub number: u32,
    /// `None` for a partition that is not ours.
    pub role: Option<Role>,
    pub label: String,
    pub id: Uuid,
    pub offset: u64,
    pub size: u64,
}

#[derive(Clone, Debug)]
pub struct Table {
    gpt: GPT,
}

impl Table {
    /// The table of a new system disk. Nothing is written.
    pub(crate) fn for_system(disk: &mut (impl Read + Seek), sector_size: u64, ids: Ids) -> Result<Self> {
        let mut table = Self { gpt: GPT::new_from(disk, sector_size, ids.0.to_bytes_le())? };
        for role in Role::IN_IMAGE {
            table.add(role)?;
        }
        Ok(table)
    }

    /// Reads the primary table, or else the backup. Like firmware, it wants a protective MBR.
    pub fn read(disk: &mut (impl Read + Seek), sector_size: u64) -> Result<Self> {
        if disk.seek(SeekFrom::End(0))? < MIB {
            return Err(Error::NoTable);
        }
        let mut mbr = [0; 512];
        read_at(disk, 0, &mut mbr)?;
        if !mbr.ends_with(&[0x55, 0xaa]) || !mbr[446..510].chunks(16).any(|entry| entry[4] == 0xee) {
            return Err(Error::NoTable);
        }
        let mut gpt = GPT::new_from(disk, sector_size, [0; 16])?;
        let (header, entries) =
            read_copy(disk, sector_size, 1).or_else(|_| read_copy(disk, sector_size, gpt.header.backup_lba))?;
        // The rest of the header comes from the disk's present size, which may exceed the image's.
        gpt.header.disk_guid = header.disk_guid;
        let last_usable = gpt.header.last_usable_lba;
        for (number, entry) in (1..).zip(entries) {
            if entry.is_used() && (entry.starting_lba > entry.ending_lba || entry.ending_lba > last_usable) {
                return Err(gptman::Error::InvalidPartitionBoundaries.into());
            }
            gpt[number] = entry;
        }
        Ok(Self { gpt })
    }

    pub fn ids(&self) -> Ids {
        Ids(Uuid::from_bytes_le(self.gpt.header.disk_guid))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.gpt.iter().filter(|(_, entry)| entry.is_used()).map(|(number, entry)| Partition {
            number,
            role: role_of(entry),
            label: entry.partition_name.to_string(),
            id: Uuid::from_bytes_le(entry.unique_partition_guid),
            offset: entry.starting_lba * self.gpt.sector_size,
            size: (entry.ending_lba - entry.starting_lba + 1) * self.gpt.sector_size,
        })
    }

    pub fn get(&self, role: Role) -> Result<Partition> {
        self.partitions().find(|partition| partition.role == Some(role)).ok_or(Error::NoPartition(role))
    }

    /// Adds a partition after the last one, in memory. EPHEMERAL takes all that is left, so one that
    /// is added later goes before it.
    pub fn add(&mut self, role: Role) -> Result<Partition> {
        let sector_size = self.gpt.sector_size;
        let disk_end = (self.gpt.header.last_usable_lba + 1) * sector_size / MIB * MIB;
        let end = self.get(Role::Ephemeral).map_or(disk_end, |last| last.offset);
        let used = self.partitions().filter(|other| other.offset < end).map(|other| other.offset + other.size).max();
        let offset = used.unwrap_or(MIB).next_multiple_of(MIB);
        let left = end.saturating_sub(offset);
        let free_entry = self.gpt.iter().find(|(_, entry)| entry.is_unused()).map(|(number, _)| number);
        let number = free_entry.filter(|_| left >= role.size()).ok_or(Error::NoRoom { role, needed: role.size() })?;
        let size = if role == Role::Ephemeral { left } else { role.size() };
        self.gpt[number] = GPTPartitionEntry {
            partition_type_guid: role.partition_type().to_bytes_le(),
            unique_partition_guid: self.ids().partition(role).to_bytes_le(),
            starting_lba: offset / sector_size,
            ending_lba: (offset + size) / sector_size - 1,
            attribute_bits: 0,
            partition_name: role.label().into(),
        };
        self.get(role)
    }

    /// Takes the role from its partition, if there is one, and marks that for erasing. In memory.
    pub(crate) fn condemn(&mut self, role: Role) {
        if let Ok(partition) = self.get(role) {
            self.gpt[partition.number].partition_name = CONDEMNED.into();
        }
    }

    /// With the role that each had.
    pub(crate) fn condemned(&self) -> impl Iterator<Item = (Role, Partition)> {
        self.partitions().filter(|partition| partition.label == CONDEMNED).filter_map(|partition| {
            let partition_type = Uuid::from_bytes_le(self.gpt[partition.number].partition_type_guid);
            let role = [Role::State, Role::Ephemeral].into_iter().find(|role| role.partition_type() == partition_type);
            Some((role?, partition))
        })
    }

    pub(crate) fn remove(&mut self, partition: &Partition) {
        self.gpt[partition.number] = GPTPartitionEntry::empty();
    }

    /// Gives the disk and our partitions new ids, in memory.
    pub fn set_ids(&mut self, ids: Ids) {
        self.gpt.header.disk_guid = ids.0.to_bytes_le();
        for (_, entry) in self.gpt.iter_mut() {
            if let Some(role) = role_of(entry) {
                entry.unique_partition_guid = ids.partition(role).to_bytes_le();
            }
        }
    }

    /// Writes one copy at a time, so that a power cut leaves the old table or the new one.
    /// The protective MBR comes last: on a new disk, that one sector makes the table count.
    pub fn write(&self, disk: &mut impl Device) -> Result<()> {
        let sector_size = self.gpt.sector_size;
        let primary = self.gpt.header.clone();
        let backup = GPTHeader {
            primary_lba: primary.backup_lba,
            backup_lba: primary.primary_lba,
            partition_entry_lba: primary.last_usable_lba + 1,
            ..primary.clone()
        };
        let entries: Vec<_> = self.gpt.iter().map(|(_, entry)| entry.clone()).collect();
        // After an earlier cut only one copy may be whole, and that one must be overwritten last.
        let copies = if read_copy(disk, sector_size, 1).is_ok() { [backup, primary] } else { [primary, backup] };
        for mut header in copies {
            header.write_into(disk, sector_size, &entries)?;
            disk.sync()?;
        }
        write_at(disk, 0, &protective_mbr(self.gpt.header.backup_lba)?)?;
        Ok(disk.sync()?)
    }
}

fn role_of(entry: &GPTPartitionEntry) -> Option<Role> {
    let partition_type = Uuid::from_bytes_le(entry.partition_type_guid);
    Role::ALL
        .into_iter()
        .find(|role| role.partition_type() == partition_type && role.label() == entry.partition_name.as_str())
}

fn read_copy(disk: &mut (impl Read + Seek), sector_size: u64, lba: u64) -> Result<(GPTHeader, Vec<GPTPartitionEntry>)> {
    let sectors = disk.seek(SeekFrom::End(0))? / sector_size;
    disk.seek(SeekFrom::Start(lba * sector_size))?;
    let header = GPTHeader::read_from(disk)?;
    // gptman trusts these fields, and would panic or exhaust memory on a stranger's odd table.
    if header.size_of_partition_entry != 128
        || header.number_of_partition_entries > 128
        || header.partition_entry_lba >= sectors
    {
        return Err(gptman::Error::InvalidHeaderSize.into());
    }
    let entries = header.read_partitions(disk, sector_size)?;
    Ok((header, entries))
}

/// gptman's own writer takes several writes and keeps the old boot code.
fn protective_mbr(last_lba: u64) -> io::Result<[u8; 512]> {
    let mut mbr = [0; 512];
    let mut entry = &mut mbr[446..];
    entry.write_all(&[0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff, 1, 0, 0, 0])?;
    entry.write_all(&u32::try_from(last_lba).unwrap_or(u32::MAX).to_le_bytes())?;
    mbr[510..].copy_from_slice(&[0x55, 0xaa]);
    Ok(mbr)
}
