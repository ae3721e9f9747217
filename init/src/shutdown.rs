//! The last steps of a reboot or power-off. Each has a deadline, so nothing can hold them.

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use corten_node::init_request::PowerAction;
use corten_node::{SANDBOX_REBOOT_STATUS, in_sandbox, mounts, paths};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::console;
use crate::reaper::{Reaped, reap_one};
use crate::watchdog::Watchdog;

const OWN_VOLUMES: [&str; 2] = [paths::STATE, paths::EPHEMERAL];
const GRACE: Duration = Duration::from_secs(5);

/// Returns only in a sandbox, whose mounts end with its namespaces.
pub fn finish(action: PowerAction, mut watchdog: Watchdog) -> ExitCode {
    let (verb, mode, sandbox_status) = match action {
        PowerAction::Reboot => ("rebooting", RebootMode::RB_AUTOBOOT, SANDBOX_REBOOT_STATUS),
        PowerAction::PowerOff => ("powering off", RebootMode::RB_POWER_OFF, 0),
    };
    console::info(format_args!("{verb}"));
    watchdog.allow_for_shutdown();
    if !end_all(&[Signal::SIGTERM, Signal::SIGCONT]) && !end_all(&[Signal::SIGKILL]) {
        console::error(format_args!("some processes are stuck in the kernel"));
    }
    if in_sandbox() {
        return u8::try_from(sandbox_status).map_or(ExitCode::FAILURE, ExitCode::from);
    }

    // Our own disks go first: a volume whose server has gone blocks whatever touches it.
    within(30, "syncing the system disk", sync_own_volumes);
    within(15, "unmounting volumes", unmount_volumes);
    within(15, "closing the system disk", close_own_volumes);
    within(10, "syncing other disks", rustix::fs::sync);

    // For a reboot it stays armed, in case a driver hangs on the way down.
    if action == PowerAction::PowerOff {
        watchdog.disarm();
    }
    loop {
        let Err(error) = reboot(mode);
        console::error(format_args!("{verb} failed: {error}"));
        thread::sleep(GRACE);
    }
}

/// Signals every process, and tells whether all ended in time.
fn end_all(signals: &[Signal]) -> bool {
    for signal in signals {
        let _ = kill(Pid::from_raw(-1), *signal);
    }
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        match reap_one() {
            Reaped::Child(..) => {}
            Reaped::NoneEnded => thread::sleep(Duration::from_millis(10)),
            Reaped::NoChildren => return true,
        }
    }
    false
}

/// Runs `step` on a thread that is left behind if it takes too long.
fn within(seconds: u64, name: &str, step: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || {
        step();
        let _ = done.send(());
    });
    if finished.recv_timeout(Duration::from_secs(seconds)).is_err() {
        console::error(format_args!("gave up {name}"));
    }
}

fn sync_own_volumes() {
    for volume in OWN_VOLUMES.into_iter().flat_map(fs::File::open) {
        let _ = rustix::fs::syncfs(volume);
    }
}

/// Each has its own deadline, so that one which is stuck does not keep the others mounted.
fn unmount_volumes() {
    for target in mounts::beneath(&mounts::OF_PODS).unwrap_or_default() {
        within(5, &format!("unmounting {target:?}"), || _ = unmount(target, UnmountFlags::NOFOLLOW));
    }
}

/// Read-only marks a filesystem clean, however many bind mounts of it remain.
fn close_own_volumes() {
    for volume in OWN_VOLUMES {
        match mount_remount(volume, MountFlags::RDONLY, "") {
            // EINVAL: it was never mounted.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => console::error(format_args!("{volume} stays writable: {error}")),
        }
    }
}
