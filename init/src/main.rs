//! PID 1: finds and verifies the root, reaps, keeps machined alive, feeds the watchdog and powers off.
//!
//! On a machine it starts as `/init` in the initrd and keeps running from memory, so it can still
//! act when the root disk fails. In a sandbox it starts inside the finished root, and leaves the
//! host's kernel, watchdog and power alone.

mod console;
mod event_loop;
mod initrd;
mod machined;
mod modules;
mod mounts;
mod power_button;
mod reaper;
mod root_search;
mod schedule;
mod shutdown;
mod trial;
mod watchdog;

use std::process::ExitCode;
use std::time::Duration;
use std::{panic, thread};

use anyhow::Result;
use corten_disk::slots::Cause;
use corten_node::in_sandbox;
use corten_node::init_request::PowerAction;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::event_loop::EventLoop;
use crate::root_search::BadRoot;
use crate::trial::Trial;
use crate::watchdog::Watchdog;

/// Long enough to read the console.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The kernel's default of 1024 is too few for containerd and etcd.
const OPEN_FILES: u64 = 1 << 20;

fn main() -> ExitCode {
    // Anywhere else it would mount over a running system and end all of its processes.
    if std::process::id() != 1 {
        eprintln!("init runs only as process 1 of a Corten node");
        return ExitCode::FAILURE;
    }
    panic::set_hook(Box::new(|panic| console::error(format_args!("{panic}"))));
    let (mut watchdog, mut trial) = (Watchdog::default(), Trial::default());
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| run(&mut watchdog, &mut trial)));
    let action = match outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("internal error"))) {
        Ok(action) => action,
        Err(error) => {
            console::error(format_args!("cannot run this node: {error:#}"));
            if in_sandbox() {
                return ExitCode::FAILURE;
            }
            let cause = if error.is::<BadRoot>() { Cause::BadRoot } else { Cause::InitFailed };
            // After a trial the reason is on record, and a working system is one reboot away.
            if !trial.fail(cause, &format!("{error:#}")) {
                console::error(format_args!("rebooting in {} seconds", PAUSE_AFTER_FAILURE.as_secs()));
                watchdog.feed();
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
            PowerAction::Reboot
        }
    };
    shutdown::finish(action, watchdog)
}

fn run(watchdog: &mut Watchdog, trial: &mut Trial) -> Result<PowerAction> {
    let signals = event_loop::capture_signals()?;
    rustix::process::umask(0o022.into());
    if !in_sandbox() {
        // Ctrl-Alt-Del now sends SIGINT, where it would reset the machine with its disks mounted.
        nix::sys::reboot::set_cad_enabled(false)?;
        setrlimit(Resource::Nofile, Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) })?;
        initrd::enter_root(watchdog, trial)?;
    }
    mounts::prepare_root()?;
    Ok(EventLoop::new(signals, trial)?.run(watchdog))
}
