//! Settings of the operating system beneath Kubernetes.

use std::collections::BTreeMap;
use std::time::Duration;

use corten_pki::Secret;

/// They are replaced by the write of one sector, which ends in a NUL.
pub const MAX_KERNEL_ARGUMENTS_BYTES: usize = 511;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// By path. Each is absolute, in a place that can be written, and none of the node's own.
    pub files: BTreeMap<String, File>,
    pub env: BTreeMap<String, Secret>,
    /// Values by path beneath `/sys`. No path leaves that folder.
    pub sysfs: BTreeMap<String, String>,
    /// In the order of loading, each once.
    pub modules: Vec<Module>,
    /// The text of a rules file.
    pub udev_rules: String,
    /// One line of ASCII, of at most [`MAX_KERNEL_ARGUMENTS_BYTES`].
    pub kernel_arguments: String,
    pub watchdog: Option<Watchdog>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub content: Secret,
    /// `None` keeps that of an existing file.
    pub mode: Option<u32>,
    /// Whether the content goes after what the file holds, and not in its place.
    pub appends: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// With underscores for hyphens, as the kernel spells it.
    pub name: String,
    /// A parameter that was given without a value has `1`.
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchdog {
    /// The N of `/dev/watchdogN`.
    pub number: u8,
    pub timeout: Duration,
}
