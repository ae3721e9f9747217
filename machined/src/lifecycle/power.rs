//! Going down: pods, then services, then init. Each step has a deadline, and init has the last one.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use corten_node::init_request::{InitRequest, PowerAction};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::reset::{self, Reset};
use crate::containers::{self, Component, Containerd};
use crate::logs::Logs;
use crate::runtime::{Definition, Resource, Store};
use crate::services::{Order, ServiceStatus, SupervisorHandle, system};

/// Lets the next machined finish what this one began.
const RECORD: &str = "/run/corten/power-operation.json";

const HAND_OVER_DEADLINE: Duration = Duration::from_secs(5);
const KUBELET_DEADLINE: Duration = Duration::from_secs(12);
const LONGEST_POD_GRACE: Duration = Duration::from_secs(30);
const PODS_DEADLINE: Duration = Duration::from_secs(40);
const SERVICES_DEADLINE: Duration = Duration::from_secs(50);
/// init acts after this long, whatever has become of machined.
const WHOLE_DEADLINE_SECONDS: u32 = 120;
/// A waiting client subscribes to events while it sends the request, and must get to see the last one.
const API_LINGER: Duration = Duration::from_millis(500);

/// A reboot, shutdown or reset that is under way.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PowerOperation {
    pub id: String,
    pub action: PowerAction,
    /// Whether pods and services are killed without being asked to stop.
    pub forced: bool,
    pub reset: Option<Reset>,
    /// It is over, but for init's part.
    pub services_stopped: bool,
    /// Why the reset failed.
    pub failure: Option<String>,
}

impl PowerOperation {
    const ID: &str = "current";

    pub fn current(store: &Store) -> Option<std::sync::Arc<Self>> {
        store.get(Self::ID)
    }

    fn new(id: String, action: PowerAction) -> Self {
        Self { id, action, forced: false, reset: None, services_stopped: false, failure: None }
    }
}

impl Resource for PowerOperation {
    const DEFINITION: Definition = Definition::new("runtime", "PowerOperations.runtime.corten.dev", "PowerOperation")
        .columns(&[("Action", "{.action}")]);
}

#[derive(Clone)]
pub struct Power {
    store: Store,
    supervisor: SupervisorHandle,
    logs: Logs,
}

fn tell_init(action: PowerAction, within_seconds: u32) {
    if let Err(error) = (InitRequest::Power { action, within_seconds }).send() {
        tracing::error!("telling init to {action:?}: {error}");
    }
}

impl Power {
    /// Takes up an operation that an earlier machined left unfinished.
    pub fn resume(store: Store, supervisor: SupervisorHandle, logs: Logs) -> Self {
        let power = Self { store, supervisor, logs };
        power.store.register::<PowerOperation>();
        if let Some(operation) = std::fs::read(RECORD).ok().and_then(|record| serde_json::from_slice(&record).ok()) {
            power.start(operation);
        }
        power
    }

    /// Returns the operation under way, which is an earlier one if there is one.
    pub fn begin(&self, action: PowerAction, forced: bool) -> PowerOperation {
        self.begin_as(uuid::Uuid::new_v4().to_string(), action, forced)
    }

    /// As a step of the operation with this id.
    pub fn begin_as(&self, id: String, action: PowerAction, forced: bool) -> PowerOperation {
        if let Some(earlier) = PowerOperation::current(&self.store) {
            if forced && earlier.action == action {
                tell_init(action, 1);
            }
            return (*earlier).clone();
        }
        let operation = PowerOperation { forced, ..PowerOperation::new(id, action) };
        self.start(operation.clone());
        operation
    }

    /// Returns the operation's id.
    pub fn reset(&self, action: PowerAction, reset: Reset) -> anyhow::Result<String> {
        ensure!(PowerOperation::current(&self.store).is_none(), "the node is going down; try again when it is back");
        let id = uuid::Uuid::new_v4().to_string();
        self.start(PowerOperation { reset: Some(reset), ..PowerOperation::new(id.clone(), action) });
        Ok(id)
    }

