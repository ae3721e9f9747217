//! The two boot slots: writing the idle one, giving it one try, blessing it and going back.
//!
//! Every method may be cut short at any write. The entry and the files of the running slot stay as they
//! are throughout, and [`Slots::settle`] makes the record true again.

mod addon;
mod arguments;
pub(crate) mod entries;
mod ledger;
mod settle;

use std::fmt;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::arguments::{Arguments, Candidate};
pub use self::entries::Entries;
pub use self::ledger::{Cause, Installed, Kind, Ledger, State, Upgrade};
pub use self::settle::{Boot, Next};
use crate::device::Window;
use crate::layout::MIB;
use crate::{Device, Error, Result, Role, Root, Table, esp, meta};

/// Unsynced data is kept below this, so that writing a slot neither fills memory nor stalls etcd.
const WRITE_BURST: u64 = 16 * MIB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Slot {
    #[default]
    A,
    B,
}

impl Slot {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub fn of(role: Role) -> Option<Self> {
        Self::ALL.into_iter().find(|slot| slot.role() == role)
    }

    pub fn role(self) -> Role {
        Role::SLOTS[self as usize]
    }

    pub fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// A system disk, as the system in one of its slots sees it.
pub struct Slots<D> {
    disk: D,
    table: Table,
    running: Slot,
}

impl<D: Device> Slots<D> {
    pub fn new(disk: D, table: Table, running: Slot) -> Self {
        Self { disk, table, running }
    }

    pub fn running(&self) -> Slot {
        self.running
    }

    pub fn idle(&self) -> Slot {
        self.running.other()
    }

    pub fn ledger(&mut self) -> Result<Ledger> {
        Ledger::decode(&meta::read(&mut self.disk, &self.table.get(Role::Meta)?)?)
    }

    /// Writes the ledger if `change` changes it.
    pub fn record<T>(&mut self, change: impl FnOnce(&mut Ledger) -> T) -> Result<T> {
        let before = self.ledger()?;
        let mut ledger = before.clone();
        let result = change(&mut ledger);
        if ledger != before {
            meta::write(&mut self.disk, &self.table.get(Role::Meta)?, &serde_json::to_vec(&ledger)?)?;
        }
        Ok(result)
    }

    /// Changes the upgrade that has not ended, if there is one.
    pub fn amend(&mut self, change: impl FnOnce(&mut Upgrade)) -> Result<()> {
        self.record(|ledger| ledger.open_mut().map(change)).map(drop)
    }

    pub fn entries(&mut self) -> Result<Entries> {
        let trial = self.trial_names()?.iter().filter_map(|name| entries::trial_state(name)).min();
        self.read_esp(|root| {
            let mut found = Entries { trial, ..Entries::default() };
            for slot in Slot::ALL {
                let text = io::read_to_string(root.open_file(&entries::standing_path(slot))?)?;
                found.generations[slot as usize] = entries::generation(&text);
            }
            Ok(found)
        })
    }

    pub fn uki(&mut self, slot: Slot) -> Result<Vec<u8>> {
        self.read_esp(|root| {
            let mut uki = Vec::new();
            root.open_file(&entries::uki_path(slot))?.read_to_end(&mut uki)?;
            Ok(uki)
        })
    }

    pub fn uki_sha256(&mut self, slot: Slot) -> Result<String> {
        Ok(hex::encode(Sha256::digest(self.uki(slot)?)))
    }

    /// Checks every byte of the idle slot and of its UKI.
    pub fn verify_idle(&mut self, system: &Installed) -> Result<()> {
        let (root, offset) = (system.root.parse::<Root>()?, self.table.get(self.idle().role())?.offset);
        if !root.is_at(&mut self.disk, offset) {
            return Err(Error::Mismatch("the root image"));
        }
        if self.uki_sha256(self.idle())? != system.uki_sha256 {
            return Err(Error::Mismatch("the kernel"));
        }
        root.verify(&mut self.disk, offset)
    }

    /// Refuses, before anything is written, a system that the idle slot cannot take.
    pub fn check_room(&mut self, root: &Root, uki_size: u64) -> Result<()> {
        if !self.entries()?.is_good(self.running) {
            return Err(Error::RunningSlotUnproven);
        }
        let slot = self.table.get(self.idle().role())?.size;
        if root.image_size() > slot {
            return Err(Error::RootTooLarge { size: root.image_size(), slot });
        }
        let path = entries::uki_path(self.idle());
        let replaced = self.read_esp(|root| root.open_file(&path)?.seek(SeekFrom::End(0)))?;
        let free = esp::free_space(Window::new(&mut self.disk, &self.table.get(Role::Efi)?))? + replaced;
        if uki_size + MIB > free { Err(Error::UkiTooLarge { size: uki_size, free }) } else { Ok(()) }
    }

    /// Makes the idle slot hold `system`, and tells whether that took writing it. What boots next is
    /// still the running slot.
    pub fn write_idle(&mut self, system: &Installed, uki: &[u8], image: impl Read) -> Result<bool> {
        let (idle, root) = (self.idle(), system.root.parse::<Root>()?);
        self.check_room(&root, uki.len() as u64)?;
        // Reading right is not enough: after a cut, FAT may have a file's last cluster down as free.
        let is_there = self.ledger()?.slots.get(&idle) == Some(system) && self.verify_idle(system).is_ok();
        if !is_there {
            self.retire_idle()?;
            self.record(|ledger| ledger.slots.remove(&idle))?;
            self.write_root(&root, image)?;
            // The old clusters are let go for good before any is taken: none can end up in two files.
            let path = entries::uki_path(idle);
            self.write_esp(|root| root.open_file(&path)?.truncate())?;
            self.write_esp(|root| esp::write_file(root, &path, uki))?;
            self.verify_idle(system)?;
            self.record(|ledger| ledger.slots.insert(idle, system.clone()))?;
        }
        Ok(!is_there)
    }

