//! Snapshots, backups, recovery and a key rotation, on one sandbox node.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::{Samples, row};
use crate::harness::{Cluster, Env, Provisioner, S3Server};
use crate::scenarios::backups::apply_policy;

const RUNS: usize = 3;

/// Adds Secrets of 512 KiB each.
fn fill(cluster: &Cluster, count: usize) -> Result<()> {
    let secret = |number| {
        let data = json!({ "key": "x".repeat(512 << 10) });
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": format!("s{number}") }, "stringData": data })
    };
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": (0..count).map(secret).collect::<Vec<_>>() });
    cluster.kubectl("create --validate=false -f -").input(&list).run().map(drop)
}

fn measure(cluster: &Cluster) -> Result<()> {
    let took = |words: &str| Ok(cluster.osctl(words).succeed()?.took);
    let snapshots = Samples::take(RUNS, || took("etcd snapshot etcd.db"))?;
    let size = format!("{} MiB", cluster.env.home().join("etcd.db").metadata()?.len().div_ceil(1 << 20));
    snapshots.print(&format!("`osctl etcd snapshot`, {size}"));
    Samples::take(RUNS, || took("etcd backup now"))?.print(&format!("`osctl etcd backup now` with S3, {size}"));
    for (source, flags) in [("a file", "--recover-from etcd.db"), ("S3", "--recover-from-backup latest")] {
        let recoveries = Samples::take(RUNS, || {
            cluster.lose_ephemeral(cluster.node())?;
            cluster.eventually(|| cluster.osctl("etcd backup list").run())?;
            let started = Instant::now();
            cluster.osctl("bootstrap").words(flags).run()?;
            cluster.eventually(|| cluster.kubectl("get --raw /readyz").run())?;
            Ok(started.elapsed())
        });
        recoveries?.print(&format!("recovery from {source} to a ready API server, {size}"));
    }
    Ok(())
}

pub fn run(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        let s3 = S3Server::start(cluster)?;
        apply_policy(cluster, json!({ "enabled": false, "keep": 1, "s3": s3.settings() })).run()?;
        measure(cluster)?;
        fill(cluster, 400)?;
        measure(cluster)?;
        let took = cluster.osctl("rotate-encryption-key").succeed()?.took;
        row("`osctl rotate-encryption-key`, 400 Secrets of 512 KiB", &format!("{took:.2?}"), "one run");
        Ok(())
    })
}
