//! A config on trial, in a file of its own in STATE.
//!
//! `config.json` keeps the last good config until the trial is passed. So a revert writes no config, and a release that
//! knows nothing of trials boots the good one. Everything here blocks.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use corten_node::paths;
use serde::{Deserialize, Serialize};

use super::super::history::{History, Outcome};
use super::super::stored::{self, StoredConfig};
use super::ConfigTrial;
use super::verdict::Judge;
use crate::machine_config::digest;
use crate::runtime::Store;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub id: String,
    pub config: Arc<StoredConfig>,
    judge: Judge,
    timeout: Duration,
    /// The digest of the good config. If that changes, the trial is over.
    replaces: Option<String>,
    /// The boot in which this was written.
    boot: String,
    /// Since that boot. `None` if the trial begins with the next.
    deadline: Option<Duration>,
    /// How often the node has gone down while it ran the config.
    interruptions: u32,
}

fn path() -> PathBuf {
    Path::new(paths::STATE).join("config-trial.v1.json")
}

fn boot_id() -> Result<String> {
    std::fs::read_to_string(corten_api::BOOT_ID_PATH).context("reading the boot's id")
}

fn good_digest() -> Result<Option<String>> {
    Ok(stored::good()?.map(|good| digest(good.documents())))
}

impl Record {
    pub fn new(config: Arc<StoredConfig>, judge: Judge, timeout: Duration, begins_now: bool) -> Result<Self> {
        let (id, deadline) =
            (uuid::Uuid::new_v4().to_string(), begins_now.then(|| corten_node::since_boot() + timeout));
        Ok(Self { id, config, judge, timeout, replaces: good_digest()?, boot: boot_id()?, deadline, interruptions: 0 })
    }

    pub fn read() -> Result<Option<Self>> {
        match std::fs::read(path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // serde's own message could quote a key.
            bytes => serde_json::from_slice(&bytes?).ok().context("the record of a config's trial is damaged"),
        }
    }

    pub fn write(&self) -> Result<()> {
        Ok(corten_node::fs::replace(&path(), &serde_json::to_vec(self)?, 0o600, None)?)
    }

    pub fn remove() -> Result<()> {
        stored::remove_durably(&path())
    }

    /// Whether the next boot would run the config.
    pub fn outlives_this_boot(&self) -> bool {
        self.judge.objection_at_boot(self.interruptions + u32::from(self.deadline.is_some())).is_none()
    }

    /// `None` until the boot that it waits for.
    pub fn status(&self) -> Option<ConfigTrial> {
        Some(ConfigTrial::new(self.id.clone(), self.judge.clone(), self.deadline?))
    }

    /// Brings the record up to this boot, or says why the trial has ended.
    fn carry_over(&mut self) -> Result<Option<(Outcome, &'static str)>> {
        let good = good_digest()?;
        if good == Some(digest(self.config.documents())) {
            return Ok(Some((Outcome::Applied, "")));
        } else if good != self.replaces {
            return Ok(Some((Outcome::Replaced, "another config was applied")));
        } else if !self.config.is_readable() {
            return Ok(Some((Outcome::Reverted, "the release that the node then booted cannot read it")));
        }
        let boot = boot_id()?;
        if boot != self.boot {
            self.interruptions += u32::from(self.deadline.is_some());
            if let Some(objection) = self.judge.objection_at_boot(self.interruptions) {
                return Ok(Some((Outcome::Reverted, objection)));
            }
            // After a boot, links and leases take their time too.
            (self.boot, self.deadline) = (boot, Some(corten_node::since_boot() + 2 * self.timeout));
            self.write()?;
        }
        Ok(None)
    }
}

/// Takes up a trial that a boot or an earlier machined left. The good config is in the store, and no controller runs.
pub fn resume(store: &Store) {
    store.register::<ConfigTrial>();
    let resume = || {
        let Some(mut record) = Record::read()? else { return Ok(()) };
        if let Some((outcome, reason)) = record.carry_over()? {
            tracing::warn!("the config that was on trial is {outcome}: {reason}");
            History::update(store, |history| history.conclude(outcome, reason));
            return Record::remove();
        }
        if let Some(status) = record.status() {
            record.config.record_as_active();
            record.config.publish(store)?;
            store.put(ConfigTrial::ID, status);
        }
        Ok(())
    };
    if let Err(error) = resume() {
        tracing::error!("giving up the config that was on trial: {error:#}");
        History::update(store, |history| history.conclude(Outcome::Reverted, &format!("{error:#}")));
        let _ = Record::remove();
    }
}
