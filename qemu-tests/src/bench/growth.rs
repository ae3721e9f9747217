//! The time from no cluster to Ready nodes, and for a control plane to rejoin.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::row;
use crate::harness::{Cluster, Env, Provisioner};

fn expect_ready(cluster: &Cluster) -> Result<()> {
    let states = cluster.kubectl(r#"get nodes -o jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#);
    let ready = states.run()?.matches("True").count();
    ensure!(ready == cluster.nodes.len(), "{ready} of {} nodes are Ready", cluster.nodes.len());
    Ok(())
}

pub fn ready_nodes(env: &Env, control_planes: u8, workers: u8) -> Result<()> {
    let started = Instant::now();
    let flags = format!("--controlplanes {control_planes} --workers {workers}");
    env.with_cluster(Provisioner::Sandbox, &flags, |cluster| {
        cluster.eventually(|| expect_ready(cluster))?;
        let subject = format!("sandbox: no cluster to {} Ready nodes", cluster.nodes.len());
        row(&subject, &format!("{:.2?}", started.elapsed()), &format!("one run, `{flags}`"));
        if let Some(node) = cluster.control_planes().get(1).filter(|_| workers < 10) {
            let started = Instant::now();
            cluster.lose_ephemeral(node)?;
            cluster.wait_for_voters(node, control_planes.into())?;
            row(
                "sandbox: erasing a control plane's EPHEMERAL to its vote",
                &format!("{:.2?}", started.elapsed()),
                "one run",
            );
        }
        Ok(())
    })
}
