//! Confirm or revert: a config that can cut off the API is on trial until the node is known to be within reach.

mod probe;
mod record;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use corten_api::Arrival;
use corten_config::Review;
use corten_node::init_request::PowerAction;
use corten_node::since_boot;
pub use probe::baseline;
pub use record::{Record, resume};
use serde::Serialize;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
pub use verdict::Judge;
use verdict::{Evidence, Verdict, proves_access};

use super::history::{History, Outcome, Revision};
use super::{Applier, PowerOperation, stored};
use crate::machine_config::MachineConfig;
use crate::runtime::{Definition, Resource, Store};

const ROUND: Duration = Duration::from_secs(1);
/// How long a confirmation that comes before the change has taken effect is held.
const EFFECT_PATIENCE: Duration = Duration::from_secs(5);

/// Exists while the node runs a config that is on trial.
#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigTrial {
    id: String,
    judge: Judge,
    /// Since the boot, like the next.
    deadline: Duration,
    in_effect_since: Option<Duration>,
    /// The client has the reply to its apply, so the network may change.
    pub is_acknowledged: bool,
    is_confirmed: bool,
}

impl Resource for ConfigTrial {
    const DEFINITION: Definition = Definition::new("config", "ConfigTrials.config.corten.dev", "ConfigTrial");
}

impl ConfigTrial {
    pub const ID: &str = "current";

    fn new(id: String, judge: Judge, deadline: Duration) -> Self {
        Self { id, judge, deadline, in_effect_since: None, is_acknowledged: false, is_confirmed: false }
    }

    pub fn current(store: &Store) -> Option<Arc<Self>> {
        store.get(Self::ID)
    }

    fn named(store: &Store, id: &str) -> Option<Arc<Self>> {
        Self::current(store).filter(|trial| trial.id == id)
    }

    fn update(store: &Store, id: &str, change: impl FnOnce(&mut Self)) {
        if let Some(mut trial) = Self::named(store, id).map(Arc::unwrap_or_clone) {
            change(&mut trial);
            store.put(Self::ID, trial);
        }
    }

    /// Waits, for at most `limit`, until the trial is over or `is_so`.
    async fn wait(store: &Store, id: &str, limit: Duration, is_so: fn(&Self) -> bool) {
        let check = |store: &Store| Self::named(store, id).is_none_or(|trial| is_so(&trial)).then_some(());
        let _ = timeout(limit, store.wait_for::<Self, _>(check)).await;
    }

