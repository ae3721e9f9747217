//! Finding the slot or the ISO that holds the root which the kernel arguments name.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use corten_disk::block::{BlockDisk, SYS_BLOCK};
use corten_disk::slots::Slot;
use corten_disk::{Role, Root, RootSource, Table, iso};
use corten_node::paths;
use corten_sys::loop_device;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::console;
use crate::modules::Modules;
use crate::trial::Trial;

/// Set by the boot loader, unless it ran from a CD.
const BOOT_PARTITION: &str = "LoaderDevicePartUUID-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";
/// The entry that it started, which tells the slots apart when both hold the same root.
const BOOT_ENTRY: &str = "LoaderEntrySelected-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";
const POLL: Duration = Duration::from_millis(20);
/// Disks appear one by one. A second choice stands only after the better one had this long to show.
const WAIT_FOR_ANY_DISK: Duration = Duration::from_millis(500);
const WAIT_FOR_BOOT_DISK: Duration = Duration::from_secs(10);
const GIVE_UP: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct BadRoot(pub RootSource);

impl fmt::Display for BadRoot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the root in {} is damaged or does not match the kernel's root hash", self.0)
    }
}

/// What one disk has to offer.
#[derive(Clone, Copy, Default)]
struct Offer {
    booted_from: bool,
    slot: Option<Role>,
    iso: bool,
}

impl Offer {
    fn is_best(&self) -> bool {
        self.booted_from && self.slot.is_some()
    }
}

/// Where the root is, and the block device that starts with its slot image.
pub fn find(root: &Root, modules: &mut Modules, trial: &mut Trial) -> Result<(RootSource, PathBuf)> {
    let boot_partition = loader_variable(BOOT_PARTITION);
    let boot_slot = loader_variable(BOOT_ENTRY).and_then(|entry| Slot::of_entry(&entry));
    let mut start = Instant::now();
    let mut seen: Vec<BlockDisk> = Vec::new();
    let mut offers = Vec::new();
    while start.elapsed() < GIVE_UP {
        for disk in BlockDisk::list(Path::new(SYS_BLOCK))? {
            // A drive that is still starting up does not open, and gets another look.
            if !seen.contains(&disk)
                && let Ok(mut device) = File::open(disk.path())
            {
                let offer = inspect(&mut device, disk.sector_size, root, boot_partition.as_deref(), boot_slot);
                if let Some(slot) = boot_slot.filter(|_| offer.booted_from && !offer.iso) {
                    trial.begin(&disk, slot);
                    // A trial is of this slot, and no copy of the root may stand in for it.
                    if trial.health_timeout().is_some() && offer.slot != Some(slot.role()) {
                        bail!(BadRoot(RootSource::Slot { disk: disk.name, slot: slot.role() }));
                    }
                }
                offers.push(offer);
                seen.push(disk);
            }
        }
        if !offers.iter().any(Offer::is_best) && modules.load_next() {
            start = Instant::now();
            continue;
        }
        let Some(chosen) = choose(&offers, boot_partition.is_some(), start.elapsed()) else {
            thread::sleep(POLL);
            continue;
        };
        match open(&seen[chosen], offers[chosen].slot, root) {
            Ok(found) => return Ok(found),
            Err(error) => console::error(format_args!("passing over {}: {error:#}", seen[chosen].name)),
        }
        offers[chosen] = Offer { booted_from: offers[chosen].booted_from, ..Offer::default() };
    }
    let names: Vec<_> = seen.iter().map(|disk| &disk.name).collect();
    bail!("no disk or CD holds the root {}; looked at {names:?}", root.hash())
}

fn loader_variable(name: &str) -> Option<String> {
    let variable = fs::read(Path::new(paths::EFI_VARIABLES).join(name)).ok()?;
    // Four bytes of attributes, then ASCII in UTF-16.
    let text = variable.get(4..)?.iter().filter(|byte| **byte != 0);
    Some(text.map(|byte| char::from(byte.to_ascii_lowercase())).collect())
}

