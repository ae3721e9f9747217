//! The disk layout: GPT, boot slots and dm-verity. `docs/disks.md` has the formats.
//!
//! # Building an image
//!
//! 1. [`verity::append_tree`] turns an erofs file (4096-byte blocks) into a *slot image*: the
//!    filesystem at offset 0, then its hash tree. It returns the [`Root`] that names the image.
//! 2. [`Root::kernel_argument`] goes into the UKI. It names no disk and no slot: init recognises
//!    the slot by its top hash block, so one UKI works in either slot and on the ISO.
//! 3. [`write_image`] makes the sparse raw disk from the boot loader, the UKI and the slot image.
//!    The installer writes a real disk through the same [`write_system_disk`].
//! 4. The ISO has the volume id [`iso::VOLUME_ID`] and the three files of [`iso`] in its top folder.
//!    [`esp::boot_image`] makes its El Torito image.
//!
//! # The initrd
//!
//! It holds `/init`, the device node `/dev/console`, and uncompressed modules as
//! `/modules/NNN-name.ko`, where name order is dependency order. init makes every other folder.
//! It needs, built in or as modules: the disk and CD drivers, `dm-verity`, `erofs`, `isofs`, `loop`,
//! `efivarfs`, `evdev` and `button` for the power button, and the watchdog drivers.
//! List the likeliest disk drivers first: init stops loading those when its boot disk appears.
//!
//! The root must hold `/usr/bin/init` and these empty folders to mount on: `/dev`, `/proc`, `/sys`,
//! `/run`, `/tmp`, `/var`, `/system/state`, `/opt`, `/etc/cni`, `/etc/kubernetes` and
//! `/usr/libexec/kubernetes`.
//!
//! # Reading an image
//!
//! `Table::read(&mut file, 512)?.get(Role::RootA)` gives the offset and size of slot A.

pub mod block;
mod contents;
mod device;
pub mod erase;
mod error;
pub mod esp;
pub mod iso;
mod layout;
pub mod meta;
mod root_source;
pub mod slots;
mod system_disk;
mod table;
pub mod verity;

pub use contents::Contents;
pub use device::Device;
pub use error::{Error, Result};
pub use layout::{Ids, MIN_DISK_SIZE, Role};
pub use root_source::RootSource;
pub use system_disk::{System, write_image, write_system_disk};
pub use table::{Partition, Table};
pub use verity::Root;