    /// Takes note of an authenticated call, which stands in for the confirmation of a client that cannot give one.
    pub fn hear(store: &Store, arrival: Arrival) {
        if let Some(trial) = Self::current(store)
            && matches!(trial.judge, Judge::Evidence(_))
            && proves_access(arrival, trial.in_effect_since)
        {
            Self::update(store, &trial.id, |trial| trial.is_confirmed = true);
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfirmError {
    #[error("the config is not in effect yet, or the connection is from before it")]
    TooEarly,
    #[error("no such config is on trial on this node; see `osctl config-history list`")]
    Unknown,
    #[error("the config was {0}: {1}")]
    Gone(Outcome, String),
}

impl Applier {
    /// Sees the current trial, if there is one, to its end. Its config has been published.
    pub(super) fn watch_trial(&self) {
        let Some(trial) = ConfigTrial::current(&self.store) else { return };
        let applier = self.clone();
        tokio::spawn(async move {
            let (store, id) = (&applier.store, &trial.id);
            let mut is_in_effect = false;
            while ConfigTrial::named(store, id).is_some() {
                if !is_in_effect && applier.gatekeepers.settle().await {
                    is_in_effect = true;
                    ConfigTrial::update(store, id, |trial| trial.in_effect_since = Some(since_boot()));
                }
                let evidence = match is_in_effect {
                    true => applier.gather(&trial.judge).await,
                    false => Evidence::Against("it did not take effect in time".to_owned()),
                };
                let turn = applier.one_at_a_time.lock().await;
                let judged = applier.judge(id, evidence).await;
                drop(turn);
                if let Err(error) = &judged {
                    tracing::error!("ending a config's trial: {error:#}");
                    tokio::time::sleep(ROUND).await;
                }
                ConfigTrial::wait(store, id, ROUND, |trial| trial.is_confirmed).await;
            }
        });
    }

    async fn gather(&self, judge: &Judge) -> Evidence {
        let (Judge::Evidence(baseline), Some(active)) = (judge, MachineConfig::active(&self.store)) else {
            return Evidence::NotGathered;
        };
        let addresses: Vec<_> = baseline.witnesses.iter().map(|(address, _)| *address).collect();
        match probe::ask(&addresses).await {
            Ok(answers) => baseline.weigh(&answers, |from| active.config.firewall.drops_tcp(from, corten_api::PORT)),
            Err(error) => Evidence::Against(format!("the node could not probe its network: {error:#}")),
        }
    }

    /// Ends a trial that a call has confirmed. The caller holds the turn.
    pub(super) async fn keep_if_confirmed(&self) -> anyhow::Result<()> {
        match ConfigTrial::current(&self.store).filter(|trial| trial.is_confirmed) {
            Some(trial) => self.judge(&trial.id, Evidence::NotGathered).await,
            None => Ok(()),
        }
    }

    /// Carries out the verdict, if one is due. The caller holds the turn.
    async fn judge(&self, id: &str, evidence: Evidence) -> anyhow::Result<()> {
        let Some(trial) = ConfigTrial::named(&self.store, id) else { return Ok(()) };
        // STATE is about to be unmounted or erased. If it stays, the next boot goes on.
        if PowerOperation::current(&self.store).is_some_and(|operation| operation.reset.is_some()) {
            self.store.remove::<ConfigTrial>(ConfigTrial::ID);
            return Ok(());
        }
        let store = self.store.clone();
        match trial.judge.verdict(trial.is_confirmed, evidence, since_boot(), trial.deadline) {
            Verdict::Wait => return Ok(()),
            Verdict::Keep(reason) => spawn_blocking(move || keep(&store, reason)).await??,
            Verdict::Revert(reason) => {
                if spawn_blocking(move || revert(&store, &reason)).await?? {
                    self.power.begin(PowerAction::Reboot, false);
                }
            }
        }
        self.store.remove::<ConfigTrial>(ConfigTrial::ID);
        Ok(())
    }

    /// `id` is empty for whichever config is on trial.
    pub async fn confirm(&self, id: &str, arrival: Arrival) -> Result<(), ConfirmError> {
        let store = &self.store;
        let current = ConfigTrial::current(store).filter(|trial| id.is_empty() || trial.id == id);
        let id = current.as_ref().map_or(id, |trial| &trial.id);
        ConfigTrial::update(store, id, |trial| trial.is_acknowledged = true);
        ConfigTrial::wait(store, id, EFFECT_PATIENCE, |trial| trial.in_effect_since.is_some()).await;
        if let Some(trial) = ConfigTrial::named(store, id) {
            if !proves_access(arrival, trial.in_effect_since) {
                return Err(ConfirmError::TooEarly);
            }
            ConfigTrial::update(store, id, |trial| trial.is_confirmed = true);
            ConfigTrial::wait(store, id, EFFECT_PATIENCE, |_| false).await;
        }
        let revision = Revision::all(store).into_iter().find(|revision| revision.trial.as_deref() == Some(id));
        let revision = revision.ok_or(ConfirmError::Unknown)?;
        match revision.outcome {
            Outcome::Applied => Ok(()),
            Outcome::Staged | Outcome::OnTrial => Err(ConfirmError::TooEarly),
            outcome => Err(ConfirmError::Gone(outcome, revision.reason.clone())),
        }
    }
}

fn keep(store: &Store, reason: &str) -> anyhow::Result<()> {
    if let Some(record) = Record::read()? {
        record.config.save()?;
        Record::remove()?;
    }
    tracing::info!("the config on trial stays: {reason}");
    History::update(store, |history| history.conclude(Outcome::Applied, reason));
    stored::publish_next_boot(store)
}

/// Tells whether it takes a reboot to finish.
fn revert(store: &Store, reason: &str) -> anyhow::Result<bool> {
    tracing::warn!("reverting the config: {reason}");
    let good = stored::good().context("reading the last good config")?;
    let needs_reboot = match (MachineConfig::active(store), &good) {
        (Some(tried), Some(good)) => Review::new(Some(&tried.documents.join()), good.documents())
            .is_ok_and(|review| !review.keys_needing_reboot().is_empty()),
        // Services and volumes cannot take the loss of a first config.
        _ => good.is_none(),
    };
    History::update(store, |history| history.conclude(Outcome::Reverted, reason));
    // The way in comes first: it must not depend on a disk that takes writes.
    if let Some(good) = &good {
        good.record_as_active();
        good.publish(store)?;
    }
    Record::remove()?;
    stored::publish_next_boot(store)?;
    Ok(needs_reboot)
}
