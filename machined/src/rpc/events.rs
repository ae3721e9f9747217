//! Events: changes in the store, told in the words that a waiting talosctl listens for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use corten_api::machine::machine_status_event::machine_status::UnmetCondition;
use corten_api::machine::machine_status_event::{self, MachineStage};
use corten_api::machine::*;
use corten_api::{EventPayload, STOP_ALL_SERVICES_TASK};
use corten_disk::slots::{State, Upgrade};
use corten_node::init_request::PowerAction;
use futures_util::stream::{self, StreamExt};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::watch;

use super::{Replies, services};
use crate::lifecycle::{MachineStatus, PowerOperation, Stage};
use crate::runtime::{Change, Resource, Store};
use crate::services::{ServiceState, ServiceStatus};
use crate::upgrade::Activity;

const KEPT_EVENTS: usize = 1000;

struct Recorded {
    number: u64,
    time: SystemTime,
    event: Event,
}

#[derive(Clone)]
pub struct EventLog {
    history: Arc<watch::Sender<VecDeque<Recorded>>>,
    store: Store,
}

/// In the form of an xid: 12 bytes that begin with the time, in base32hex.
fn event_id(time: SystemTime, number: u64) -> String {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() & u64::from(u32::MAX);
    let bits = (u128::from(seconds) << 64 | u128::from(number)) << 4;
    (0..20).rev().filter_map(|digit| char::from_digit((bits >> (5 * digit) & 31) as u32, 32)).collect()
}

fn machine_event(_: &str, machine: &MachineStatus) -> EventPayload {
    let stage = match machine.stage {
        Stage::Maintenance => MachineStage::Maintenance,
        Stage::Installing => MachineStage::Installing,
        Stage::Booting => MachineStage::Booting,
        Stage::Running => MachineStage::Running,
        Stage::Upgrading => MachineStage::Upgrading,
        Stage::Resetting => MachineStage::Resetting,
        Stage::Rebooting => MachineStage::Rebooting,
        Stage::ShuttingDown => MachineStage::ShuttingDown,
    };
    let unmet = machine.status.unmet_conditions.iter();
    let unmet_conditions =
        unmet.map(|it| UnmetCondition { name: it.name.clone(), reason: it.reason.clone() }).collect();
    let status = machine_status_event::MachineStatus { ready: machine.status.ready, unmet_conditions };
    EventPayload::MachineStatus(MachineStatusEvent { stage: stage.into(), status: Some(status) })
}

fn service_event(name: &str, status: &ServiceStatus) -> EventPayload {
    let action = match status.state {
        ServiceState::Waiting => service_state_event::Action::Waiting,
        ServiceState::Running => service_state_event::Action::Running,
        ServiceState::Stopping => service_state_event::Action::Stopping,
        ServiceState::Finished => service_state_event::Action::Finished,
        ServiceState::Failed => service_state_event::Action::Failed,
    };
    let (service, message, health) = (name.to_owned(), status.reason().to_owned(), Some(services::health(status)));
    EventPayload::ServiceState(ServiceStateEvent { service, action: action.into(), message, health })
}

fn power_event(_: &str, operation: &PowerOperation) -> EventPayload {
    let sequence = match operation.action {
        _ if operation.reset.is_some() => "reset",
        PowerAction::Reboot => "reboot",
        PowerAction::PowerOff => "shutdown",
    };
    let error = operation.failure.clone().map(|message| corten_api::common::Error { message, ..Default::default() });
    if operation.services_stopped && error.is_none() {
        return EventPayload::Task(TaskEvent {
            task: STOP_ALL_SERVICES_TASK.to_owned(),
            action: task_event::Action::Stop.into(),
        });
    }
    let action = if error.is_some() { sequence_event::Action::Stop } else { sequence_event::Action::Start };
    EventPayload::Sequence(SequenceEvent { sequence: sequence.to_owned(), action: action.into(), error })
}

/// A client that still waits after a fallback hears of it from the old slot.
fn upgrade_event(upgrade: &Upgrade) -> EventPayload {
    let task =
        |task: &str| EventPayload::Task(TaskEvent { task: task.into(), action: task_event::Action::Start.into() });
    let failure = match upgrade.state {
        State::Writing => return task("writeSlot"),
        State::Draining => return task("cordonAndDrainNode"),
        State::Rebooting => return task("switchSlot"),
        State::Trial => return task("trial"),
        State::Prepared | State::Succeeded => None,
        State::FellBack => Some(format!("the node fell back to {}: {}", upgrade.from, upgrade.reason)),
        State::Failed => Some(upgrade.reason.clone()),
    };
    let error = failure.map(|message| corten_api::common::Error { message, ..Default::default() });
    EventPayload::Sequence(SequenceEvent {
        sequence: "upgrade".into(),
        action: sequence_event::Action::Stop.into(),
        error,
    })
}

