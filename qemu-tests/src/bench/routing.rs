//! One call beside a call to thirty nodes, all through one control plane. Kubernetes is off.

use anyhow::{Result, ensure};

use super::Samples;
use crate::harness::{Env, Provisioner, WITHOUT_KUBERNETES};

const RUNS: usize = 21;

pub fn run(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Provisioner::Sandbox, "--workers 29 --config-patch @off.yaml", |cluster| {
        let all: Vec<_> = cluster.nodes.iter().map(|node| node.cluster_address.as_str()).collect();
        for (what, targets) in [("the endpoint itself", &all[..1]), ("1 worker", &all[1..2]), ("30 nodes", &all[..])] {
            let words = format!("version -e {} -n {}", cluster.node().address, targets.join(","));
            // It also opens the connections that the endpoint keeps.
            let first = cluster.eventually(|| cluster.osctl(&words).run())?;
            ensure!(targets.iter().all(|target| first.contains(target)), "a node is missing from:\n{first}");
            Samples::take(RUNS, || Ok(cluster.osctl(&words).succeed()?.took))?
                .print(&format!("`osctl version`, {what}"));
            Samples::take(RUNS, || Ok(cluster.talosctl(&words).succeed()?.took))?
                .print(&format!("`talosctl version`, {what}"));
        }
        Ok(())
    })
}
