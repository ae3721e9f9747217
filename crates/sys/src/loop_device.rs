//! Showing a file as a block device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::errno::Errno;

const LOOP_SET_FD: libc::Ioctl = 0x4c00;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;

/// Attaches `file` to a free loop device, read-only, and returns that device's node.
pub fn attach_read_only(file: &File) -> io::Result<PathBuf> {
    let control = File::open("/dev/loop-control")?;
    // SAFETY: this request takes no argument.
    let number = Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
    let path = PathBuf::from(format!("/dev/loop{number}"));
    // Attaching through a read-only descriptor makes the device read-only.
    let device = File::open(&path)?;
    // SAFETY: the argument is an open descriptor, passed by value.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_FD, file.as_raw_fd()) })?;
    Ok(path)
}
