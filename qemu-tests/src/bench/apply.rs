//! From the start of `apply-config` until the kernel has the change.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::Samples;
use crate::harness::Provisioner::Sandbox;
use crate::harness::{Cluster, Env, Program, WITHOUT_KUBERNETES};

const RUNS: usize = 7;
const LIMIT: Duration = Duration::from_mins(2);
/// Of 10.200.0.0/16, as /proc/net/route spells it.
const PREFIX: &str = "C80A\t00000000\t";

fn write_config(cluster: &Cluster, routes: usize) -> Result<()> {
    let route = |index| json!({ "network": format!("10.200.{}.{}/32", index / 250, index % 250 + 1) });
    let interface = json!({ "interface": "eth0", "routes": Vec::from_iter((0..routes).map(route)) });
    cluster.env.write("routes.json", json!({ "machine": { "network": { "interfaces": [interface] } } }).to_string())?;
    let patch = cluster.env.osctl("machineconfig patch -p @routes.json -o config.yaml");
    patch.arg(cluster.file("controlplane.yaml")).run().map(drop)
}

/// The time until the kernel has the routes, and until the client has ended.
fn apply(cluster: &Cluster, client: Program, routes: usize) -> Result<(Duration, Duration)> {
    write_config(cluster, routes)?;
    let table = cluster.sandbox_root()?.join("proc/1/net/route");
    let started = Instant::now();
    let client = std::thread::spawn(|| client.words("apply-config -f config.yaml").succeed());
    while fs::read_to_string(&table)?.matches(PREFIX).count() != routes {
        ensure!(started.elapsed() < LIMIT, "the kernel did not get {routes} routes");
        std::thread::sleep(Duration::from_millis(2));
    }
    let in_effect = started.elapsed();
    Ok((in_effect, client.join().map_err(|_| anyhow::anyhow!("a thread panicked"))??.took))
}

pub fn run(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--config-patch @off.yaml", |cluster| {
        for (routes, name) in [(1, "1 route"), (1000, "1,000 routes")] {
            let (mut in_effect, mut confirmed) = (Samples(Vec::new()), Samples(Vec::new()));
            for _ in 0..RUNS {
                apply(cluster, cluster.osctl(""), 0)?;
                let took = apply(cluster, cluster.osctl(""), routes)?;
                in_effect.0.push(took.0);
                confirmed.0.push(took.1);
            }
            in_effect.print(&format!("sandbox: apply to effect, {name}"));
            confirmed.print(&format!("sandbox: apply to confirmed, {name}"));
            Samples::take(RUNS, || Ok(cluster.osctl("apply-config -f config.yaml").succeed()?.took))?
                .print(&format!("sandbox: an apply that changes nothing, {name}"));
        }
        Ok(())
    })
}
