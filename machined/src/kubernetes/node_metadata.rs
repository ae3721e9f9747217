//! Keeps the labels, annotations and taints of the config on the Node, and takes off those that left it.

use std::collections::BTreeMap;

use corten_config::{Config, kubelet_may_set_label};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::client::{Client, when_api_is_ready};
use super::node::{KubernetesNode, NODES};
use crate::facts::NodeFacts;
use crate::runtime::{Controller, Pass, Wiring};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The annotation that holds [`Owned`]. The last part is the format's version.
const OWNED: &str = "corten.dev/owned-v1";

/// The keys that came from a config. Others are never touched.
#[derive(Default, Serialize, Deserialize)]
struct Owned {
    labels: Vec<String>,
    annotations: Vec<String>,
    taints: Vec<String>,
}

#[derive(Default)]
struct Wanted {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    taints: Vec<Value>,
}

pub fn wanted_taints(config: &Config) -> Vec<Value> {
    let mut taints: Vec<Value> = Vec::new();
    for taint in &config.machine.node_taints {
        taints.push(json!({ "key": taint.key, "effect": taint.effect.as_str() }));
        // The API server drops an empty value, and ours must compare equal to its.
        if let Some(last) = taints.last_mut().filter(|_| !taint.value.is_empty()) {
            last["value"] = json!(taint.value);
        }
    }
    let keeps_pods_off = config.control_plane.as_ref().is_some_and(|plane| !plane.allow_scheduling);
    if keeps_pods_off && !taints.iter().any(|taint| taint["key"] == CONTROL_PLANE) {
        taints.push(json!({ "key": CONTROL_PLANE, "effect": "NoSchedule" }));
    }
    taints
}

/// What Kubernetes tells taints apart by.
fn taint_id(taint: &Value) -> String {
    format!("{}:{}", taint["key"].as_str().unwrap_or_default(), taint["effect"].as_str().unwrap_or_default())
}

fn map_patch(
    current: &BTreeMap<String, String>,
    wanted: &BTreeMap<String, String>,
    owned: &[String],
) -> Map<String, Value> {
    let stale = owned.iter().filter(|key| current.contains_key(*key) && !wanted.contains_key(*key));
    let changed = wanted.iter().filter(|(key, value)| current.get(*key) != Some(value));
    stale.map(|key| (key.clone(), Value::Null)).chain(changed.map(|(key, value)| (key.clone(), json!(value)))).collect()
}

/// A JSON merge patch, unless there is nothing to change.
fn plan(node: &KubernetesNode, wanted: &Wanted) -> Option<Value> {
    let owned: Owned = node.annotations.get(OWNED).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let now_owned = Owned {
        labels: wanted.labels.keys().cloned().collect(),
        annotations: wanted.annotations.keys().cloned().collect(),
        taints: wanted.taints.iter().map(taint_id).collect(),
    };
    let mut annotations = wanted.annotations.clone();
    annotations.insert(OWNED.to_owned(), json!(now_owned).to_string());
    let labels = map_patch(&node.labels, &wanted.labels, &owned.labels);
    let annotations = map_patch(&node.annotations, &annotations, &owned.annotations);

    let same = |a: &Value, b: &Value| taint_id(a) == taint_id(b) && a["value"] == b["value"];
    let is_ours = |taint: &Value| owned.taints.iter().chain(&now_owned.taints).any(|id| *id == taint_id(taint));
    let mut taints = node.taints.clone();
    taints.retain(|taint| !is_ours(taint) || wanted.taints.iter().any(|wanted| same(wanted, taint)));
    taints.extend(wanted.taints.iter().filter(|wanted| !node.taints.iter().any(|taint| same(wanted, taint))).cloned());

    let mut patch = json!({ "metadata": { "labels": labels, "annotations": annotations } });
    if taints != node.taints {
        // The list is replaced whole, which must fail if someone else has just changed it.
        patch["metadata"]["resourceVersion"] = json!(node.resource_version);
        patch["spec"] = json!({ "taints": taints });
    } else if labels.is_empty() && annotations.is_empty() {
        return None;
    }
    Some(patch)
}

