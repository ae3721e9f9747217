//! The controller that steers the clock.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corten_config::{Config, TimeSource};
use corten_sys::clock;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::discipline::{Correction, Discipline};
use super::leap::LeapGuard;
use super::sntp::Sample;
use super::{Asker, TimeStatus, floor, now, sources};
use crate::machine_config::MachineConfig;
use crate::network::{NodeAddress, ResolverStatus, TimeServerHints};
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::state_file;
use crate::task::OwnedTask;

const RECORD: &str = "/run/corten/clock.json";
/// Without a `bootTimeout`. The wait also ends once each source has failed.
const DEFAULT_WAIT: Duration = Duration::from_secs(2);
const SAVE_INTERVAL: Duration = Duration::from_hours(1);

/// What the next machined needs to know.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    status: TimeStatus,
    /// The clock has been held against a config and the saved time.
    checked: bool,
    leaps: LeapGuard,
}

struct Round {
    outcome: oneshot::Receiver<Result<(TimeSource, Sample)>>,
    _task: OwnedTask,
}

#[derive(Default)]
pub struct Clock {
    record: Record,
    sources: Vec<TimeSource>,
    /// One of these sources has set the clock.
    synced: bool,
    asker: Asker,
    discipline: Discipline,
    round: Option<Round>,
    next_round: Option<Instant>,
    last_failure: Option<String>,
    waiting_since: Option<Instant>,
    saved_at: Option<Instant>,
}

impl Clock {
    pub fn resume(store: &Store) -> Self {
        let record = state_file::read(Path::new(RECORD)).ok().flatten().unwrap_or_default();
        let mut clock = Self { record, ..Self::default() };
        // The first pass tries again, and reports the error.
        let _ = clock.make_plausible(MachineConfig::active(store).as_ref().map(|active| &active.config));
        store.put(TimeStatus::ID, clock.record.status.clone());
        clock
    }

    fn step(&mut self, offset: i64, reason: &str) -> Result<()> {
        clock::step(offset).context("setting the clock")?;
        tracing::info!("stepped the clock by {:#} to {reason}", SignedDuration::from_nanos(offset));
        (self.record.status.epoch, self.saved_at) = (self.record.status.epoch.saturating_add(1), None);
        Ok(())
    }

    fn make_plausible(&mut self, config: Option<&Config>) -> Result<()> {
        if !self.record.checked && self.record.status.server.is_none() {
            let (saved, now) = (config.and_then(|_| floor::saved()), now());
            let correction = floor::correction(now, saved, &floor::plausible(config));
            self.record.leaps.is_a_guess |= correction.is_some() || saved.is_some_and(|saved| saved > now);
            if let Some(time) = correction {
                self.step(time - now, "the last time that is known to have passed")?;
            }
            self.record.checked = config.is_some();
        }
        Ok(())
    }

    fn hear(&mut self, source: &TimeSource, sample: Sample, config: Option<&Config>) -> Result<()> {
        let room = floor::plausible(config).end.saturating_sub(now());
        ensure!(
            self.record.leaps.allows(&source.to_string(), sample.offset, room),
            "{source} is {:#} ahead, which could expire every client's certificate; if it is right, name another \
             server in the config to confirm it",
            SignedDuration::from_nanos(sample.offset)
        );
        let left = match self.discipline.hear(sample, self.synced) {
            Correction::Doubt => return Ok(()),
            Correction::Slew => sample.offset,
            Correction::Step => self.step(sample.offset, &format!("the time of {source}")).map(|()| 0)?,
        };
        clock::slew(left, left.abs() + sample.delay / 2, self.discipline.poll_exponent())
            .context("slewing the clock")?;
        if !std::mem::replace(&mut self.synced, true) {
            tracing::info!("the clock follows {source}");
            // The saved time may be wrong, in either direction.
            self.saved_at = None;
        }
        self.record.leaps.is_a_guess = false;
        self.record.status.server = Some(source.to_string());
        Ok(())
    }

