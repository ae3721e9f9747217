//! The hardware watchdog's timeout.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

pub fn set_timeout(watchdog: &File, mut seconds: libc::c_int) -> io::Result<()> {
    let code = nix::request_code_readwrite!(b'W', 6, size_of::<libc::c_int>());
    // SAFETY: WDIOC_SETTIMEOUT reads and writes one int, which outlives the call.
    Errno::result(unsafe { libc::ioctl(watchdog.as_raw_fd(), code, &raw mut seconds) })?;
    Ok(())
}
