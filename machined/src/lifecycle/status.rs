//! Sums up how the node is.

use corten_config::Cni;
use corten_node::init_request::PowerAction;
use serde::Serialize;

use super::{ApiTrust, PowerOperation};
use crate::facts::{ephemeral_is_ready, kubernetes_config};
use crate::kubernetes::KubernetesNode;
use crate::machine_config::MachineConfig;
use crate::runtime::{Condition, ConditionState, Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::ServiceStatus;
use crate::upgrade::{self, Activity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Maintenance,
    Installing,
    Booting,
    Running,
    Upgrading,
    Resetting,
    Rebooting,
    #[serde(rename = "shutting down")]
    ShuttingDown,
}

impl std::fmt::Display for Stage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unmet {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Readiness {
    pub ready: bool,
    /// Causes before their effects.
    pub unmet_conditions: Vec<Unmet>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MachineStatus {
    pub stage: Stage,
    pub status: Readiness,
}

impl MachineStatus {
    pub const ID: &str = "machine";
}

impl Resource for MachineStatus {
    const DEFINITION: Definition = Definition::new("runtime", "MachineStatuses.runtime.talos.dev", "MachineStatus")
        .columns(&[("Stage", "{.stage}"), ("Ready", "{.status.ready}")]);
}

/// Exists while the first config is being written to a disk.
#[derive(PartialEq, Serialize)]
pub struct Installation {
    pub plan: String,
}

impl Installation {
    pub const ID: &str = "current";
}

impl Resource for Installation {
    const DEFINITION: Definition =
        Definition::new("runtime", "Installations.runtime.corten.dev", "Installation").columns(&[("Plan", "{.plan}")]);
}

/// The order in which services come up. Others follow these.
const START_ORDER: [&str; 5] = ["apid", "containerd", "etcd", "kube-apiserver", "kubelet"];

fn unmet(store: &Store) -> Vec<Unmet> {
    let mut unmet = Vec::new();
    let mut add = |name: &str, reason: &str| unmet.push(Unmet { name: name.to_owned(), reason: reason.to_owned() });
    for (name, condition) in store.list::<Condition>() {
        if condition.state == ConditionState::Failing {
            add(&name, &condition.reason);
        }
    }
    if MachineConfig::active(store).is_none() {
        add("config", "Waiting for one to be applied (`osctl apply-config`)");
    } else if !ephemeral_is_ready(store) {
        add("EPHEMERAL", "It is not mounted yet");
    }
    let mut services = store.list::<ServiceStatus>();
    services.sort_by_key(|(name, _)| START_ORDER.iter().position(|first| first == name).unwrap_or(usize::MAX));
    for (name, status) in services.iter().filter(|(_, status)| !status.healthy) {
        add(name, status.reason());
    }
    if let Some(active) = kubernetes_config(store).filter(|active| active.config.registers_node()) {
        match KubernetesNode::own(store) {
            None => add("node", "It is not registered with Kubernetes"),
            Some(node) if node.ready => {}
            Some(node) if active.config.cluster.cni == Cni::None => {
                add("node", &format!("{} (the config leaves the CNI for you to install)", node.reason));
            }
            Some(node) => add("node", &node.reason),
        }
    }
    if upgrade::is_on_trial(store) {
        add("upgrade", "The new release is on trial");
    }
    unmet
}

pub struct StatusSummary;

impl Controller for StatusSummary {
    const NAME: &'static str = "machine-status";

    fn wire(wiring: &Wiring) {
        wiring.input::<Condition>().input::<ServiceStatus>().input::<KubernetesNode>().input::<ApiTrust>();
        wiring.input::<MachineConfig>().input::<crate::storage::VolumeStatus>();
        wiring.input::<PowerOperation>().input::<Installation>().input::<Activity>().output::<MachineStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let operation = PowerOperation::current(pass);
        let stage = match operation.as_ref().map(|operation| operation.action) {
            _ if operation.is_some_and(|operation| operation.reset.is_some()) => Stage::Resetting,
            Some(PowerAction::Reboot) => Stage::Rebooting,
            Some(PowerAction::PowerOff) => Stage::ShuttingDown,
            None if pass.get::<Installation>(Installation::ID).is_some() => Stage::Installing,
            None if Activity::current(pass).is_some_and(|it| it.departure().is_some()) => Stage::Upgrading,
            None if pass.get::<ApiTrust>(ApiTrust::ID).is_none() => Stage::Maintenance,
            None if ephemeral_is_ready(pass) => Stage::Running,
            None => Stage::Booting,
        };
        let unmet_conditions = unmet(pass);
        let ready = stage == Stage::Running && unmet_conditions.is_empty();
        pass.put(MachineStatus::ID, MachineStatus { stage, status: Readiness { ready, unmet_conditions } });
        Ok(())
    }
}