    /// Takes the outcome of a round, or starts one that is due.
    fn poll(&mut self, pass: &mut Pass) {
        if let Some(round) = &mut self.round {
            let Ok(outcome) = round.outcome.try_recv() else { return };
            let active = MachineConfig::active(pass);
            let config = active.as_ref().map(|active| &active.config);
            let outcome = outcome.and_then(|(source, sample)| self.hear(&source, sample, config));
            self.last_failure = outcome.err().map(|error| format!("{error:#}"));
            if self.last_failure.is_some() {
                self.discipline.miss();
            }
            (self.round, self.next_round) = (None, Some(Instant::now() + self.discipline.pause(fastrand::f64())));
        }
        if let Some(pause) = self.next_round.and_then(|due| due.checked_duration_since(Instant::now())) {
            return pass.recheck_in(pause);
        }
        let (sender, outcome) = oneshot::channel();
        let (asker, sources, waker) = (self.asker.clone(), self.sources.clone(), pass.waker());
        let task = OwnedTask::spawn(async move {
            let _ = sender.send(asker.first_of(&sources).await);
            waker.wake();
        });
        self.round = Some(Round { outcome, _task: task });
    }

    fn wait_is_over(&mut self, config: &Config, pass: &mut Pass) -> bool {
        let limit = match config.time.boot_timeout {
            _ if self.synced || self.sources.is_empty() => Duration::ZERO,
            None if self.last_failure.is_some() => Duration::ZERO,
            limit => limit.unwrap_or(DEFAULT_WAIT),
        };
        let left = limit.saturating_sub(self.waiting_since.get_or_insert_with(Instant::now).elapsed());
        if !left.is_zero() {
            pass.recheck_in(left);
        }
        left.is_zero()
    }
}

impl Controller for Clock {
    const NAME: &'static str = "time";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<TimeServerHints>().input::<NodeAddress>().input::<ResolverStatus>();
        wiring.output::<TimeStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let (active, sources) = (MachineConfig::active(pass), sources(pass));
        let config = active.as_ref().map(|active| &active.config);
        if sources != self.sources {
            *self = Self { record: std::mem::take(&mut self.record), sources, ..Self::default() };
        }
        let epoch = self.record.status.epoch;
        if let Err(error) = self.make_plausible(config) {
            pass.failed("the clock is wrong", error);
        }
        if epoch != self.record.status.epoch {
            // Its sample is measured against the clock as it was.
            self.round = None;
        }
        let is_online = pass.get::<NodeAddress>(NodeAddress::ID).is_some_and(|address| address.primary.is_some())
            && pass.get::<ResolverStatus>(ResolverStatus::ID).is_some();
        if is_online && !self.sources.is_empty() {
            self.poll(pass);
        }
        // The wait counts from when a server can be asked. Until then nothing could start anyway.
        if let Some(config) =
            config.filter(|_| !self.record.status.wait_is_over && (is_online || self.sources.is_empty()))
        {
            self.record.status.wait_is_over = self.wait_is_over(config, pass);
        }
        let status = &mut self.record.status;
        status.sync_disabled = config.is_some_and(|config| config.time.disabled);
        status.synced = self.synced || status.sync_disabled;
        pass.put(TimeStatus::ID, status.clone());
        match &self.last_failure {
            Some(failure) => pass.waiting(format!("a time source to answer ({failure})")),
            None if !self.synced && !self.sources.is_empty() => pass.waiting("a time source to answer"),
            None => {}
        }
        state_file::write_nested(Path::new(RECORD), &self.record)?;
        if config.is_some() && self.saved_at.is_none_or(|saved| saved.elapsed() > SAVE_INTERVAL) {
            self.saved_at = Some(Instant::now());
            floor::save(now()).await.context("saving the time")?;
        }
        Ok(())
    }
}
