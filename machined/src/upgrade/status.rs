//! The ledger and the boot entries, as resources.

use std::sync::Arc;

use corten_api::UPGRADES;
use corten_disk::slots::{Cause, Entries, Kind, Ledger, Slot, State, Upgrade};
use serde::Serialize;

use crate::runtime::{Definition, Resource, Store};

/// One upgrade or rollback. Ids count up.
#[derive(PartialEq, Serialize)]
pub struct UpgradeStatus {
    kind: Kind,
    from: String,
    to: String,
    slot: Slot,
    state: State,
    cause: Option<Cause>,
    reason: String,
    started: String,
    finished: String,
    #[serde(rename = "actorId")]
    actor_id: String,
}

impl Resource for UpgradeStatus {
    const DEFINITION: Definition = Definition::new(UPGRADES.0, UPGRADES.1, "Upgrade").columns(&[
        ("Kind", "{.kind}"),
        ("From", "{.from}"),
        ("To", "{.to}"),
        ("State", "{.state}"),
        ("Started", "{.started}"),
        ("Reason", "{.reason}"),
    ]);
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum SlotState {
    Empty,
    /// Written and verified, and not tried.
    Prepared,
    Trial,
    Good,
    Failed,
}

#[derive(PartialEq, Serialize)]
pub struct BootSlot {
    version: String,
    state: SlotState,
    running: bool,
    /// It boots whenever no trial is due.
    default: bool,
}

impl Resource for BootSlot {
    const DEFINITION: Definition = Definition::new("runtime", "BootSlots.runtime.corten.dev", "BootSlot").columns(&[
        ("Release", "{.version}"),
        ("State", "{.state}"),
        ("Running", "{.running}"),
        ("Default", "{.default}"),
    ]);
}

/// What others may want to wake on. It is absent while META cannot be read.
#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    pub under_way: bool,
    pub on_trial: bool,
    #[serde(skip)]
    pub latest: Option<Upgrade>,
}

impl Activity {
    pub const ID: &str = "current";

    pub fn current(store: &Store) -> Option<Arc<Self>> {
        store.get(Self::ID)
    }

    /// The upgrade or rollback that is about to take the node down.
    pub fn departure(&self) -> Option<&Upgrade> {
        self.latest.as_ref().filter(|_| self.under_way && !self.on_trial)
    }
}

impl Resource for Activity {
    const DEFINITION: Definition =
        Definition::new("runtime", "UpgradeActivities.runtime.corten.dev", "UpgradeActivity")
            .columns(&[("Under Way", "{.underWay}"), ("On Trial", "{.onTrial}")]);
}

/// From the first write until the trial is decided. True while that is not known.
pub fn is_under_way(store: &Store) -> bool {
    Activity::current(store).is_none_or(|activity| activity.under_way)
}

/// Whether the node may yet fall back to the other slot. True while that is not known.
pub fn is_on_trial(store: &Store) -> bool {
    Activity::current(store).is_none_or(|activity| activity.on_trial)
}

pub(super) fn publish(store: &Store, running: Slot, ledger: &Ledger, entries: &Entries) {
    store.replace_all(ledger.upgrades.iter().cloned().map(|upgrade| {
        let Upgrade { number, kind, from, to, slot, state, cause, reason, started, finished, actor_id, .. } = upgrade;
        let status = UpgradeStatus { kind, from, to, slot, state, cause, reason, started, finished, actor_id };
        (format!("{number:04}"), status)
    }));
    for slot in Slot::ALL {
        let recorded = ledger.slots.get(&slot).map(|system| system.version.as_str());
        let version = if slot == running { Some(crate::facts::version()) } else { recorded };
        let last = ledger.upgrades.iter().rfind(|upgrade| upgrade.slot == slot && upgrade.state != State::Failed);
        let state = match last.filter(|upgrade| Some(&*upgrade.to) == version).map(|upgrade| upgrade.state) {
            _ if entries.is_good(slot) => SlotState::Good,
            _ if version.is_none() => SlotState::Empty,
            Some(State::Rebooting | State::Trial) => SlotState::Trial,
            Some(State::FellBack) => SlotState::Failed,
            _ => SlotState::Prepared,
        };
        let (version, default) = (version.unwrap_or_default().to_owned(), entries.preferred() == slot);
        store.put(&slot.to_string(), BootSlot { version, state, running: slot == running, default });
    }
    let on_trial = ledger.open().is_some_and(|upgrade| upgrade.tries(running));
    let latest = ledger.upgrades.last().cloned();
    store.put(Activity::ID, Activity { under_way: ledger.open().is_some(), on_trial, latest });
}
