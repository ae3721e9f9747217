//! Kernel arguments beyond the image's own: an add-on beside each slot's UKI.
//!
//! The stub finds add-ons by the UKI's path. So new arguments get their one try with a copy of the running
//! UKI, and the slot's own add-on changes only once they have passed it.

use std::io::{self, Read, Write};

use super::entries::{self, ARGUMENTS_TRIAL, Try};
use super::{Slots, addon};
use crate::device::Window;
use crate::{Device, Error, Result, Role, esp};

const FOLDER: &str = "EFI/corten";
const TRIAL_UKI: &str = "EFI/corten/try.efi";
const ADDON: &str = "arguments.addon.efi";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arguments {
    /// What the running slot boots with when nothing is on trial.
    pub proven: String,
    pub candidate: Option<Candidate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Without the mark.
    pub arguments: String,
    /// Whether the boot loader has started it.
    pub was_tried: bool,
}

fn addon_folder(uki: &str) -> String {
    format!("{uki}.extra.d")
}

impl<D: Device> Slots<D> {
    pub fn arguments(&mut self) -> Result<Arguments> {
        let proven = self.read_addon(&entries::uki_path(self.running))?.unwrap_or_default();
        let names = self.trial_names()?;
        let state =
            names.iter().filter(|name| name.starts_with(ARGUMENTS_TRIAL)).find_map(|it| entries::trial_state(it));
        let candidate = state.zip(self.read_addon(TRIAL_UKI)?).map(|(state, marked)| Candidate {
            arguments: marked.split_once(' ').unwrap_or_default().1.to_owned(),
            was_tried: state == Try::Spent,
        });
        Ok(Arguments { proven, candidate })
    }

    /// Gives them one try at the next boot, which can tell by the word `mark`. No upgrade may be under way.
    pub fn try_arguments(&mut self, mark: &str, arguments: &str) -> Result<()> {
        self.withdraw_trial()?;
        let uki = self.uki(self.running)?;
        // Always anew: after a cut, FAT may have some of the old copy's clusters down as free.
        self.write_esp(|root| root.create_file(TRIAL_UKI)?.truncate())?;
        self.write_esp(|root| esp::write_file(root, TRIAL_UKI, &uki))?;
        // A truncated UKI would stop in the firmware, with no second boot to fall back in.
        if self.read_file(TRIAL_UKI)? != Some(uki) {
            return Err(Error::Mismatch("the copy of the kernel"));
        }
        self.write_addon(TRIAL_UKI, &format!("{mark} {arguments}"))?;
        let path = format!("{}/{ARGUMENTS_TRIAL}{}+1.conf", entries::FOLDER, entries::letter(self.running));
        self.add_trial(&path, &format!("title Corten, with new kernel arguments\nsort-key 0\nefi /{TRIAL_UKI}\n"))
    }

    /// Makes these the running slot's arguments, and ends any trial. They must be shorter than a sector.
    pub fn settle_arguments(&mut self, arguments: &str) -> Result<()> {
        self.write_addon(&entries::uki_path(self.running), arguments)?;
        self.withdraw_trial()
    }

    /// A new release starts with what the running one has proven.
    pub(super) fn pass_arguments_to_idle(&mut self) -> Result<()> {
        let proven = self.arguments()?.proven;
        self.write_addon(&entries::uki_path(self.idle()), &proven)
    }

    fn read_file(&mut self, path: &str) -> Result<Option<Vec<u8>>> {
        self.read_esp(|root| match root.open_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => {
                let mut content = Vec::new();
                file?.read_to_end(&mut content).map(|_| Some(content))
            }
        })
    }

    fn read_addon(&mut self, uki: &str) -> Result<Option<String>> {
        let folder = addon_folder(uki);
        // A cut can leave the name on an entry that is no folder.
        if !self.listing()?.contains(&(folder.clone(), true)) {
            return Ok(None);
        }
        Ok(self.read_file(&format!("{folder}/{ADDON}"))?.map(|file| addon::arguments(&file)))
    }

    /// Each path in [`FOLDER`], and whether it is a folder.
    fn listing(&mut self) -> Result<Vec<(String, bool)>> {
        self.read_esp(|root| {
            let entries = root.open_dir(FOLDER)?.iter();
            entries.map(|entry| entry.map(|it| (format!("{FOLDER}/{}", it.file_name()), it.is_dir()))).collect()
        })
    }

    fn unused_name(&mut self) -> Result<String> {
        let taken = self.listing()?;
        let is_free = |name: &String| taken.iter().all(|(path, _)| !path.ends_with(name));
        Ok((0..=taken.len()).map(|number| format!("NEW{number}")).find(is_free).unwrap_or_default())
    }

    fn write_addon(&mut self, uki: &str, arguments: &str) -> Result<()> {
        let (folder, file) = (addon_folder(uki), addon::build(arguments)?);
        match self.read_addon(uki)? {
            current if current.as_deref().unwrap_or_default() == arguments => Ok(()),
            Some(_) => self.write_esp(|root| root.open_file(&format!("{folder}/{ADDON}"))?.write_all(&file)),
            None => self.create_addon(&folder, &file),
        }
    }

    /// The folder gets its name only when it is whole. What a cut leaves is not removed: its clusters may
    /// belong to another file by now.
    fn create_addon(&mut self, folder: &str, file: &[u8]) -> Result<()> {
        if self.listing()?.iter().any(|(path, _)| path == folder) {
            let aside = format!("{FOLDER}/{}", self.unused_name()?);
            self.write_esp(|root| root.rename(folder, root, &aside))?;
        }
        let name = self.unused_name()?;
        let staged = format!("{FOLDER}/{name}");
        self.write_esp(|root| root.create_dir(&staged).map(drop))?;
        esp::repair_new_folder(&mut Window::new(&mut self.disk, &self.table.get(Role::Efi)?), &name)?;
        self.write_esp(|root| esp::write_file(root, &format!("{staged}/{ADDON}"), file))?;
        self.write_esp(|root| root.rename(&staged, root, folder))
    }
}
