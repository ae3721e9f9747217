//! Taking up an upgrade after a boot, and judging the new slot. init holds the last deadline.

use std::time::Duration;

use anyhow::Result;
use corten_disk::slots::{Boot, Cause, State, Upgrade};
use corten_node::init_request::{InitRequest, PowerAction};
use tokio::time::Instant;

use super::disk::{boot_id, now, on_slots, with_slots};
use super::health;
use super::status::{Activity, BootSlot, UpgradeStatus};
use crate::lifecycle::{Power, PowerOperation};
use crate::machine_config::MachineConfig;
use crate::network::NodeAddress;
use crate::runtime::{Controller, Pass, Runtime, Store, Wiring};
use crate::services::{ServiceSpec, ServiceStatus};
use crate::storage::{self, VolumeStatus};

/// Health must last this long, so that what crashes soon after it starts does not pass.
pub(super) const STEADY: Duration = Duration::from_secs(10);
/// No event tells when the API begins to answer.
pub(super) const RECHECK: Duration = Duration::from_secs(2);
const WATCHDOG_STATUS: &str = "/sys/class/watchdog/watchdog0/bootstatus";
const WDIOF_CARDRESET: u32 = 0x20;

/// Puts the [`Activity`] into the store before any controller runs. It blocks.
pub fn load(store: &Store) {
    // The controller tries again, and reports the error.
    let _ = settle(store);
}

pub fn spawn(runtime: &Runtime, power: Power) {
    runtime.spawn(super::arguments::KernelArguments::new(power.clone()));
    runtime.spawn(Judge { power, healthy_since: None, told_init: false });
    runtime.spawn(super::trust::KeyController);
}

fn settle(store: &Store) -> Result<()> {
    if storage::running_slot()?.is_none() {
        store.put(Activity::ID, Activity::default());
        return Ok(());
    }
    let status = std::fs::read_to_string(WATCHDOG_STATUS).unwrap_or_default();
    let after_watchdog_reset = status.trim().parse().is_ok_and(|status: u32| status & WDIOF_CARDRESET != 0);
    with_slots(store, |slots| {
        slots.settle(&Boot { slot: slots.running(), id: &boot_id()?, after_watchdog_reset, now: &now() })?;
        Ok(())
    })
}

/// Reboots, which the spent try turns into a return to the old slot.
pub(super) async fn fall_back(store: &Store, power: &Power, cause: Cause, reason: String) -> Result<()> {
    tracing::warn!("falling back to the old slot: {reason}");
    let recorded = on_slots(store, move |slots| Ok(slots.amend(|upgrade| upgrade.blame(cause, &reason))?)).await;
    power.begin(PowerAction::Reboot, false);
    recorded
}

struct Judge {
    power: Power,
    healthy_since: Option<Instant>,
    told_init: bool,
}

impl Judge {
    async fn judge(&mut self, pass: &mut Pass, upgrade: &Upgrade) -> Result<()> {
        if let Some(cause) = upgrade.cause {
            return fall_back(pass, &self.power, cause, upgrade.reason.clone()).await;
        }
        let lacking = health::lacking(pass, &upgrade.health).await;
        if lacking.is_empty() {
            let left = STEADY.saturating_sub(self.healthy_since.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                tracing::info!("{} has regained the node's health", upgrade.to);
                on_slots(pass, |slots| Ok(slots.bless(&now())?)).await?;
            } else {
                pass.waiting("the node to stay healthy");
                pass.recheck_in(left);
            }
            return Ok(());
        }
        self.healthy_since = None;
        let (lacking, timeout) = (lacking.join("; "), upgrade.health_timeout_seconds);
        // Uptime neither starts again with machined nor jumps with the clock.
        match u64::from(timeout).saturating_sub(sysinfo::System::uptime()?) {
            0 => {
                let reason = format!("the node did not regain its health in {timeout} s: {lacking}");
                fall_back(pass, &self.power, Cause::Unhealthy, reason).await
            }
            left => {
                pass.waiting(format!("the health of before the upgrade: {lacking}"));
                pass.recheck_in(Duration::from_secs(left).min(RECHECK));
                Ok(())
            }
        }
    }
}

impl Controller for Judge {
    const NAME: &'static str = "upgrade";

    fn wire(wiring: &Wiring) {
        wiring.input::<ServiceStatus>().input::<ServiceSpec>().input::<NodeAddress>().input::<VolumeStatus>();
        wiring.input::<MachineConfig>().input::<Activity>().output::<UpgradeStatus>().output::<BootSlot>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let Some(activity) = Activity::current(pass) else {
            let store = Store::clone(pass);
            return tokio::task::spawn_blocking(move || settle(&store)).await?;
        };
        if !activity.on_trial && !self.told_init && !corten_node::cmdline::is_on_trial() {
            InitRequest::EndTrial.send()?;
            self.told_init = true;
        }
        match &activity.latest {
            _ if PowerOperation::current(pass).is_some() => {}
            Some(upgrade) if activity.on_trial => self.judge(pass, upgrade).await?,
            // Here and not after the switch itself, so that a restart of machined in between changes nothing.
            Some(upgrade) if upgrade.state == State::Rebooting => {
                self.power.begin_as(upgrade.actor_id.clone(), PowerAction::Reboot, false);
            }
            _ => {}
        }
        Ok(())
    }
}
