//! What can go wrong with a disk.

use crate::Role;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the disk has no partition table")]
    NoTable,
    #[error("the partition table is not valid")]
    Table(#[from] gptman::Error),
    #[error("the disk has no {0} partition")]
    NoPartition(Role),
    #[error("the disk holds {} MiB and needs at least {} MiB", .size >> 20, .needed >> 20)]
    DiskTooSmall { size: u64, needed: u64 },
    #[error("the disk has no room for {role}, which needs {} MiB; use a larger disk", .needed >> 20)]
    NoRoom { role: Role, needed: u64 },
    #[error("{0}-byte sectors are not supported, only 512 and 4096")]
    SectorSize(u64),
    #[error("the root image is {} MiB and a slot holds {} MiB", .size >> 20, .slot >> 20)]
    RootTooLarge { size: u64, slot: u64 },
    #[error("a root filesystem must be a whole number of 4096-byte blocks, and this one is {0} bytes")]
    RootSize(u64),
    #[error("{0:?} does not name a root: expected SHA256:BYTES")]
    RootName(String),
    #[error("{0} does not read back correctly: the disk or the boot medium is faulty")]
    Mismatch(&'static str),
    #[error("the kernel is {} MiB and the EFI partition has room for {} MiB", .size >> 20, .free >> 20)]
    UkiTooLarge { size: u64, free: u64 },
    #[error("the running slot never passed a trial, and the other is the last good one; reboot into that first")]
    RunningSlotUnproven,
    #[error("the other slot holds no system that was good")]
    IdleSlotUnproven,
    #[error("the record in META is not valid")]
    Ledger(#[from] serde_json::Error),
    #[error("META has format version {0}, which this release cannot read")]
    MetaVersion(u32),
    #[error("a META record of {0} bytes does not fit")]
    MetaTooLarge(usize),
}
