//! Telling the kernel about single partitions.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

const BLKPG: libc::Ioctl = 0x1269;
const ADD: libc::c_int = 1;
const DELETE: libc::c_int = 2;

/// `struct blkpg_ioctl_arg`
#[repr(C)]
struct Request {
    operation: libc::c_int,
    flags: libc::c_int,
    length: libc::c_int,
    partition: *const Extent,
}

/// `struct blkpg_partition`
#[repr(C)]
struct Extent {
    offset: u64,
    size: u64,
    number: u32,
    unused_names: [u8; 128],
}

/// `offset` and `size` are in bytes.
pub fn add(disk: &File, number: u32, offset: u64, size: u64) -> io::Result<()> {
    change(disk, ADD, &Extent { offset, size, number, unused_names: [0; 128] })
}

pub fn remove(disk: &File, number: u32) -> io::Result<()> {
    change(disk, DELETE, &Extent { offset: 0, size: 0, number, unused_names: [0; 128] })
}

fn change(disk: &File, operation: libc::c_int, partition: &Extent) -> io::Result<()> {
    let length = size_of::<Extent>().try_into().map_err(io::Error::other)?;
    let request = Request { operation, flags: 0, length, partition };
    // SAFETY: both structures have the kernel's layout and outlive the call, which only reads them.
    Errno::result(unsafe { libc::ioctl(disk.as_raw_fd(), BLKPG, &raw const request) })?;
    Ok(())
}
