//! `machine.install.extraKernelArgs`: new arguments get one boot, and stay only if the API comes up in it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use corten_disk::slots::Arguments;
use corten_node::cmdline;
use corten_node::init_request::{InitRequest, PowerAction};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::trial::{RECHECK, STEADY};
use super::{Activity, health};
use crate::lifecycle::{self, ConfigTrial, Power, PowerOperation};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring};
use crate::storage;

/// What it takes to apply another config. Anything else can be mended through the API.
const HEALTH: [&str; 5] = ["config", "ephemeral", "address", "service/apid", "api"];
const DISK_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Nothing,
    Withdraw,
    Offer,
    AwaitBoot,
    Judge,
    Rejected,
}

fn plan(found: &Arguments, wanted: &str, booted_on_trial: bool) -> Step {
    match &found.candidate {
        Some(candidate) if candidate.was_tried && booted_on_trial && candidate.arguments == wanted => Step::Judge,
        Some(_) if found.proven == wanted => Step::Withdraw,
        None if found.proven == wanted => Step::Nothing,
        Some(candidate) if candidate.arguments != wanted => Step::Offer,
        Some(candidate) if candidate.was_tried => Step::Rejected,
        Some(_) => Step::AwaitBoot,
        None => Step::Offer,
    }
}

/// Those of the config that the next boot runs with.
fn wanted() -> Result<Option<String>> {
    let parsed = lifecycle::saved_documents()?.and_then(|text| corten_config::parse_stored(text.as_bytes()).ok());
    Ok(parsed.map(|parsed| parsed.config.machine.host.kernel_arguments))
}

/// Makes the next boot right, and returns what is left to do. It blocks.
fn prepare(wanted: Option<&str>, has_passed: bool) -> Result<Step> {
    let Some(wanted) = wanted else { return Ok(Step::Nothing) };
    let Some(mut slots) = storage::open_next_boot()? else { return Ok(Step::Nothing) };
    // An upgrade has its own trial, and the two share the boot loader's entries.
    if slots.ledger()?.open().is_some() {
        return Ok(Step::Nothing);
    }
    match plan(&slots.arguments()?, wanted, cmdline::is_on_trial()) {
        Step::Offer => Ok(slots.try_arguments(cmdline::TRIAL, wanted).map(|()| Step::AwaitBoot)?),
        Step::Judge if !has_passed => Ok(Step::Judge),
        Step::Judge | Step::Withdraw => Ok(slots.settle_arguments(wanted).map(|()| Step::Nothing)?),
        step => Ok(step),
    }
}

/// For a config that is saved and not active: one that is staged, or that the node has just installed with.
pub async fn prepare_kernel_arguments() {
    // An upgrade that is still writing holds the disk, and must not hold up a shutdown.
    let prepared = async { timeout(DISK_PATIENCE, spawn_blocking(|| prepare(wanted()?.as_deref(), false))).await?? };
    if let Err(error) = prepared.await {
        tracing::warn!("the next boot keeps the old kernel arguments: {error:#}");
    }
}

/// The wanted arguments, the upgrades, and whether the trial is passed.
type Inputs = (Option<String>, Option<Arc<Activity>>, bool);

pub struct KernelArguments {
    power: Power,
    healthy_since: Option<Instant>,
    /// Each opening of the disk makes udevd probe it, so a resync goes by this.
    last: Option<(Inputs, Step)>,
}

impl KernelArguments {
    pub fn new(power: Power) -> Self {
        Self { power, healthy_since: None, last: None }
    }

    async fn judge(&mut self, pass: &mut Pass) -> Result<()> {
        let lacking = health::lacking(pass, &BTreeSet::from(HEALTH.map(str::to_owned))).await.join("; ");
        pass.recheck_in(RECHECK);
        if lacking.is_empty() {
            self.healthy_since.get_or_insert_with(Instant::now);
            pass.waiting("the node to stay healthy with its new kernel arguments");
        } else if Duration::from_secs(sysinfo::System::uptime()?) < cmdline::TRIAL_TIMEOUT {
            self.healthy_since = None;
            pass.waiting(format!("the node's health with its new kernel arguments: {lacking}"));
        } else {
            tracing::warn!("going back to the old kernel arguments: {lacking}");
            self.power.begin(PowerAction::Reboot, false);
        }
        Ok(())
    }
}

impl Controller for KernelArguments {
    const NAME: &'static str = "kernel-arguments";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<Activity>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        // Without a config nothing ends a trial but init's deadline.
        let Some(active) = MachineConfig::active(pass).filter(|_| PowerOperation::current(pass).is_none()) else {
            return Ok(());
        };
        if corten_node::in_sandbox() && !active.config.machine.host.kernel_arguments.is_empty() {
            pass.waiting("a kernel of its own: a sandbox takes no kernel arguments");
        }
        let is_steady = self.healthy_since.is_some_and(|since| since.elapsed() >= STEADY);
        // A boot that reverts their config must not run with them, so they pass only once it has.
        let has_passed = is_steady && ConfigTrial::current(pass).is_none();
        let inputs = (spawn_blocking(wanted).await??, Activity::current(pass), has_passed);
        let step = match self.last.take().filter(|(last, _)| *last == inputs) {
            Some((_, step)) => step,
            None => {
                let wanted = inputs.0.clone();
                spawn_blocking(move || prepare(wanted.as_deref(), has_passed)).await??
            }
        };
        self.last = Some((inputs, step));
        if (step != Step::Judge || is_steady) && cmdline::is_on_trial() {
            InitRequest::EndTrial.send()?;
        }
        match step {
            Step::Judge => self.judge(pass).await?,
            Step::AwaitBoot => pass.waiting("a reboot, to try the new kernel arguments"),
            Step::Rejected => bail!(
                "the node did not come up with machine.install.extraKernelArgs, and runs with the earlier ones; \
                 change or remove them"
            ),
            Step::Nothing | Step::Withdraw | Step::Offer => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use corten_disk::slots::Candidate;

    use super::*;

    #[test]
    fn arguments_get_one_try_and_are_judged_only_in_it() {
        for (candidate, wanted, booted_on_trial, step) in [
            (None, "old", false, Step::Nothing),
            (None, "new", false, Step::Offer),
            (Some(false), "new", false, Step::AwaitBoot),
            (Some(false), "new", true, Step::AwaitBoot),
            (Some(false), "old", false, Step::Withdraw),
            (Some(true), "new", true, Step::Judge),
            (Some(true), "new", false, Step::Rejected),
            (Some(true), "old", true, Step::Withdraw),
            (Some(true), "other", true, Step::Offer),
        ] {
            let candidate = candidate.map(|was_tried| Candidate { arguments: "new".to_owned(), was_tried });
            let found = Arguments { proven: "old".to_owned(), candidate };
            assert_eq!(plan(&found, wanted, booted_on_trial), step, "{found:?} for {wanted}");
        }
    }
}
