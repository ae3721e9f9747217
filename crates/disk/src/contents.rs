//! What a disk holds, as far as an installer needs to know.

use std::io::{Read, Seek, SeekFrom};

use crate::device::read_at;
use crate::layout::MIB;
use crate::{Result, Role, Table};

/// Stands in the first sector from the start of an install until its last write.
pub(crate) const INSTALL_MARK: &[u8] = b"Corten install in progress\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Zeroes at both ends, or a partition table with no partitions.
    Blank,
    /// An interrupted install, or a Corten image that never got a config.
    Unconfigured,
    /// A Corten node's config or data.
    Node,
    /// Partitions that are not all ours, by label.
    Partitions(Vec<String>),
    /// No table that we can read, but not blank.
    Unknown,
}

impl Contents {
    pub fn of(disk: &mut (impl Read + Seek), sector_size: u64) -> Result<Self> {
        // Filesystems, RAID, LVM, LUKS, ZFS and Ceph all sign within a MiB of one end.
        let size = disk.seek(SeekFrom::End(0))?;
        let mut ends = vec![0; 2 << 20];
        let (head, tail) = ends.split_at_mut(1 << 20);
        read_at(disk, 0, head)?;
        read_at(disk, size - MIB, tail)?;
        if ends.starts_with(INSTALL_MARK) {
            return Ok(Self::Unconfigured);
        }
        let Ok(table) = Table::read(disk, sector_size) else {
            return Ok(if ends.iter().all(|byte| *byte == 0) { Self::Blank } else { Self::Unknown });
        };
        let roles: Option<Vec<_>> = table.partitions().map(|partition| partition.role).collect();
        Ok(match roles {
            Some(roles) if roles.is_empty() => Self::Blank,
            Some(roles) if roles == Role::IN_IMAGE => Self::Unconfigured,
            Some(roles) if roles.starts_with(&Role::IN_IMAGE) => Self::Node,
            _ => Self::Partitions(table.partitions().map(|partition| partition.label).collect()),
        })
    }

    /// Whether overwriting the disk loses nothing.
    pub fn is_disposable(&self) -> bool {
        matches!(self, Self::Blank | Self::Unconfigured)
    }
}

impl std::fmt::Display for Contents {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Blank => formatter.write_str("nothing"),
            Self::Unconfigured => formatter.write_str("a Corten install without a config"),
            Self::Node => formatter.write_str("a Corten node's config and data"),
            Self::Partitions(labels) => write!(formatter, "the partitions {labels:?}"),
            Self::Unknown => formatter.write_str("data of an unknown kind"),
        }
    }
}
