//! What has become of an open upgrade, judged from the disk alone. No I/O.

use super::entries::Try;
use super::{Cause, Entries, Kind, Slot, State, Upgrade};

/// The boot in which machined finds the upgrade.
pub struct Boot<'a> {
    pub slot: Slot,
    pub id: &'a str,
    /// Whether the hardware watchdog ended the boot before.
    pub after_watchdog_reset: bool,
    /// RFC 3339.
    pub now: &'a str,
}

/// What is left to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Nothing,
    Reboot,
    Judge,
}

pub(super) fn settle(upgrade: &mut Upgrade, entries: &Entries, boot: &Boot<'_>) -> Next {
    let switching = matches!(upgrade.state, State::Rebooting | State::Trial);
    let same_boot = upgrade.boot_id == boot.id;
    let switched = match upgrade.kind {
        Kind::Upgrade => entries.trial == Some(Try::Unused),
        Kind::Rollback => entries.preferred() == upgrade.slot,
    };
    let end = if switching && boot.slot == upgrade.slot {
        if !entries.is_good(boot.slot) {
            return Next::Judge;
        }
        State::Succeeded
    } else if switching && switched && same_boot {
        return Next::Reboot;
    } else if upgrade.state == State::Trial || (switching && was_tried(upgrade, entries) && !same_boot) {
        let (cause, reason) = silent_end(upgrade.state, boot.after_watchdog_reset);
        upgrade.blame(cause, reason);
        State::FellBack
    } else {
        upgrade.reason = match (switching && switched, same_boot) {
            (true, _) => "the machine did not start the other slot; check the firmware's boot order",
            (false, true) => "machined restarted before the switch; try again",
            (false, false) => "the node rebooted or lost power before the switch; try again",
        }
        .to_owned();
        State::Failed
    };
    upgrade.close(end, boot.now);
    Next::Nothing
}

fn was_tried(upgrade: &Upgrade, entries: &Entries) -> bool {
    upgrade.kind == Kind::Upgrade && entries.trial == Some(Try::Spent)
}

/// All that can be said of a trial that left no word.
fn silent_end(reached: State, after_watchdog_reset: bool) -> (Cause, &'static str) {
    match (after_watchdog_reset, reached) {
        (true, _) => (Cause::Watchdog, "the new system hung, and the hardware watchdog reset the machine"),
        (false, State::Trial) => (
            Cause::Interrupted,
            "the machine restarted during the trial without warning: a kernel panic, a reset or a power cut",
        ),
        (false, _) => (
            Cause::KernelFailed,
            "the new kernel never reached the system disk: it panicked, found no disk, or the power was cut",
        ),
    }
}
