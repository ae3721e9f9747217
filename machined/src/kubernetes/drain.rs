//! Emptying this node before it goes down, and opening it again afterwards.
//!
//! A pod is evicted only if something will make it again and another node could take it. The others
//! are stopped with the node and start with it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::client::{Client, may_call_api, when_api_is_ready};
use super::node::{KubernetesNode, NODES};
use crate::facts::NodeFacts;
use crate::http::Refusal;
use crate::lifecycle::PowerOperation;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::ServiceStatus;

/// Marks a cordon as ours. No other is ever lifted.
const OUR_CORDON: &str = "corten.dev/cordoned";
const DEADLINE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_secs(1);

/// Exists while a drain runs.
#[derive(PartialEq, Serialize)]
struct Drain {
    reason: String,
}

impl Resource for Drain {
    const DEFINITION: Definition =
        Definition::new("k8s", "Drains.kubernetes.corten.dev", "Drain").columns(&[("Waiting for", "{.reason}")]);
}

/// Ends the [`Drain`] also when the caller is cancelled.
struct Running<'a> {
    store: &'a Store,
    id: String,
}

impl Running<'_> {
    fn waits_for(&self, reason: &str) {
        self.store.put(&self.id, Drain { reason: reason.to_owned() });
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.store.remove::<Drain>(&self.id);
    }
}

#[derive(Debug, PartialEq)]
enum Fate {
    Stays,
    Evicted,
    /// Its work would be lost.
    Blocks,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn fate(pod: &Value) -> Fate {
    let owner = items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
    match (owner.and_then(|owner| owner["kind"].as_str()), pod["status"]["phase"].as_str()) {
        // The Node is the owner of a mirror pod.
        (None | Some("DaemonSet" | "Node"), _) | (_, Some("Succeeded" | "Failed")) => Fate::Stays,
        (Some("Job"), Some("Running")) => Fate::Blocks,
        (Some("Job"), _) => Fate::Stays,
        _ => Fate::Evicted,
    }
}

fn takes_pods(node: &Value) -> bool {
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    node["spec"]["unschedulable"] != true && items(&node["status"]["conditions"]).iter().any(is_ready)
}

fn identity(object: &Value) -> (&str, &str) {
    ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default()).into()
}

async fn list(client: &mut Client, path: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_json::from_value(client.get(path).await?.context("the API server has no such list")?["items"].take())?)
}

/// Returns why the pod may not go yet, if it may not.
async fn evict(client: &mut Client, pod: &Value, dry_run: bool) -> anyhow::Result<Option<String>> {
    let (namespace, name) = identity(pod);
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "namespace": namespace, "name": name },
        "deleteOptions": { "dryRun": dry_run.then_some(["All"]), "preconditions": { "uid": pod["metadata"]["uid"] } },
    });
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
    let Err(error) = client.create(&path, &eviction).await else { return Ok(None) };
    match error.downcast_ref::<Refusal>().map(|refusal| refusal.status) {
        // With a conflict, the name now belongs to a later pod.
        Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => Ok(None),
        Some(StatusCode::TOO_MANY_REQUESTS) => {
            Ok(Some(format!("pod {namespace}/{name}, whose eviction is refused ({error})")))
        }
        _ => Err(error.context(format!("evicting pod {namespace}/{name}"))),
    }
}

/// Evicts what may go now. Returns what the drain still waits for.
async fn advance(client: &mut Client, node: &str) -> anyhow::Result<Option<String>> {
    let pods = list(client, &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await?;
    let with_fate = |wanted: Fate| pods.iter().filter(move |pod| fate(pod) == wanted);
    if let Some((namespace, name)) = with_fate(Fate::Blocks).map(identity).next() {
        return Ok(Some(format!("pod {namespace}/{name}, whose Job is still running")));
    }
    // All are tried before any goes, so that a node which cannot be drained loses none.
    let to_evict: Vec<_> =
        with_fate(Fate::Evicted).filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).collect();
    for dry_run in [true, false] {
        for pod in &to_evict {
            if let Some(obstacle) = evict(client, pod, dry_run).await? {
                return Ok(Some(obstacle));
            }
        }
    }
    if let Some((namespace, name)) = with_fate(Fate::Evicted).map(identity).next() {
        return Ok(Some(format!("pod {namespace}/{name} to stop")));
    }
    let has_claim =
        |pod: &Value| items(&pod["spec"]["volumes"]).iter().any(|it| it["persistentVolumeClaim"].is_object());
    let object = client.get(&format!("{NODES}/{node}")).await?.unwrap_or_default();
    let volume = items(&object["status"]["volumesInUse"]).first().filter(|_| !pods.iter().any(has_claim));
    Ok(volume.map(|volume| format!("volume {volume} to be unmounted")))
}