impl EventLog {
    pub fn record(store: &Store) -> Self {
        let log = Self { history: Arc::new(watch::Sender::new(VecDeque::new())), store: store.clone() };
        log.on_change(|log, _, activity: &Activity| {
            activity.latest.iter().for_each(|upgrade| log.add(&upgrade_event(upgrade), upgrade.actor_id.clone()));
        });
        log.follow(machine_event);
        log.follow(service_event);
        log.follow(power_event);
        log
    }

    fn follow<R: Resource>(&self, describe: fn(&str, &R) -> EventPayload) {
        self.on_change(move |log, id, spec| log.add(&describe(id, spec), log.actor_id()));
    }

    fn on_change<R: Resource>(&self, tell: impl Fn(&Self, &str, &R) + Send + Sync + 'static) {
        let (log, (present, mut changes)) = (self.clone(), self.store.watch(R::DEFINITION));
        tokio::spawn(async move {
            let add = |entry: crate::runtime::Entry| entry.spec().map(|spec| tell(&log, &entry.id, &spec));
            present.into_iter().for_each(|entry| _ = add(entry));
            loop {
                match changes.recv().await {
                    Ok(Change::Created(entry) | Change::Updated(entry)) => _ = add(entry),
                    Ok(Change::Destroyed(_)) | Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                }
            }
        });
    }

    /// Of the operation that is taking the node down. Empty if there is none.
    fn actor_id(&self) -> String {
        let upgrade = || Some(Activity::current(&self.store)?.departure()?.actor_id.clone());
        PowerOperation::current(&self.store).map(|operation| operation.id.clone()).or_else(upgrade).unwrap_or_default()
    }

    fn add(&self, payload: &EventPayload, actor_id: String) {
        self.history.send_modify(|history| {
            let (number, time) = (history.back().map_or(0, |last| last.number + 1), SystemTime::now());
            if history.len() == KEPT_EVENTS {
                history.pop_front();
            }
            let event = Event { metadata: None, data: Some(payload.to_any()), id: event_id(time, number), actor_id };
            history.push_back(Recorded { number, time, event });
        });
    }

    fn first_wanted(&self, request: &EventsRequest) -> u64 {
        let history = self.history.borrow();
        let end = history.back().map_or(0, |last| last.number + 1);
        let first =
            |is_wanted: &dyn Fn(&Recorded) -> bool| history.iter().find(|it| is_wanted(it)).map_or(end, |it| it.number);
        if !request.tail_id.is_empty() {
            first(&|recorded| recorded.event.id > request.tail_id)
        } else if let Ok(seconds @ 1..) = u64::try_from(request.tail_seconds) {
            first(&|recorded| recorded.time.elapsed().unwrap_or_default() <= Duration::from_secs(seconds))
        } else {
            let asked = u64::try_from(request.tail_events).map_or(0, |count| end.saturating_sub(count));
            // A client subscribes while it asks for the operation, and the operation may have won.
            let actor_id = self.actor_id();
            asked.min(first(&|recorded| !actor_id.is_empty() && recorded.event.actor_id == actor_id))
        }
    }

    pub fn subscribe(&self, request: EventsRequest) -> Replies<Event> {
        let events =
            stream::unfold((self.history.subscribe(), self.first_wanted(&request)), async |(mut history, next)| {
                let (event, number) = {
                    let history = history
                        .wait_for(|history| history.back().is_some_and(|last| last.number >= next))
                        .await
                        .ok()?;
                    let recorded = history.get(history.partition_point(|recorded| recorded.number < next))?;
                    (recorded.event.clone(), recorded.number)
                };
                Some((event, (history, number + 1)))
            });
        let actor = request.with_actor_id;
        let events = events.filter(move |event| std::future::ready(actor.is_empty() || event.actor_id == actor));
        // Clients throw the first message away.
        stream::iter([Event::default()]).chain(events).map(Ok).boxed()
    }
}
