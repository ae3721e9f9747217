//! Disks: listing them, installing to one, and the STATE and EPHEMERAL volumes.
//!
//! `docs/disks.md` has the rules. A sandbox has no disks: its provisioner mounts both volumes.

mod boot_entry;
mod disks;
mod ext4;
mod host_folders;
mod install;
mod owner;
mod provision;
mod select;
mod system_disk;
mod volumes;
mod wipe;
mod wipe_folders;

pub use disks::{Disk, DiskType};
pub use host_folders::BOUND;
pub use provision::{Plan, plan, provision};
pub use system_disk::{open_next_boot, open_slot, open_slots, running_slot};
pub use volumes::{VolumeStatus, mount_state};
pub use wipe::{SystemWipe, Wipe, check_label};

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(disks::DiskController::default());
    runtime.spawn(volumes::VolumeController);
}
