//! From a received release to the reboot, and the way back by hand.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use corten_disk::slots::{Cause, State, Upgrade};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};

use super::disk::{boot_id, enter_running_system, now, on_slots};
use super::release::installed;
use super::{Activity, Release, downgrade, health, trial};
use crate::lifecycle::{self, Power, PowerOperation};
use crate::runtime::Store;
use crate::{containers, etcd, facts, kubernetes, storage};

const HEALTH_TIMEOUT_SECONDS: std::ops::RangeInclusive<u32> = 10..=24 * 3600;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Only write the slot.
    pub prepare: bool,
    /// Reboot into it without a drain.
    pub stage: bool,
    /// Skip the check of etcd's quorum, and go on if the drain or the copy of Kubernetes fails.
    pub force: bool,
    /// From the new slot's boot until the node must be as healthy as it was.
    pub health_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { prepare: false, stage: false, force: false, health_timeout: Duration::from_secs(600) }
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// Tags the events, and is the `actorId` of the `Upgrade` resource.
    pub actor_id: String,
    /// What has happened and what follows, in a sentence.
    pub summary: String,
}

#[derive(Clone)]
pub struct Upgrader {
    store: Store,
    power: Power,
    one_at_a_time: Arc<Mutex<()>>,
}

/// The right to upgrade. Dropping it unused changes nothing.
pub struct Reservation {
    store: Store,
    options: Options,
    record: Upgrade,
    _turn: OwnedMutexGuard<()>,
}

impl Upgrader {
    pub fn new(store: Store, power: Power) -> Self {
        Self { store, power, one_at_a_time: Arc::default() }
    }

    /// Every error is a refusal that leaves the node unchanged.
    pub fn reserve(&self, options: Options) -> Result<Reservation> {
        let seconds = u32::try_from(options.health_timeout.as_secs()).unwrap_or(u32::MAX);
        ensure!(HEALTH_TIMEOUT_SECONDS.contains(&seconds), "the health timeout must be from 10 seconds to 24 hours");
        let (turn, activity) = self.take_turn()?;
        ensure!(!activity.on_trial, "the last upgrade is still on trial; wait for it, or end it with `osctl rollback`");
        let record = Upgrade { health_timeout_seconds: seconds, ..new_record()? };
        Ok(Reservation { store: self.store.clone(), options, record, _turn: turn })
    }

    /// Returns once the other slot is the one that boots. The reboot follows.
    pub async fn roll_back(&self) -> Result<()> {
        let (turn, activity) = self.take_turn()?;
        let Self { store, power, .. } = self.clone();
        // A task, so that a caller who hangs up stops nothing halfway.
        let work = tokio::spawn(async move {
            let _turn = turn;
            if activity.on_trial {
                return trial::fall_back(&store, &power, Cause::Requested, "it was rolled back by hand".into()).await;
            }
            roll_back(&store).await
        });
        work.await?
    }

    /// Also while a release is still arriving, which no record shows yet.
    pub fn is_busy(&self) -> bool {
        self.one_at_a_time.try_lock().is_err()
            || Activity::current(&self.store).is_some_and(|activity| activity.under_way)
    }

    fn take_turn(&self) -> Result<(OwnedMutexGuard<()>, Arc<Activity>)> {
        ensure!(!corten_node::in_sandbox(), "a sandbox node has no boot slots; use the qemu provisioner");
        ensure!(storage::running_slot()?.is_some(), "the node runs from the ISO; apply a config to install it first");
        check_undisturbed(&self.store)?;
        let activity =
            Activity::current(&self.store).context("the slots cannot be read; see `osctl get conditions`")?;
        match self.one_at_a_time.clone().try_lock_owned() {
            Ok(turn) if activity.departure().is_none() => Ok((turn, activity)),
            _ => bail!("another upgrade or rollback is under way; see `osctl get upgrades`"),
        }
    }
}

impl Reservation {
    /// Returns once the slot is written and the checks have passed. A task does the work and goes on to
    /// the drain and the reboot, whether or not the caller waits.
    pub async fn install(self, release: Release) -> Result<Outcome> {
        let (reply, replied) = oneshot::channel();
        tokio::spawn(async move {
            let written = self.write(release).await;
            if let Err(error) = &written {
                record_failure(&self.store, error).await;
            }
            if written.is_err() || self.options.prepare {
                // The caller may ask again the moment it has the answer.
                drop(self);
                let _ = reply.send(written);
                return;
            }
            let _ = reply.send(written);
            if let Err(error) = self.drain_and_switch().await {
                record_failure(&self.store, &error).await;
            }
        });
        replied.await.context("the upgrade crashed; see `osctl logs machined`")?
    }