/// NodeRestriction forbids them, and one such change would have the whole patch refused.
fn take_what_a_worker_may_not_change(patch: &mut Value) -> Vec<String> {
    let mut taken = Vec::new();
    if let Some(labels) = patch["metadata"]["labels"].as_object_mut() {
        taken.extend(labels.keys().filter(|key| !kubelet_may_set_label(key)).map(|key| format!("the label {key}")));
        labels.retain(|key, _| kubelet_may_set_label(key));
    }
    taken.extend(patch.as_object_mut().and_then(|patch| patch.remove("spec")).map(|_| "the taints".to_owned()));
    taken
}

pub struct NodeMetadata;

impl Controller for NodeMetadata {
    const NAME: &'static str = "kubernetes-node-metadata";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<KubernetesNode>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(node) = when_api_is_ready(pass).filter(|node| node.config().registers_node()) else { return Ok(()) };
        let Some(object) = pass.get::<KubernetesNode>(&node.name) else {
            pass.waiting("the node to register");
            return Ok(());
        };
        let machine = &node.config().machine;
        let mut labels = machine.node_labels.clone();
        labels.extend(node.is_control_plane().then(|| (CONTROL_PLANE.to_owned(), String::new())));
        let wanted =
            Wanted { labels, annotations: machine.node_annotations.clone(), taints: wanted_taints(node.config()) };
        let Some(mut patch) = plan(&object, &wanted) else { return Ok(()) };
        if !node.is_control_plane() {
            for change in take_what_a_worker_may_not_change(&mut patch) {
                pass.waiting(format!("an admin to change {change}: Kubernetes does not let a worker"));
            }
        }
        if ["labels", "annotations"].iter().any(|map| patch["metadata"][map] != json!({})) || patch["spec"].is_object()
        {
            Client::connect(&node).await?.merge(&format!("{NODES}/{}", node.name), &patch).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn patched(node: &KubernetesNode, patch: &Value) -> KubernetesNode {
        let mut object = json!({ "metadata": { "labels": node.labels, "annotations": node.annotations }, "spec": { "taints": node.taints } });
        json_patch::merge(&mut object, patch);
        KubernetesNode {
            labels: serde_json::from_value(object["metadata"]["labels"].take()).unwrap(),
            annotations: serde_json::from_value(object["metadata"]["annotations"].take()).unwrap(),
            taints: serde_json::from_value(object["spec"]["taints"].take()).unwrap(),
            ..KubernetesNode::default()
        }
    }

    fn wanted(pairs: &BTreeMap<String, String>) -> Wanted {
        let taints = pairs.iter().map(|(key, value)| json!({ "key": key, "value": value, "effect": "NoSchedule" }));
        Wanted { labels: pairs.clone(), annotations: pairs.clone(), taints: taints.collect() }
    }

    #[test]
    fn a_worker_leaves_out_only_what_would_be_refused() {
        let labels = ["rack", "a.io/b", "notk8s.io/a", "node.kubernetes.io/a", "topology.kubernetes.io/zone"];
        let labels = labels.into_iter().chain(["node-role.kubernetes.io/worker"]);
        let pairs = labels.map(|key| (key.to_owned(), "x".to_owned())).collect();
        let mut patch = plan(&KubernetesNode::default(), &wanted(&pairs)).unwrap();
        let taken = take_what_a_worker_may_not_change(&mut patch);
        assert_eq!(taken, ["the label node-role.kubernetes.io/worker", "the taints"]);
        assert_eq!(patch["metadata"]["labels"].as_object().unwrap().len(), 5);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_patch_is_enough_and_spares_what_others_set(configs in prop::collection::vec(prop::collection::btree_map("[abc]", "[xy]", 0..3), 1..5)) {
            let foreign: BTreeMap<_, _> = [("foreign".to_owned(), "x".to_owned())].into();
            let Wanted { labels, annotations, taints } = wanted(&foreign);
            let mut node = KubernetesNode { labels, annotations, taints, ..KubernetesNode::default() };
            for mut pairs in configs {
                if let Some(patch) = plan(&node, &wanted(&pairs)) {
                    node = patched(&node, &patch);
                }
                prop_assert_eq!(plan(&node, &wanted(&pairs)), None);
                pairs.extend(foreign.clone());
                let mut taints = node.taints.clone();
                taints.sort_by_key(taint_id);
                prop_assert_eq!(&node.labels, &pairs);
                prop_assert_eq!(taints, wanted(&pairs).taints);
            }
        }
    }
}
