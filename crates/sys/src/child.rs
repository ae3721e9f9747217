//! Looking at a dead child without reaping it. nix fails on real-time signals here, and rustix omits the id.

use std::io;

use nix::errno::Errno;
use nix::unistd::Pid;

/// A child that has ended, and the status that `wait` will give for it. Fails when there is no child at all.
pub fn peek_ended() -> io::Result<Option<(Pid, i32)>> {
    // SAFETY: `siginfo_t` is plain data, for which zeroes are valid.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: `info` is valid for writing.
    Errno::result(unsafe { libc::waitid(libc::P_ALL, 0, &raw mut info, options) })?;
    // SAFETY: waitid fills in these members of the union, or leaves them zero.
    let (pid, value) = unsafe { (info.si_pid(), info.si_status()) };
    let status = match info.si_code {
        libc::CLD_EXITED => value << 8,
        libc::CLD_DUMPED => value | 0x80,
        _ => value,
    };
    Ok((pid != 0).then_some((Pid::from_raw(pid), status)))
}