    async fn write(&self, release: Release) -> Result<Outcome> {
        let (store, manifest) = (&self.store, &release.manifest);
        let system = installed(manifest, &release.root);
        // Whatever can refuse the release does so while the idle slot still holds the way back.
        check_undisturbed(store)?;
        downgrade::check(store, &system.version)?;
        etcd::prepare_for_upgrade(store, &system.etcd_version).await?;
        match containers::retain_binaries(store).await {
            Err(error) if self.options.force => tracing::warn!("{error:#}"),
            kept => {
                kept.map_err(|error| anyhow!("{error:#}; with --force, Kubernetes may need a registry afterwards"))?
            }
        }
        let (root, uki_size) = (release.root, manifest.uki.size);
        let (version, record) = (system.version.clone(), Upgrade { to: system.version.clone(), ..self.record.clone() });
        let slot = on_slots(store, move |slots| {
            slots.check_room(&root, uki_size)?;
            enter_running_system(slots)?;
            let slot = slots.idle();
            slots.record(|ledger| ledger.add(Upgrade { slot, ..record }))?;
            Ok(slot)
        });
        let slot = slot.await?;

        tracing::info!("writing {version} to slot {slot}");
        let wrote = on_slots(store, move |slots| {
            let mut uki = Vec::new();
            release.uki().read_to_end(&mut uki)?;
            Ok(slots.write_idle(&system, &uki, release.slot_image())?)
        });
        let wrote = wrote.await.with_context(|| format!("writing slot {slot}"))?;
        let next = if self.options.prepare {
            on_slots(store, |slots| Ok(slots.amend(|upgrade| upgrade.close(State::Prepared, &now()))?)).await?;
            "Upgrade again without --prepare to start it."
        } else {
            if !self.options.force {
                etcd::check_quorum(store).await?;
            }
            "The node is about to reboot into it."
        };
        let verb = if wrote { "now holds" } else { "already holds" };
        Ok(Outcome { actor_id: self.record.actor_id.clone(), summary: format!("Slot {slot} {verb} {version}. {next}") })
    }

    async fn drain_and_switch(&self) -> Result<()> {
        let store = &self.store;
        let health = health::observe(store).await;
        let note = |upgrade: &mut Upgrade| (upgrade.state, upgrade.health) = (State::Draining, health);
        on_slots(store, |slots| Ok(slots.amend(note)?)).await?;
        if !self.options.stage {
            match kubernetes::drain(store).await {
                Err(error) if self.options.force => tracing::warn!("going on without the drain: {error:#}"),
                drained => drained.map_err(|error| anyhow!("{error:#}; --stage skips the drain"))?,
            }
        }
        check_undisturbed(store)?;
        on_slots(store, |slots| {
            lifecycle::keep_config_for(slots.running())?;
            // What an earlier release left for that slot could hide that the new one cannot load the config.
            lifecycle::drop_config_for(slots.idle())?;
            Ok(slots.switch()?)
        })
        .await
    }
}

async fn roll_back(store: &Store) -> Result<()> {
    let system = on_slots(store, |slots| {
        let (idle, entries) = (slots.idle(), slots.entries()?);
        let Some(system) = slots.ledger()?.slots.remove(&idle) else {
            bail!("there is nothing to roll back to: slot {idle} is empty");
        };
        let version = &system.version;
        ensure!(entries.is_good(idle), "there is nothing to roll back to: {version} in slot {idle} passed no trial");
        // It gets no trial, so damage would leave the node unable to boot.
        slots.verify_idle(&system).with_context(|| format!("slot {idle} is damaged; upgrade to {version} instead"))?;
        Ok(system)
    });
    let system = system.await?;
    downgrade::check(store, &system.version)?;
    etcd::prepare_for_upgrade(store, &system.etcd_version).await?;
    // A rollback is the way out for a broken node, so it goes ahead without them.
    if let Err(error) = containers::retain_binaries(store).await {
        tracing::warn!("{error:#}");
    }
    check_undisturbed(store)?;
    let record = Upgrade { to: system.version, ..new_record()? };
    let switched = on_slots(store, |slots| {
        lifecycle::keep_config_for(slots.running())?;
        Ok(slots.roll_back(record)?)
    });
    let switched = switched.await;
    if let Err(error) = &switched {
        record_failure(store, error).await;
    }
    switched
}

fn new_record() -> Result<Upgrade> {
    Ok(Upgrade {
        from: facts::version().to_owned(),
        started: now(),
        actor_id: uuid::Uuid::new_v4().to_string(),
        boot_id: boot_id()?,
        ..Upgrade::default()
    })
}

fn check_undisturbed(store: &Store) -> Result<()> {
    ensure!(PowerOperation::current(store).is_none(), "the node is going down; try again when it is back");
    // Its faults would be blamed on the release, and would follow the node back to the old slot.
    ensure!(
        !matches!(lifecycle::staged_documents(), Ok(Some(_))),
        "a config is staged or on trial; reboot into it or let its trial end first, or apply the current one again"
    );
    Ok(())
}

async fn record_failure(store: &Store, error: &anyhow::Error) {
    let reason = format!("{:.1000}", format!("{error:#}"));
    tracing::warn!("the node stays on its slot: {reason}");
    let recorded = on_slots(store, |slots| {
        if slots.ledger()?.open().is_some() {
            slots.stay()?;
        }
        Ok(slots.amend(|upgrade| {
            upgrade.reason = reason;
            upgrade.close(State::Failed, &now());
        })?)
    });
    if let Err(error) = recorded.await {
        tracing::error!("recording that: {error:#}");
        // The controller now reads the disk until it answers again.
        store.remove::<Activity>(Activity::ID);
    }
}