    /// Gives the idle slot, which [`Self::write_idle`] has filled, one try at the next boot.
    pub fn switch(&mut self) -> Result<()> {
        let idle = self.idle();
        self.retire_idle()?;
        self.pass_arguments_to_idle()?;
        self.amend(|upgrade| upgrade.state = State::Rebooting)?;
        self.add_trial(&entries::trial_path(idle), &entries::trial_text(idle))
    }

    /// For init: if this boot is an upgrade's try, notes that it got this far and returns the upgrade.
    pub fn begin_trial(&mut self) -> Result<Option<Upgrade>> {
        let running = self.running;
        self.record(|ledger| {
            let upgrade = ledger.open_mut().filter(|upgrade| upgrade.tries(running))?;
            // Firmware that cannot count boots the slot again, and that is a new try.
            (upgrade.state, upgrade.cause, upgrade.reason) = (State::Trial, None, String::new());
            Some(upgrade.clone())
        })
    }

    /// Ends the running slot's trial: from now on it boots, and never falls back. A trial that was
    /// given up in the meantime stays so.
    pub fn bless(&mut self, now: &str) -> Result<()> {
        if self.ledger()?.open().is_some_and(|upgrade| upgrade.cause.is_some()) {
            return Ok(());
        }
        self.prefer(self.running)?;
        self.amend(|upgrade| upgrade.close(State::Succeeded, now))
    }

    /// Makes the idle slot, which must be good, the one that boots.
    pub fn roll_back(&mut self, record: Upgrade) -> Result<()> {
        let slot = self.idle();
        if !self.entries()?.is_good(slot) {
            return Err(Error::IdleSlotUnproven);
        }
        self.withdraw_trial()?;
        self.record(|ledger| ledger.add(Upgrade { kind: Kind::Rollback, slot, state: State::Rebooting, ..record }))?;
        self.prefer(slot)
    }

    /// Takes back a switch or a rollback that this boot made, or began to make.
    pub fn stay(&mut self) -> Result<()> {
        self.withdraw_trial()?;
        if self.entries()?.preferred() == self.running { Ok(()) } else { self.prefer(self.running) }
    }

    /// Closes an upgrade that has ended without saying so. Call it when machined starts.
    pub fn settle(&mut self, boot: &Boot<'_>) -> Result<Next> {
        let found = self.entries()?;
        let next = self.record(|ledger| ledger.open_mut().map(|upgrade| settle::settle(upgrade, &found, boot)))?;
        let next = next.unwrap_or(Next::Nothing);
        // A try that nobody waits for any more must not come as a surprise at a later boot.
        if next == Next::Nothing && found.trial == Some(entries::Try::Unused) {
            self.withdraw_trial()?;
        }
        Ok(next)
    }

    fn write_root(&mut self, root: &Root, image: impl Read) -> Result<()> {
        let mut image = image.take(root.image_size());
        self.disk.seek(SeekFrom::Start(self.table.get(self.idle().role())?.offset))?;
        while io::copy(&mut BufReader::with_capacity(1 << 20, image.by_ref().take(WRITE_BURST)), &mut self.disk)? > 0 {
            self.disk.sync()?;
        }
        Ok(())
    }

    /// Leaves no entry that boots the idle slot.
    fn retire_idle(&mut self) -> Result<()> {
        let found = self.entries()?;
        if !found.is_good(self.running) {
            return Err(Error::RunningSlotUnproven);
        }
        self.withdraw_trial()?;
        if found.is_good(self.idle()) { self.set_generation(self.idle(), None) } else { Ok(()) }
    }

    fn trial_names(&mut self) -> Result<Vec<String>> {
        let mut names: Vec<_> =
            self.read_esp(|root| root.open_dir(entries::FOLDER)?.iter().map(|entry| Ok(entry?.file_name())).collect())?;
        names.retain(|name| entries::is_trial(name));
        Ok(names)
    }

    fn add_trial(&mut self, path: &str, text: &str) -> Result<()> {
        // Under its final name, a torn entry could show what its cluster held before: the other slot's trial.
        self.write_esp(|root| esp::write_file(root, entries::STAGED_TRIAL, text.as_bytes()))?;
        self.write_esp(|root| root.rename(entries::STAGED_TRIAL, root, path))
    }

    fn withdraw_trial(&mut self) -> Result<()> {
        for name in self.trial_names()? {
            self.write_esp(|root| root.open_dir(entries::FOLDER)?.remove(&name))?;
        }
        Ok(())
    }

    fn prefer(&mut self, slot: Slot) -> Result<()> {
        let generation = self.entries()?.next_generation();
        self.set_generation(slot, Some(generation))
    }

    fn set_generation(&mut self, slot: Slot, generation: Option<u64>) -> Result<()> {
        let text = entries::standing_text(slot, generation);
        self.write_esp(|root| root.open_file(&entries::standing_path(slot))?.write_all(&text))
    }

    fn read_esp<T>(&mut self, work: impl FnOnce(&esp::Folder<'_, Window<'_, D>>) -> io::Result<T>) -> Result<T> {
        Ok(esp::with_root(Window::new(&mut self.disk, &self.table.get(Role::Efi)?), work)?)
    }

    fn write_esp(&mut self, work: impl FnOnce(&esp::Folder<'_, Window<'_, D>>) -> io::Result<()>) -> Result<()> {
        self.read_esp(work)?;
        Ok(self.disk.sync()?)
    }
}