async fn set_cordon(client: &mut Client, node: &str, version: &Value, cordoned: bool) -> anyhow::Result<()> {
    let patch = json!({
        "metadata": { "resourceVersion": version, "annotations": { OUR_CORDON: cordoned.then_some("true") } },
        "spec": { "unschedulable": cordoned.then_some(true) },
    });
    client.merge(&format!("{NODES}/{node}"), &patch).await
}

/// Leaves a cordon that is there as it is, and so to whoever set it.
async fn change_cordon(client: &mut Client, node: &str, cordoned: bool) -> anyhow::Result<()> {
    let mut attempts_left = 5;
    loop {
        let Some(object) = client.get(&format!("{NODES}/{node}")).await? else { return Ok(()) };
        let is_ours = object["metadata"]["annotations"][OUR_CORDON].is_string();
        if if cordoned { object["spec"]["unschedulable"] == true } else { !is_ours } {
            return Ok(());
        }
        match set_cordon(client, node, &object["metadata"]["resourceVersion"], cordoned).await {
            Err(error) if attempts_left > 0 && Refusal::is(&error, StatusCode::CONFLICT) => attempts_left -= 1,
            result => return result,
        }
    }
}

async fn empty(client: &mut Client, facts: &NodeFacts, running: &Running<'_>) -> anyhow::Result<()> {
    let node = &facts.name;
    change_cordon(client, node, true).await.context("cordoning the node")?;
    if !list(&mut Client::observer(facts).await?, NODES).await?.iter().any(takes_pods) {
        tracing::info!("no other node takes pods, so none is evicted");
        return Ok(());
    }
    let deadline = Instant::now() + DEADLINE;
    while let Some(obstacle) = advance(client, node).await? {
        if Instant::now() >= deadline {
            bail!("waited {} s for {obstacle}", DEADLINE.as_secs());
        }
        running.waits_for(&obstacle);
        sleep(POLL).await;
    }
    Ok(())
}

/// Cordons the node and moves its pods off. The cordon stays for as long as an upgrade or a power
/// operation is under way; after a failure it is lifted at once.
pub async fn drain(store: &Store) -> anyhow::Result<()> {
    // A node whose Kubernetes is broken must still be able to take the upgrade that mends it.
    let is_up = |node: &NodeFacts| {
        may_call_api(store, node) && (node.is_control_plane() || KubernetesNode::own(store).is_some())
    };
    let Some(node) = NodeFacts::gather(store).ok().filter(is_up) else {
        tracing::info!("the API server is not running, so the node is not drained");
        return Ok(());
    };
    let running = Running { store, id: uuid::Uuid::new_v4().to_string() };
    running.waits_for("the cordon");
    let drained = empty(&mut Client::connect(&node).await?, &node, &running).await;
    if drained.is_err() {
        // If this fails too, the controller does it.
        let _ = async { change_cordon(&mut Client::connect(&node).await?, &node.name, false).await }.await;
    }
    drained.context("draining the node")
}

pub struct Uncordon;

impl Controller for Uncordon {
    const NAME: &'static str = "kubernetes-uncordon";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>().input::<KubernetesNode>().output::<Drain>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let is_ours = |node: Arc<KubernetesNode>| node.annotations.contains_key(OUR_CORDON);
        if !KubernetesNode::own(pass).is_some_and(is_ours) {
            return Ok(());
        }
        let Some(node) = when_api_is_ready(pass) else { return Ok(()) };
        if !pass.list::<Drain>().is_empty()
            || PowerOperation::current(pass).is_some()
            || crate::upgrade::is_under_way(pass)
        {
            pass.waiting("the operation that cordoned the node to end");
            pass.recheck_in(POLL);
            return Ok(());
        }
        change_cordon(&mut Client::connect(&node).await?, &node.name, false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_will_be_made_again_elsewhere_is_evicted() {
        let of = |kind: &str, phase: &str| {
            let owners = [json!({ "kind": "Other" }), json!({ "kind": kind, "controller": true })];
            fate(&json!({ "metadata": { "ownerReferences": owners }, "status": { "phase": phase } }))
        };
        assert_eq!(fate(&json!({ "status": { "phase": "Running" } })), Fate::Stays);
        assert_eq!([of("ReplicaSet", "Running"), of("StatefulSet", "Pending")], [Fate::Evicted, Fate::Evicted]);
        assert_eq!([of("DaemonSet", "Running"), of("Node", "Running")], [Fate::Stays, Fate::Stays]);
        assert_eq!(
            ["Running", "Pending", "Succeeded"].map(|phase| of("Job", phase)),
            [Fate::Blocks, Fate::Stays, Fate::Stays]
        );
    }
}
