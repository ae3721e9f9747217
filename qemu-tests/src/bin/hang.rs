//! Stands in for machined in a release that hangs, so that only the hardware watchdog can end the boot.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// In place of init's two minutes.
const WATCHDOG_SECONDS: i32 = 5;

fn main() -> Result<()> {
    // A sandbox has its host's kernel, and so has its host's arguments.
    let is_test_machine =
        fs::read_to_string("/proc/cmdline")?.split_whitespace().any(|word| word == "corten.test=hang");
    ensure!(is_test_machine && std::os::unix::process::parent_id() == 1, "this runs only in a test's virtual machine");

    let mut descriptors = fs::read_dir("/proc/1/fd")?.flatten();
    let armed = descriptors.find(|entry| entry.path().read_link().is_ok_and(|path| path.ends_with("watchdog0")));
    let armed = armed.context("init has armed no watchdog")?.file_name().to_string_lossy().parse()?;
    let watchdog = pidfd_getfd(pidfd_open(Pid::INIT, PidfdFlags::empty())?, armed, PidfdGetfdFlags::empty())?;
    corten_sys::watchdog::set_timeout(&watchdog.into(), WATCHDOG_SECONDS)?;

    // With a timeout of 0 a crashed kernel spins for ever.
    fs::write("/proc/sys/kernel/panic", "0")?;
    Ok(fs::write("/proc/sysrq-trigger", "c")?)
}
