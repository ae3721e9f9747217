use std::collections::VecDeque;
use std::time::SystemTime;

use serde::Serialize;

use crate::runtime::{Definition, Resource, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ServiceState {
    Waiting,
    Running,
    Stopping,
    /// Stopped on request.
    Finished,
    /// It ended by itself and is about to be started again.
    Failed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceEvent {
    pub time: SystemTime,
    pub state: ServiceState,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub state: ServiceState,
    pub running: bool,
    pub healthy: bool,
    /// No probe has answered yet.
    pub unknown: bool,
    pub health_message: String,
    #[serde(skip)]
    pub health_changed: SystemTime,
    pub pid: Option<i32>,
    /// How often it was started again in this boot.
    pub restarts: u32,
    /// The [`super::Program::fingerprint`] of what it last started. Empty before its first start in this boot.
    #[serde(skip)]
    pub program: String,
    /// Oldest first.
    #[serde(skip)]
    pub events: VecDeque<ServiceEvent>,
}

impl ServiceStatus {
    /// Why it is not ready, as far as the supervisor knows.
    pub fn reason(&self) -> &str {
        match self.events.back() {
            Some(event) if !self.running || self.health_message.is_empty() => &event.message,
            _ => &self.health_message,
        }
    }
}

impl Resource for ServiceStatus {
    const DEFINITION: Definition = Definition::new("runtime", "Services.v1alpha1.talos.dev", "Service")
        .aliases(&["svc"])
        .columns(&[("Running", "{.running}"), ("Healthy", "{.healthy}"), ("Restarts", "{.restarts}")]);
}

pub fn is_ready(store: &Store, service: &str) -> bool {
    store.get::<ServiceStatus>(service).is_some_and(|status| status.healthy)
}
