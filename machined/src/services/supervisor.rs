//! The controller that takes the steps which [`super::plan`] decides on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;

use super::plan::{Goal, Step};
use super::unit::{Report, Unit};
use super::{Cgroups, ServiceSpec, ServiceState, ServiceStatus, StopGuard, StopNotice, notice};
use crate::logs::Logs;
use crate::runtime::{Controller, Pass, Runtime, Store, Waker, Wiring};

/// An operator's word about one service. It holds until the next one, or the next boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Start,
    Stop,
    Restart,
}

enum Message {
    Order(String, Order),
    StopAllBut(&'static str),
    Report(String, Report),
}

#[derive(Clone)]
pub struct SupervisorHandle {
    messages: mpsc::UnboundedSender<Message>,
    waker: Waker,
}

impl SupervisorHandle {
    fn send(&self, message: Message) {
        // The supervisor lives as long as machined does.
        let _ = self.messages.send(message);
        self.waker.wake();
    }

    pub fn order(&self, service: &str, order: Order) {
        self.send(Message::Order(service.to_owned(), order));
    }

    /// Stops services for good, each after those that need it.
    pub fn stop_all_but(&self, spared: &'static str) {
        self.send(Message::StopAllBut(spared));
    }

    pub(super) fn report(&self, service: &str, report: Report) {
        self.send(Message::Report(service.to_owned(), report));
    }
}

pub struct Supervisor {
    units: BTreeMap<String, Unit>,
    inbox: mpsc::UnboundedReceiver<Message>,
    outbox: mpsc::UnboundedSender<Message>,
    cgroups: Cgroups,
    cgroups_prepared: bool,
    logs: Logs,
    stopping_all_but: Option<&'static str>,
}

impl Supervisor {
    pub fn spawn(runtime: &Runtime, logs: Logs) -> SupervisorHandle {
        let (outbox, inbox) = mpsc::unbounded_channel();
        let messages = outbox.clone();
        let (units, cgroups) = (Unit::recorded(), Cgroups::detect());
        let supervisor = Self { units, inbox, outbox, cgroups, cgroups_prepared: false, logs, stopping_all_but: None };
        SupervisorHandle { messages, waker: runtime.spawn(supervisor) }
    }

    fn read_messages(&mut self, now: Instant) {
        while let Ok(message) = self.inbox.try_recv() {
            match message {
                Message::StopAllBut(spared) => self.stopping_all_but = Some(spared),
                Message::Order(name, order) => self.units.get_mut(&name).into_iter().for_each(|unit| unit.obey(order)),
                Message::Report(name, report) => {
                    if let Some(unit) = self.units.get_mut(&name) {
                        unit.hear(report, now);
                    }
                }
            }
        }
    }

    fn is_needed(&self, name: &str, store: &Store) -> bool {
        self.units.iter().any(|(other, unit)| {
            let spec = store.get::<ServiceSpec>(other);
            unit.is_running()
                && matches!(spec.as_deref(), Some(ServiceSpec::Running(other)) if other.needs.contains(&name))
        })
    }

    /// The goal, and what it waits for if that keeps it from starting.
    fn goal(&self, name: &str, spec: Option<&ServiceSpec>, store: &Store) -> (Goal, Option<String>) {
        if self.stopping_all_but.is_some_and(|spared| spared != name) {
            return (if self.is_needed(name, store) { Goal::Keep } else { Goal::Stop }, None);
        }
        match spec {
            _ if self.units.get(name).is_some_and(Unit::is_held) => (Goal::Stop, None),
            None => (Goal::Keep, None),
            Some(ServiceSpec::Off) => (Goal::Stop, None),
            Some(ServiceSpec::Waiting { reason }) => (Goal::Keep, Some(reason.clone())),
            Some(ServiceSpec::Running(service)) => {
                let preferred = service.prefers.iter().filter(|_| self.units.get(name).is_none_or(Unit::is_patient));
                let missing = service
                    .needs
                    .iter()
                    .chain(preferred)
                    .find(|other| !self.units.get(**other).is_some_and(Unit::is_ready));
                let goal = Goal::Run { fingerprint: service.program.fingerprint(), may_start: missing.is_none() };
                (goal, missing.map(|other| format!("{other} to be ready")))
            }
        }
    }

    async fn advance(&mut self, name: &str, spec: Option<Arc<ServiceSpec>>, pass: &mut Pass) {
        let (goal, waits_for) = self.goal(name, spec.as_deref(), pass);
        let service = match spec.as_deref() {
            Some(ServiceSpec::Running(service)) => Some(&**service),
            _ => None,
        };
        let handle = SupervisorHandle { messages: self.outbox.clone(), waker: pass.waker() };
        let unit = self.units.entry(name.to_owned()).or_insert_with(|| Unit::new(name));
        loop {
            let now = Instant::now();
            match (unit.lifecycle.next(&goal, now), service) {
                (Step::Start, Some(service)) => unit.start(service, &self.cgroups, &self.logs).await,
                (Step::Terminate, _) => match notice::give(pass, name, now) {
                    Some(left) => break pass.recheck_in(left),
                    None => unit.terminate(service, now),
                },
                (Step::Kill, _) => unit.kill(&self.cgroups),
                (Step::WaitUntil(time), _) => break pass.recheck_in(time - now),
                (Step::Start | Step::Nothing, _) => break,
            }
        }
        if unit.lifecycle.next(&goal, Instant::now()) != Step::Terminate {
            pass.remove::<StopNotice>(name);
        }
        unit.watch(service, &handle, &self.cgroups);
        match waits_for {
            _ if unit.is_running() => {}
            Some(reason) => unit.note(ServiceState::Waiting, format!("Waiting for {reason}")),
            None if goal == Goal::Stop => unit.note_stopped(),
            None => {}
        }
        if unit.is_running() || spec.is_some_and(|spec| *spec != ServiceSpec::Off) {
            pass.put(name, unit.status());
        } else {
            pass.remove::<ServiceStatus>(name);
        }
    }
}

impl Controller for Supervisor {
    const NAME: &'static str = "supervisor";

    fn wire(wiring: &Wiring) {
        wiring.input::<ServiceSpec>().input::<StopGuard>().output::<ServiceStatus>().output::<StopNotice>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if !self.cgroups_prepared {
            match self.cgroups.prepare() {
                Ok(()) => self.cgroups_prepared = true,
                Err(error) => pass.failed("cgroups", error),
            }
        }
        self.read_messages(Instant::now());
        let mut names: BTreeSet<String> = self.units.keys().cloned().collect();
        names.extend(pass.list::<ServiceSpec>().into_iter().map(|(name, _)| name));
        for name in names {
            self.advance(&name, pass.get(&name), pass).await;
        }
        Ok(())
    }
}
