//! What META records: the system in each slot, and the latest upgrades.
//!
//! Two releases share it during an upgrade, so a later one may add keys and causes but change none.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Slot;
use crate::{Error, Result};

const FORMAT: u32 = 1;
const KEPT_UPGRADES: usize = 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    /// Only slots that were read back in full. A first install is entered by its first upgrade.
    pub slots: BTreeMap<Slot, Installed>,
    /// Oldest first.
    pub upgrades: Vec<Upgrade>,
    /// What a later release keeps in META survives a rewrite by this one.
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

/// The system in a slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Installed {
    pub version: String,
    pub etcd_version: String,
    /// The text form of a [`crate::Root`].
    pub root: String,
    pub uki_sha256: String,
}

/// One upgrade or rollback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    pub number: u32,
    pub kind: Kind,
    pub from: String,
    pub to: String,
    /// The slot that it goes to.
    pub slot: Slot,
    pub state: State,
    pub cause: Option<Cause>,
    pub reason: String,
    /// RFC 3339, like `finished`.
    pub started: String,
    pub finished: String,
    /// Tags its events.
    pub actor_id: String,
    /// The boot in which it began.
    pub boot_id: String,
    /// What held before, and must hold again within `health_timeout_seconds` of the trial's boot.
    pub health: BTreeSet<String>,
    pub health_timeout_seconds: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    #[default]
    Upgrade,
    Rollback,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    #[default]
    Writing,
    /// The slot is written, and no more was asked for.
    Prepared,
    Draining,
    Rebooting,
    /// The new slot's init has started.
    Trial,
    Succeeded,
    /// The new slot had its try, and the old one runs again.
    FellBack,
    /// The node never left its slot.
    Failed,
}

/// Why a trial ended on the old slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    KernelFailed,
    Watchdog,
    BadRoot,
    InitFailed,
    MachinedCrashed,
    MachinedHung,
    Unhealthy,
    /// Somebody rebooted the node, shut it down or rolled it back.
    Requested,
    Interrupted,
    #[serde(other)]
    Unknown,
}

impl Upgrade {
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Writing | State::Draining | State::Rebooting | State::Trial)
    }

    /// Whether a boot of `slot` is this upgrade's try.
    pub fn tries(&self, slot: Slot) -> bool {
        self.kind == Kind::Upgrade && self.slot == slot && matches!(self.state, State::Rebooting | State::Trial)
    }

    /// The first cause stands: later ones follow from it.
    pub fn blame(&mut self, cause: Cause, reason: &str) {
        if self.cause.is_none() {
            (self.cause, self.reason) = (Some(cause), reason.to_owned());
        }
    }

    pub fn close(&mut self, state: State, now: &str) {
        (self.state, self.finished) = (state, now.to_owned());
        if state == State::Succeeded {
            (self.cause, self.reason) = (None, String::new());
        }
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self { format: FORMAT, slots: BTreeMap::new(), upgrades: Vec::new(), unknown: serde_json::Map::new() }
    }
}

impl Ledger {
    pub(super) fn decode(content: &[u8]) -> Result<Self> {
        let ledger: Self = if content.is_empty() { Self::default() } else { serde_json::from_slice(content)? };
        if ledger.format == FORMAT { Ok(ledger) } else { Err(Error::MetaVersion(ledger.format)) }
    }

    /// The upgrade that has not ended.
    pub fn open(&self) -> Option<&Upgrade> {
        self.upgrades.last().filter(|upgrade| upgrade.is_open())
    }

    pub fn open_mut(&mut self) -> Option<&mut Upgrade> {
        self.upgrades.last_mut().filter(|upgrade| upgrade.is_open())
    }

    /// Numbers the upgrade and adds it.
    pub fn add(&mut self, upgrade: Upgrade) {
        let number = self.upgrades.last().map_or(1, |last| last.number + 1);
        self.upgrades.push(Upgrade { number, ..upgrade });
        self.upgrades.drain(..self.upgrades.len().saturating_sub(KEPT_UPGRADES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_is_bounded_and_keeps_counting() {
        let mut ledger = Ledger::default();
        (0..100).for_each(|_| ledger.add(Upgrade::default()));
        assert!(ledger.upgrades.iter().map(|upgrade| upgrade.number).eq(81..=100));
    }

    #[test]
    fn a_later_release_may_add_keys_and_causes_but_not_change_the_format() {
        let later = r#"{"format": 1, "slots": {}, "keys": [1], "upgrades": [{"number": 1, "kind": "upgrade",
            "from": "1", "to": "2", "slot": "B", "state": "trial", "cause": "novel", "reason": "why", "started": "",
            "finished": "", "actorId": "", "bootId": "", "health": [], "healthTimeoutSeconds": 9, "more": 1}]}"#;
        let ledger = Ledger::decode(later.as_bytes()).unwrap();
        assert_eq!(ledger.open().unwrap().cause, Some(Cause::Unknown));
        assert_eq!(serde_json::to_value(ledger).unwrap()["keys"][0], 1);
        let format_2 = later.replace(r#""format": 1"#, r#""format": 2"#);
        assert!(matches!(Ledger::decode(format_2.as_bytes()), Err(Error::MetaVersion(2))));
    }
}
