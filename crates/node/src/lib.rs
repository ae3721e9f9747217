//! What the programs of a node agree on: paths, accounts and messages.
//!
//! init, machined and apid ship together in one image, so nothing here is a stored format.

pub mod accounts;
pub mod api_identity;
pub mod bundle;
pub mod cmdline;
pub mod etcd_snapshot;
pub mod fs;
pub mod image;
pub mod init_request;
pub mod mounts;
pub mod paths;

/// The version of this source, and so the default for an image. A node's own is in its [`image::Image`].
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The environment variable, and its value, that tell init and machined they run in a sandbox.
pub const SANDBOX_ENV: (&str, &str) = ("container", "corten");

/// The status with which a sandbox's init asks to be started again. It exits with 0 to power off.
pub const SANDBOX_REBOOT_STATUS: i32 = 133;

/// Whether this node shares its kernel, disks and clock with a host.
pub fn in_sandbox() -> bool {
    std::env::var(SANDBOX_ENV.0).is_ok_and(|value| value == SANDBOX_ENV.1)
}

/// A clock that means the same to every process of a boot, and that setting the date does not move.
pub fn since_boot() -> std::time::Duration {
    nix::time::ClockId::CLOCK_BOOTTIME.now().map(Into::into).unwrap_or_default()
}
