//! The boot loader's entries, as text and names. No I/O.
//!
//! Each slot has a *standing* entry that is one sector long and is only ever overwritten in place, so
//! changing it is atomic and touches nothing of FAT's own. It is blank until the slot has proved itself,
//! and then carries a generation: the higher one boots. A *trial* entry sorts before both while it has
//! its one try, and after both once systemd-boot has renamed it.

use super::Slot;

pub(crate) const FOLDER: &str = "loader/entries";
const SECTOR: usize = 512;
/// Also how the short name of a trial entry begins, which is all that a torn write may leave of it.
const TRIAL: &str = "try-";
/// Of the entry that tries new kernel arguments on the running slot.
pub(super) const ARGUMENTS_TRIAL: &str = "try-arguments-";
pub(super) const STAGED_TRIAL: &str = "loader/entries/try-new";

/// What the entries say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entries {
    pub(super) generations: [Option<u64>; 2],
    /// Whether there is a trial entry, and whether it still has its try.
    pub(super) trial: Option<Try>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Try {
    Unused,
    Spent,
}

impl Entries {
    /// Whether the slot holds a system that was installed or passed its trial.
    pub fn is_good(&self, slot: Slot) -> bool {
        self.generations[slot as usize].is_some()
    }

    /// The slot that boots when there is no trial.
    pub fn preferred(&self) -> Slot {
        if self.generations[Slot::B as usize] > self.generations[Slot::A as usize] { Slot::B } else { Slot::A }
    }

    pub(super) fn next_generation(&self) -> u64 {
        self.generations.into_iter().flatten().max().map_or(1, |highest| highest + 1)
    }
}

pub(super) fn letter(slot: Slot) -> char {
    match slot {
        Slot::A => 'a',
        Slot::B => 'b',
    }
}

/// Not in `EFI/Linux`, where systemd-boot would make an entry of it by itself.
pub(crate) fn uki_path(slot: Slot) -> String {
    format!("EFI/corten/{}.efi", letter(slot))
}

pub(crate) fn standing_path(slot: Slot) -> String {
    format!("{FOLDER}/{}.conf", letter(slot))
}

/// With no generation it names nothing to boot, and systemd-boot passes over it.
pub(crate) fn standing_text(slot: Slot, generation: Option<u64>) -> Vec<u8> {
    let text = |number| format!("title Corten, slot {slot}\nsort-key 1\nversion {number}\nefi /{}\n", uki_path(slot));
    let mut text = generation.map(text).unwrap_or_default().into_bytes();
    text.resize(SECTOR, b'\n');
    text
}

pub(super) fn generation(standing_text: &str) -> Option<u64> {
    standing_text.lines().find_map(|line| line.strip_prefix("version ")?.parse().ok())
}

pub(super) fn trial_path(slot: Slot) -> String {
    format!("{FOLDER}/{TRIAL}{}+1.conf", letter(slot))
}

pub(super) fn trial_text(slot: Slot) -> String {
    format!("title Corten, slot {slot} on trial\nsort-key 0\nefi /{}\n", uki_path(slot))
}

/// Whether the file is a trial entry, or what a power cut left of one.
pub(super) fn is_trial(name: &str) -> bool {
    name.to_ascii_lowercase().starts_with(TRIAL)
}

pub(super) fn trial_state(name: &str) -> Option<Try> {
    let (_, counter) = name.strip_prefix(TRIAL)?.strip_suffix(".conf")?.split_once('+')?;
    Some(if counter.starts_with('0') { Try::Spent } else { Try::Unused })
}

impl Slot {
    /// The slot of the entry that systemd-boot names in `LoaderEntrySelected`.
    pub fn of_entry(id: &str) -> Option<Self> {
        let name = id.strip_prefix(ARGUMENTS_TRIAL).or(id.strip_prefix(TRIAL)).unwrap_or(id).strip_suffix(".conf")?;
        Self::ALL.into_iter().find(|slot| name.chars().eq([letter(*slot)]))
    }
}
