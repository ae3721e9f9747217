//! Steering the system clock. Offsets are in nanoseconds, and are added to it.

use std::io;

use nix::errno::Errno;

const SECOND: i64 = 1_000_000_000;

fn adjust(fill: impl FnOnce(&mut libc::timex)) -> io::Result<()> {
    // SAFETY: a timex holds only integers, for which zero is valid.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    fill(&mut request);
    // SAFETY: the kernel reads and writes one timex, which outlives the call.
    Errno::result(unsafe { libc::adjtimex(&raw mut request) })?;
    Ok(())
}

/// Moves the clock at once. The kernel then counts it as not synchronised.
pub fn step(offset: i64) -> io::Result<()> {
    adjust(|request| {
        request.modes = libc::ADJ_SETOFFSET | libc::ADJ_NANO;
        request.time = libc::timeval { tv_sec: offset.div_euclid(SECOND), tv_usec: offset.rem_euclid(SECOND) };
    })
}

/// Gives an offset of up to half a second to the kernel's loop, which corrects the clock's phase and rate.
/// The next is due in 2^`poll_exponent` seconds.
///
/// It also marks the clock as synchronised, and so the kernel copies it to the hardware clock, now and every 11 minutes.
pub fn slew(offset: i64, error: i64, poll_exponent: u8) -> io::Result<()> {
    adjust(|request| {
        request.modes = libc::ADJ_STATUS | libc::ADJ_NANO | libc::ADJ_OFFSET | libc::ADJ_TIMECONST;
        request.modes |= libc::ADJ_MAXERROR | libc::ADJ_ESTERROR;
        request.status = libc::STA_PLL;
        request.offset = offset;
        request.constant = poll_exponent.saturating_sub(4).into();
        (request.maxerror, request.esterror) = (error / 1000, error / 1000);
    })
}
