//! One supervised service: its process, its record in `/run` and its history.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::plan::Lifecycle;
use super::process::{Process, ProcessId};
use super::status::ServiceEvent;
use super::{Cgroups, Order, Service, ServiceState, ServiceStatus, SupervisorHandle};
use crate::logs::Logs;
use crate::task::OwnedTask;

const RECORDS: &str = "/run/corten/supervisor";
const KEPT_EVENTS: usize = 16;
/// For a service whose spec is gone.
const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a first start waits for a service that it only prefers.
const PATIENCE: Duration = Duration::from_secs(120);

pub enum Report {
    Health(ProcessId, Result<(), String>),
    Exited(String),
}

/// What the next machined needs to know.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    process: Option<ProcessId>,
    fingerprint: String,
    starts: u32,
    /// An operator stopped it.
    held: bool,
}

struct Running {
    process: Arc<Process>,
    exit_watch: Option<OwnedTask>,
    health_watch: Option<OwnedTask>,
    health: Option<Result<(), String>>,
}

impl Running {
    fn new(process: Process) -> Self {
        Self { process: Arc::new(process), exit_watch: None, health_watch: None, health: None }
    }
}

pub struct Unit {
    name: String,
    pub lifecycle: Lifecycle,
    record: Record,
    created: Instant,
    running: Option<Running>,
    health_changed: SystemTime,
    events: VecDeque<ServiceEvent>,
}

impl Unit {
    pub fn new(name: &str) -> Self {
        let (lifecycle, record, running, events) = Default::default();
        Self {
            name: name.to_owned(),
            lifecycle,
            record,
            created: Instant::now(),
            running,
            health_changed: SystemTime::now(),
            events,
        }
    }

    /// The services that an earlier machined knew, with the processes that still run.
    pub fn recorded() -> BTreeMap<String, Self> {
        let files = std::fs::read_dir(RECORDS).into_iter().flatten().flatten().map(|file| file.path());
        let load = |path: std::path::PathBuf| {
            let name = path.file_name()?.to_str()?.strip_suffix(".json")?;
            let mut unit =
                Self { record: serde_json::from_slice(&std::fs::read(&path).ok()?).ok()?, ..Self::new(name) };
            unit.adopt();
            Some((name.to_owned(), unit))
        };
        files.filter_map(load).collect()
    }

    fn adopt(&mut self) {
        let Some(id) = self.record.process else { return };
        self.lifecycle.started(self.record.fingerprint.clone(), Instant::now());
        match Process::adopt(id) {
            Some(process) => {
                self.running = Some(Running::new(process));
                self.note(ServiceState::Running, format!("Adopted process {}", id.pid));
            }
            None => self.ended(&id.take_status_from_init().unwrap_or("status unknown".to_owned()), Instant::now()),
        }
    }

