//! Telling a disk that a range holds nothing.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

const BLKDISCARD: libc::Ioctl = 0x1277;

/// `offset` and `length` are in bytes. It fails on a disk that cannot discard.
pub fn discard(disk: &File, offset: u64, length: u64) -> io::Result<()> {
    let range = [offset, length];
    // SAFETY: the kernel reads two 64-bit numbers, which outlive the call.
    Errno::result(unsafe { libc::ioctl(disk.as_raw_fd(), BLKDISCARD, range.as_ptr()) })?;
    Ok(())
}
