//! The drain, by way of `reset`. A Node object without a machine stands for a second node.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::life::run_pods;
use crate::harness::{Cluster, Env, Provisioner, step};

pub fn a_drain_respects_budgets_and_spares_bare_pods(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        run_pods(cluster)?;
        let dns = cluster.kubectl("get pods -n kube-system -l k8s-app=kube-dns -o name").run()? + " -n kube-system";
        let is_leaving = |pod: &str| {
            anyhow::Ok(cluster.kubectl("get").words(pod).json()?["metadata"]["deletionTimestamp"].is_string())
        };
        let patch = |object: &str, patch: Value| {
            cluster.kubectl("patch --type merge").words(object).arg("-p").arg(patch.to_string()).run().map(drop)
        };
        step("a cordon that a drain left behind is lifted", || {
            let metadata = json!({ "annotations": { "corten.dev/cordoned": "true" } });
            let node = format!("node/{}", cluster.node().name);
            patch(&node, json!({ "metadata": metadata, "spec": { "unschedulable": true } }))?;
            cluster.eventually(|| expect_cordon(cluster, false))
        })?;
        step("a budget holds the drain, and is named", || {
            let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
            let other =
                json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "other" }, "status": status });
            cluster.kubectl("create pdb dns -n kube-system --selector k8s-app=kube-dns --min-available 1").run()?;
            cluster.kubectl("create -f -").input(&other).run()?;
            cluster.osctl("reset --yes --wait=false").run()?;
            cluster.eventually(|| cluster.osctl("get drains").prints(&["kube-system/coredns", "budget dns"]))?;
            ensure!(!is_leaving(&dns)?, "the DNS pod was evicted");
            expect_cordon(cluster, true)
        })?;
        step("without the budget only the Deployment's pod is evicted", || {
            // The finalizer keeps the node up for the checks.
            patch(&dns, json!({ "metadata": { "finalizers": ["corten.test/hold"] } }))?;
            cluster.kubectl("delete pdb dns -n kube-system").run()?;
            cluster.eventually(|| {
                ensure!(is_leaving(&dns)?, "the DNS pod stays");
                Ok(())
            })?;
            ensure!(!is_leaving("pod/web")?, "a pod without a controller was evicted");
            patch(&dns, json!({ "metadata": { "finalizers": null } }))
        })?;
        step("the reset goes on", || cluster.eventually(|| cluster.osctl_insecure("version").run().map(drop)))
    })
}

fn expect_cordon(cluster: &Cluster, expected: bool) -> Result<()> {
    let spec = cluster.kubectl("get node").arg(&cluster.node().name).json()?["spec"].take();
    ensure!((spec["unschedulable"] == true) == expected, "the node has the spec {spec}");
    Ok(())
}
