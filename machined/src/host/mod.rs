//! The operating system's own settings: files, sysctls, modules, udev rules and the watchdog.
//!
//! `docs/host-settings.md` has the rules. Each controller records what it replaced, so that removing a key undoes it.

mod file_writer;
mod files;
mod kernel;
mod modules;
mod record;
mod tunables;
mod watchdog;

pub use files::{HostFiles, credential_provider_folder, digest_of_files_in, static_pod_folder, writable};
pub use kernel::KernelStatus;

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(kernel::KernelSettings::default());
    runtime.spawn(files::Files);
    runtime.spawn(watchdog::Watchdog);
}
