//! The last steps of a reboot or power-off. Each has a deadline, so nothing can hold them.

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use corten_node::init_request::PowerAction;
use corten_node::{SANDBOX_REBOOT_STATUS, in_sandbox, paths};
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
    watchdog.feed();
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
fn within(seconds: u64, name: &str, step: fn()) {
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

fn unmount_volumes() {
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    for target in volume_mounts(&String::from_utf8_lossy(&table)) {
        let _ = unmount(target, UnmountFlags::NOFOLLOW);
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

/// What pods and their storage drivers mounted, newest first.
fn volume_mounts(table: &str) -> Vec<String> {
    let targets = table.lines().rev().filter_map(|line| line.split(' ').nth(1));
    let volumes = targets.filter(|target| target.starts_with("/var/") || target.starts_with("/run/containerd/"));
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    volumes
        .map(|target| escapes.iter().fold(target.to_owned(), |text, (code, plain)| text.replace(code, plain)))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn volumes_are_unmounted_newest_first_and_the_system_is_left() {
        let table = "/dev/dm-0 / erofs ro 0 0\n/dev/sda6 /var ext4 rw 0 0\n/dev/rbd0 /var/lib/a\\040b ext4 rw 0 0\n\
                     proc /proc proc rw 0 0\noverlay /run/containerd/c/rootfs overlay rw 0 0\n";
        assert_eq!(super::volume_mounts(table), ["/run/containerd/c/rootfs", "/var/lib/a b"]);
    }
}