fn inspect(
    device: &mut File,
    sector_size: u64,
    root: &Root,
    boot_partition: Option<&str>,
    boot_slot: Option<Slot>,
) -> Offer {
    let mut offer = Offer::default();
    if let Ok(table) = Table::read(device, sector_size) {
        offer.booted_from = table.partitions().any(|partition| Some(&*partition.id.to_string()) == boot_partition);
        let first = boot_slot.unwrap_or_default();
        offer.slot = [first.role(), first.other().role()]
            .into_iter()
            .find(|slot| table.get(*slot).is_ok_and(|slot| root.is_at(device, slot.offset)));
    }
    offer.iso = offer.slot.is_none() && iso::is_ours(device).unwrap_or(false);
    offer
}

/// The disk that we booted from, else any disk with the root in a slot, else an ISO.
fn choose(offers: &[Offer], boot_disk_is_named: bool, waited: Duration) -> Option<usize> {
    let first = |wanted: fn(&Offer) -> bool| offers.iter().position(wanted);
    if let Some(best) = first(Offer::is_best) {
        return Some(best);
    }
    if boot_disk_is_named && first(|offer| offer.booted_from).is_none() && waited < WAIT_FOR_BOOT_DISK {
        return None;
    }
    first(|offer| offer.slot.is_some()).or_else(|| first(|offer| offer.iso).filter(|_| waited >= WAIT_FOR_ANY_DISK))
}

fn open(disk: &BlockDisk, slot: Option<Role>, root: &Root) -> Result<(RootSource, PathBuf)> {
    let name = disk.name.clone();
    if let Some(slot) = slot {
        let table = disk.read_table()?;
        disk.publish(&table)?;
        return Ok((RootSource::Slot { disk: name, slot }, disk.partition_path(&table.get(slot)?)));
    }
    fs::create_dir_all(paths::ISO)?;
    // Without the extensions, names come out in lower case however the ISO was made.
    mount(disk.path(), paths::ISO, "iso9660", MountFlags::RDONLY, c"norock,nojoliet").context("mounting the ISO")?;
    let attach = || {
        let mut image = File::open(Path::new(paths::ISO).join(iso::ROOT_IMAGE))?;
        ensure!(root.is_at(&mut image, 0), "it is the ISO of another build");
        loop_device::attach_read_only(&image).context("attaching a loop device")
    };
    let device = attach().inspect_err(|_| {
        let _ = unmount(paths::ISO, UnmountFlags::empty());
    })?;
    Ok((RootSource::Iso { disk: name }, device))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: Offer = Offer { booted_from: false, slot: Some(Role::RootA), iso: false };
    const BOOT_SLOT: Offer = Offer { booted_from: true, ..SLOT };
    const ISO: Offer = Offer { booted_from: false, slot: None, iso: true };

    #[test]
    fn the_boot_disk_wins_at_once() {
        assert_eq!(choose(&[ISO, SLOT, BOOT_SLOT], true, Duration::ZERO), Some(2));
    }

    #[test]
    fn another_disk_waits_for_a_late_boot_disk() {
        assert_eq!(choose(&[SLOT], true, WAIT_FOR_ANY_DISK), None);
        assert_eq!(choose(&[SLOT], true, WAIT_FOR_BOOT_DISK), Some(0));
    }

    #[test]
    fn an_installed_disk_wins_over_the_iso_left_in_the_drive() {
        assert_eq!(choose(&[ISO, SLOT], false, Duration::ZERO), Some(1));
        assert_eq!(choose(&[Offer { booted_from: true, ..ISO }, SLOT], true, Duration::ZERO), Some(1));
    }

    #[test]
    fn the_iso_is_the_last_choice() {
        assert_eq!(choose(&[Offer::default(), ISO], false, Duration::ZERO), None);
        assert_eq!(choose(&[Offer::default(), ISO], false, WAIT_FOR_ANY_DISK), Some(1));
        assert_eq!(choose(&[Offer::default()], false, GIVE_UP), None);
    }
}