    fn save(&self) {
        let write = || {
            std::fs::create_dir_all(RECORDS)?;
            let path = Path::new(RECORDS).join(format!("{}.json", self.name));
            corten_node::fs::replace(&path, &serde_json::to_vec(&self.record)?, 0o600, None)
        };
        if let Err(error) = write() {
            tracing::warn!("{} will restart if machined does: {error}", self.name);
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_patient(&self) -> bool {
        self.record.starts == 0 && self.created.elapsed() < PATIENCE
    }

    pub fn is_held(&self) -> bool {
        self.record.held
    }

    pub fn is_ready(&self) -> bool {
        !self.lifecycle.is_stopping() && self.running.as_ref().is_some_and(|running| running.health == Some(Ok(())))
    }

    pub fn note(&mut self, state: ServiceState, message: String) {
        if self.events.back().is_some_and(|last| last.state == state && last.message == message) {
            return;
        }
        tracing::info!("service {}: {message}", self.name);
        if self.events.len() == KEPT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(ServiceEvent { time: SystemTime::now(), state, message });
    }

    pub fn note_stopped(&mut self) {
        if self.events.back().is_none_or(|last| last.state != ServiceState::Finished) {
            self.note(ServiceState::Finished, "Stopped".to_owned());
        }
    }

    pub fn obey(&mut self, order: Order) {
        self.record.held = order == Order::Stop;
        self.save();
        if order == Order::Restart || !self.is_running() {
            self.lifecycle.restart();
        }
    }

    pub fn hear(&mut self, report: Report, now: Instant) {
        match report {
            Report::Exited(how) => self.ended(&how, now),
            Report::Health(id, health) => {
                let Some(running) = self.running.as_mut().filter(|running| running.process.id == id) else { return };
                let was_healthy = running.health.replace(health.clone()) == Some(Ok(()));
                if was_healthy != health.is_ok() && !self.lifecycle.is_stopping() {
                    self.health_changed = SystemTime::now();
                    let message = health.map_or_else(|why| format!("Unhealthy: {why}"), |()| "Healthy".to_owned());
                    self.note(ServiceState::Running, message);
                }
            }
        }
    }

    fn ended(&mut self, how: &str, now: Instant) {
        (self.running, self.record.process, self.health_changed) = (None, None, SystemTime::now());
        self.save();
        match self.lifecycle.exited(now, fastrand::f64()) {
            Some(pause) => self.note(
                ServiceState::Failed,
                format!("Ended ({how}); restarting in {pause:.1?}. See `osctl logs {}`", self.name),
            ),
            None => self.note(ServiceState::Finished, format!("Stopped ({how})")),
        }
    }

    pub async fn start(&mut self, service: &Service, cgroups: &Cgroups, logs: &Logs) {
        self.record.fingerprint = service.program.fingerprint();
        self.lifecycle.started(self.record.fingerprint.clone(), Instant::now());
        let emptied = cgroups.empty(&self.name).await;
        match emptied.and_then(|()| Process::spawn(&self.name, &service.program, logs.pipe(&self.name)?)) {
            Ok(process) => {
                self.record.process = Some(process.id);
                self.record.starts = self.record.starts.saturating_add(1);
                self.save();
                self.note(ServiceState::Running, format!("Started process {}", process.id.pid));
                self.running = Some(Running::new(process));
            }
            Err(error) => self.ended(&format!("it could not start: {error:#}"), Instant::now()),
        }
    }

    pub fn terminate(&mut self, service: Option<&Service>, now: Instant) {
        self.running.iter().for_each(|running| running.process.terminate());
        self.lifecycle.terminating(now + service.map_or(DEFAULT_STOP_TIMEOUT, |service| service.stop_timeout));
        self.note(ServiceState::Stopping, "Sent SIGTERM".to_owned());
    }

    pub fn kill(&mut self, cgroups: &Cgroups) {
        self.running.iter().for_each(|running| running.process.kill());
        cgroups.kill(&self.name);
        self.lifecycle.killed();
        self.note(ServiceState::Stopping, "Killed: it did not stop in time".to_owned());
    }

    /// Starts the tasks that report on the process. An adopted one gets its probe with its spec.
    pub fn watch(&mut self, service: Option<&Service>, supervisor: &SupervisorHandle, cgroups: &Cgroups) {
        let Some(running) = &mut self.running else { return };
        if running.exit_watch.is_none() {
            let (name, supervisor) = (self.name.clone(), supervisor.clone());
            let (process, cgroups) = (running.process.clone(), cgroups.clone());
            running.exit_watch = Some(OwnedTask::spawn(async move {
                let how = process.exited().await;
                cgroups.kill(&name);
                supervisor.report(&name, Report::Exited(how));
            }));
        }
        if let (None, Some(service)) = (&running.health_watch, service) {
            let (name, supervisor) = (self.name.clone(), supervisor.clone());
            let (probe, id) = (service.probe.clone(), running.process.id);
            running.health_watch = Some(OwnedTask::spawn(async move {
                probe.monitor(|health| supervisor.report(&name, Report::Health(id, health))).await;
            }));
        }
    }

    pub fn status(&self) -> ServiceStatus {
        let health = self.running.as_ref().and_then(|running| running.health.clone());
        ServiceStatus {
            state: self.events.back().map_or(ServiceState::Waiting, |event| event.state),
            running: self.is_running(),
            healthy: self.is_ready(),
            unknown: health.is_none(),
            health_message: health.and_then(Result::err).unwrap_or_default(),
            health_changed: self.health_changed,
            pid: self.running.as_ref().map(|running| running.process.id.pid),
            restarts: self.record.starts.saturating_sub(1),
            program: self.record.fingerprint.clone(),
            events: self.events.clone(),
        }
    }
}
