//! Listing and controlling services.

use std::time::Duration;

use corten_api::machine::{ServiceEvent, ServiceEvents, ServiceHealth, ServiceInfo, ServiceList};
use tonic::Status;

use super::{Node, timestamp};
use crate::lifecycle::PowerOperation;
use crate::runtime::Store;
use crate::services::{Order, ServiceState, ServiceStatus, system};

/// Longer than any service has to stop.
const ORDER_DEADLINE: Duration = Duration::from_secs(60);

pub fn health(status: &ServiceStatus) -> ServiceHealth {
    ServiceHealth {
        unknown: status.unknown,
        healthy: status.healthy,
        last_message: status.health_message.clone(),
        last_change: timestamp(status.health_changed),
    }
}

fn info(id: String, status: &ServiceStatus) -> ServiceInfo {
    let events = status.events.iter().map(|event| ServiceEvent {
        msg: event.message.clone(),
        state: format!("{:?}", event.state),
        ts: timestamp(event.time),
    });
    let events = Some(ServiceEvents { events: events.collect() });
    ServiceInfo { id, state: format!("{:?}", status.state), events, health: Some(health(status)) }
}

pub fn list(store: &Store) -> ServiceList {
    let services = store.list::<ServiceStatus>().into_iter().map(|(id, status)| info(id, &status));
    ServiceList { metadata: None, services: services.collect() }
}

pub fn unknown(what: &str, id: &str, known: impl IntoIterator<Item = String>) -> Status {
    Status::not_found(format!(
        "there is no {what} {id:?}; there are: {}",
        known.into_iter().collect::<Vec<_>>().join(", ")
    ))
}

/// Returns when the order has been carried out, with what to tell the caller.
pub async fn order(node: &Node, id: &str, order: Order) -> Result<String, Status> {
    let Some(before) = node.store.get::<ServiceStatus>(id) else {
        return Err(unknown("service", id, node.store.list::<ServiceStatus>().into_iter().map(|(id, _)| id)));
    };
    if PowerOperation::current(&node.store).is_some() {
        return Err(Status::failed_precondition("the node is going down"));
    }
    if id == system::APID && order != Order::Start {
        if order == Order::Stop {
            return Err(Status::invalid_argument(
                "apid cannot be stopped: nothing could start it again. Restart it instead",
            ));
        }
        // This reply has to pass through it first.
        let supervisor = node.supervisor.clone();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(500)).await;
            supervisor.order(system::APID, order);
        });
        return Ok(format!("Service {id:?} is restarting"));
    }

    node.supervisor.order(id, order);
    let outcome = |store: &Store| {
        let now = store.get::<ServiceStatus>(id)?;
        match order {
            Order::Stop => (!now.running).then(|| "stopped".to_owned()),
            Order::Start if now.state == ServiceState::Running => Some("started".to_owned()),
            Order::Restart if now.running && now.pid != before.pid => Some("restarted".to_owned()),
            _ => (now.state == ServiceState::Waiting).then(|| format!("will start when it can. {}", now.reason())),
        }
    };
    match tokio::time::timeout(ORDER_DEADLINE, node.store.wait_for::<ServiceStatus, _>(outcome)).await {
        Ok(outcome) => Ok(format!("Service {id:?} {outcome}")),
        Err(_) => Err(Status::deadline_exceeded(format!("{id} has not got there yet; see `osctl service {id}`"))),
    }
}
