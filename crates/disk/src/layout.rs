//! The partitions of a system disk. Installed disks keep these types and sizes for life.

use std::fmt;

use sha2::{Digest, Sha256};
use uuid::{Builder, Uuid, uuid};

pub(crate) const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The smallest system disk, and the size of the raw image. It fits a drive sold as 8 GB.
pub const MIN_DISK_SIZE: u64 = 7 * GIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Efi,
    RootA,
    RootB,
    Meta,
    State,
    Ephemeral,
}

impl Role {
    pub const ALL: [Self; 6] = [Self::Efi, Self::RootA, Self::RootB, Self::Meta, Self::State, Self::Ephemeral];
    /// What an image holds. The others are made for the first config.
    pub const IN_IMAGE: [Self; 4] = [Self::Efi, Self::RootA, Self::RootB, Self::Meta];
    pub const SLOTS: [Self; 2] = [Self::RootA, Self::RootB];

    pub fn label(self) -> &'static str {
        match self {
            Self::Efi => "EFI",
            Self::RootA => "ROOT-A",
            Self::RootB => "ROOT-B",
            Self::Meta => "META",
            Self::State => "STATE",
            Self::Ephemeral => "EPHEMERAL",
        }
    }

    /// Our own types keep another system's `STATE` or `META` from being taken for ours.
    pub(crate) fn partition_type(self) -> Uuid {
        match self {
            Self::Efi => uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b"),
            Self::RootA | Self::RootB => uuid!("c0a7e401-5d1c-4b6e-9f53-7a2e8c41d0b9"),
            Self::Meta => uuid!("c0a7e402-5d1c-4b6e-9f53-7a2e8c41d0b9"),
            Self::State => uuid!("c0a7e403-5d1c-4b6e-9f53-7a2e8c41d0b9"),
            Self::Ephemeral => uuid!("c0a7e404-5d1c-4b6e-9f53-7a2e8c41d0b9"),
        }
    }

    /// The size in bytes. For EPHEMERAL, which takes the rest of the disk, it is the least.
    pub fn size(self) -> u64 {
        match self {
            Self::Efi => 512 * MIB,
            Self::RootA | Self::RootB | Self::Ephemeral => 2 * GIB,
            Self::Meta => 4 * MIB,
            // Two ext4 block groups, so that it has a backup superblock.
            Self::State => 256 * MIB,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.label())
    }
}

/// A disk's id, from which the ids of its partitions follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids(pub Uuid);

impl Ids {
    /// The ids of every raw image. A clone replaces them when it gets its first volume.
    pub const IMAGE: Self = Self(uuid!("c0a7e400-5d1c-4b6e-9f53-7a2e8c41d0b9"));

    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    pub(crate) fn partition(self, role: Role) -> Uuid {
        let digest = Sha256::new().chain_update(self.0).chain_update(role.label()).finalize();
        Builder::from_random_bytes(std::array::from_fn(|index| digest[index])).into_uuid()
    }
}
