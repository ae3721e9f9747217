//! The one try of a new slot, or of new kernel arguments.
//! init notes how far it got and why it ended, since machined may never run.
//!
//! The boot loader has already spent the try, so any reboot before the blessing falls back.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use corten_disk::block::BlockDisk;
use corten_disk::slots::{Cause, Slot, Slots};
use corten_node::cmdline;

use crate::console;

/// Does nothing on any other boot.
#[derive(Default)]
pub struct Trial(Option<Started>);

struct Started {
    disk: BlockDisk,
    slot: Slot,
    health_timeout: Duration,
}

fn open(disk: &BlockDisk, slot: Slot) -> Result<Slots<File>> {
    let table = disk.read_table()?;
    Ok(Slots::new(File::options().read(true).write(true).open(disk.path())?, table, slot))
}

impl Trial {
    /// Finds out whether a boot of this slot is a trial.
    pub fn begin(&mut self, disk: &BlockDisk, slot: Slot) {
        match open(disk, slot).and_then(|mut slots| Ok(slots.begin_trial()?)) {
            Ok(None) if cmdline::is_on_trial() => {
                console::info(format_args!("new kernel arguments are on trial"));
                self.0 = Some(Started { disk: disk.clone(), slot, health_timeout: cmdline::TRIAL_TIMEOUT });
            }
            Ok(None) => {}
            Ok(Some(upgrade)) => {
                console::info(format_args!("{} in slot {slot} is on trial", upgrade.to));
                let health_timeout = Duration::from_secs(upgrade.health_timeout_seconds.into());
                self.0 = Some(Started { disk: disk.clone(), slot, health_timeout });
            }
            Err(error) => console::error(format_args!("cannot tell whether this boot is a trial: {error:#}")),
        }
    }

    /// `None` when there is no trial.
    pub fn health_timeout(&self) -> Option<Duration> {
        self.0.as_ref().map(|started| started.health_timeout)
    }

    pub fn pass(&mut self) {
        self.0 = None;
    }

    /// Records the reason, unless machined has given one. Tells whether there was a trial to fail.
    pub fn fail(&mut self, cause: Cause, reason: &str) -> bool {
        let Some(Started { disk, slot, .. }) = self.0.take() else { return false };
        console::error(format_args!("the trial is over, and what ran before boots next: {reason}"));
        if let Err(error) = open(&disk, slot).and_then(|mut slots| Ok(slots.amend(|it| it.blame(cause, reason))?)) {
            console::error(format_args!("recording that: {error:#}"));
        }
        true
    }
}