    fn record(&self, operation: &PowerOperation) {
        let record = serde_json::json!(operation).to_string();
        // Without the record, init's deadline still ends the matter.
        let _ = corten_node::fs::replace(Path::new(RECORD), record.as_bytes(), 0o600, None);
        self.store.put(PowerOperation::ID, operation.clone());
    }

    fn start(&self, mut operation: PowerOperation) {
        tracing::info!("going down: {:?}", operation.action);
        self.record(&operation);
        tell_init(
            operation.action,
            WHOLE_DEADLINE_SECONDS + operation.reset.as_ref().map_or(0, |_| reset::EXTRA_SECONDS),
        );
        let power = self.clone();
        tokio::spawn(async move {
            if !operation.services_stopped {
                power.wind_down(&mut operation).await;
                operation.services_stopped = true;
                power.record(&operation);
            }
            sleep(API_LINGER).await;
            tell_init(operation.action, 0);
        });
    }

    async fn wind_down(&self, operation: &mut PowerOperation) {
        if let Some(reset) = operation.reset.as_mut().filter(|reset| reset.drain) {
            if let Err(error) = crate::kubernetes::drain(&self.store).await {
                tracing::warn!("going on without the drain: {error:#}");
            }
            if reset.wipe.takes_identity_or_data()
                && let Err(error) = crate::etcd::leave_for_reset(&self.store).await
            {
                tracing::warn!("going on without leaving etcd: {error:#}");
            }
            reset.drain = false;
            self.record(operation);
        }
        if operation.reset.as_ref().is_some_and(|reset| reset.wipe.erases_state()) {
            crate::cluster::leave(&self.store).await;
        }
        if !operation.forced {
            step("leading etcd", HAND_OVER_DEADLINE, crate::etcd::hand_over(&self.store)).await;
            if operation.reset.is_none() {
                crate::upgrade::prepare_kernel_arguments().await;
            }
            self.stop_pods_and_services().await;
        }
        if let Some(Reset { wipe, .. }) = operation.reset.clone()
            && let Err(error) = reset::erase(&self.store, self.logs.clone(), wipe).await
        {
            tracing::error!("the reset failed: {error:#}");
            // A node that is off could not be asked again.
            operation.action = PowerAction::Reboot;
            operation.failure = Some(format!("{error:#}. The node reboots"));
        }
    }

    async fn stop_pods_and_services(&self) {
        // The kubelet goes first, or it would start the containers again.
        let kubelet = Component::Kubelet.name();
        self.supervisor.order(kubelet, Order::Stop);
        step("the kubelet", KUBELET_DEADLINE, self.stopped(|service| service == kubelet)).await;

        if self.store.get::<ServiceStatus>(containers::SERVICE).is_some_and(|status| status.running) {
            let stop = async { Containerd::connect().await?.stop_containers(LONGEST_POD_GRACE).await };
            step("pods", PODS_DEADLINE, stop).await;
        }

        self.supervisor.stop_all_but(system::APID);
        step("services", SERVICES_DEADLINE, self.stopped(|service| service != system::APID)).await;
    }

    async fn stopped(&self, is_meant: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let none_runs = |store: &Store| {
            let services = store.list::<ServiceStatus>();
            // apid always has a status: an empty list is from a supervisor that has not had its first pass.
            let runs = services.is_empty() || services.iter().any(|(name, status)| is_meant(name) && status.running);
            (!runs).then_some(Ok(()))
        };
        self.store.wait_for::<ServiceStatus, _>(none_runs).await
    }
}

async fn step(what: &str, deadline: Duration, work: impl Future<Output = anyhow::Result<()>>) {
    match timeout(deadline, work).await {
        Ok(Ok(())) => tracing::info!("stopped {what}"),
        Ok(Err(error)) => tracing::warn!("stopping {what}: {error:#}"),
        Err(_) => tracing::warn!("gave up waiting for {what} to stop after {} s", deadline.as_secs()),
    }
}
