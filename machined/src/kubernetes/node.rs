//! Follows this node's Node object.

use std::collections::BTreeMap;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::{Client, when_api_is_ready};
use crate::containers::Component;
use crate::facts::NodeFacts;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{Order, ServiceStatus, SupervisorHandle, is_ready};
use crate::task::OwnedTask;

pub const NODES: &str = "/api/v1/nodes";

/// The id is the node's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KubernetesNode {
    pub ready: bool,
    pub reason: String,
    pub kubelet_version: String,
    pub pod_subnets: Vec<IpNet>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Value>,
    #[serde(skip)]
    pub resource_version: String,
}

impl Resource for KubernetesNode {
    const DEFINITION: Definition = Definition::new("k8s", "NodeStatuses.kubernetes.talos.dev", "NodeStatus")
        .columns(&[("Ready", "{.ready}"), ("Reason", "{.reason}")]);
}

fn field<T: for<'a> Deserialize<'a> + Default>(object: &Value, pointer: &str) -> T {
    object.pointer(pointer).and_then(|value| T::deserialize(value).ok()).unwrap_or_default()
}

impl KubernetesNode {
    fn from_object(object: &Value, boot_id: &str) -> Self {
        let conditions: Vec<Value> = field(object, "/status/conditions");
        let condition = conditions.iter().find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
        // After a power cut the object still says what was true before it.
        let is_current = field::<String>(object, "/status/nodeInfo/bootID") == boot_id;
        Self {
            ready: is_current && condition["status"] == "True",
            reason: if is_current {
                field(condition, "/message")
            } else {
                "the kubelet has not reported since the boot".to_owned()
            },
            kubelet_version: field(object, "/status/nodeInfo/kubeletVersion"),
            pod_subnets: field(object, "/spec/podCIDRs"),
            labels: field(object, "/metadata/labels"),
            annotations: field(object, "/metadata/annotations"),
            taints: field(object, "/spec/taints"),
            resource_version: field(object, "/metadata/resourceVersion"),
        }
    }

    pub fn own(store: &Store) -> Option<std::sync::Arc<Self>> {
        store.list().pop().map(|(_, node)| node)
    }
}

pub struct NodeWatch {
    supervisor: SupervisorHandle,
    /// With the name that it watches.
    watch: Option<(String, OwnedTask)>,
}

impl NodeWatch {
    pub fn new(supervisor: SupervisorHandle) -> Self {
        Self { supervisor, watch: None }
    }
}

impl Controller for NodeWatch {
    const NAME: &'static str = "kubernetes-node";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>().output::<KubernetesNode>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(node) = when_api_is_ready(pass) else {
            self.watch = None;
            pass.replace_all::<KubernetesNode>([]);
            return Ok(());
        };
        if self.watch.as_ref().is_some_and(|(name, task)| *name == node.name && !task.is_finished()) {
            return Ok(());
        }
        let client = Client::connect(&node).await?;
        let boot_id = procfs::sys::kernel::random::boot_id()?;
        let (name, store, waker, supervisor) =
            (node.name.clone(), Store::clone(pass), pass.waker(), self.supervisor.clone());
        let task = OwnedTask::spawn(async move {
            let report = |object: Option<&Value>| {
                let kubelet = Component::Kubelet.name();
                // A kubelet registers only once, so a Node that was deleted needs a new one.
                if object.is_none() && store.get::<KubernetesNode>(&name).is_some() && is_ready(&store, kubelet) {
                    supervisor.order(kubelet, Order::Restart);
                }
                store.replace_all(
                    object.map(|object| (name.clone(), KubernetesNode::from_object(object, boot_id.trim()))),
                );
            };
            if let Err(error) = client.watch(NODES, &name, report).await {
                tracing::info!("the watch on the Node ended: {error:#}");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            waker.wake();
        });
        self.watch = Some((node.name, task));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_from_an_earlier_boot_does_not_count() {
        let object = serde_json::json!({
            "spec": { "podCIDRs": ["10.244.0.0/24"] },
            "status": { "nodeInfo": { "bootID": "first" }, "conditions": [{ "type": "Ready", "status": "True" }] },
        });
        assert!(KubernetesNode::from_object(&object, "first").ready);
        let later = KubernetesNode::from_object(&object, "second");
        assert!(!later.ready);
        assert_eq!(later.pod_subnets, ["10.244.0.0/24".parse().unwrap()]);
    }
}
