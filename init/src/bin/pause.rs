//! The first process of every pod: holds its namespaces, reaps its orphans and exits when told to.

use nix::sys::signal::{SigSet, Signal};
use rustix::process::{WaitOptions, wait};

fn main() -> nix::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    while signals.wait()? == Signal::SIGCHLD {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
    Ok(())
}
