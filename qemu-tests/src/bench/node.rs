//! A node's boot time and memory.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Samples, clients, image, row};
use crate::harness::{Cluster, Env, POLL_LIMIT, Provisioner};

const MILESTONES: [&str; 3] = ["API", "API server", "first pod"];

pub fn run(env: &Env, provisioner: Provisioner) -> Result<()> {
    let started = Instant::now();
    env.with_cluster(provisioner, "", |cluster| {
        row(
            &format!("{provisioner}: `osctl cluster create` to healthy"),
            &format!("{:.2?}", started.elapsed()),
            "one run",
        );
        cluster.import_busybox()?;
        let runs = if provisioner == Provisioner::Qemu { 3 } else { 5 };
        let boots: Vec<_> = (0..runs).map(|_| boot(cluster)).collect::<Result<_>>()?;
        for (index, milestone) in MILESTONES.iter().enumerate() {
            Samples(boots.iter().map(|boot| boot[index]).collect())
                .print(&format!("{provisioner}: power-on to {milestone}"));
        }
        memory(cluster)?;
        clients::online(cluster)?;
        image::import(cluster)
    })
}

/// The time from power-on of a configured node to each milestone.
fn boot(cluster: &Cluster) -> Result<[Duration; 3]> {
    cluster.power("stop")?;
    let started = Instant::now();
    cluster.power("start")?;
    cluster.eventually(|| cluster.osctl("version").within(POLL_LIMIT).run())?;
    let api = started.elapsed();
    cluster.eventually(|| cluster.kubectl("get --raw /readyz").within(POLL_LIMIT * 2).run())?;
    let api_server = started.elapsed();
    // A new pod, because the status of an old one would still say that it runs.
    cluster.start_pod("first", "")?;
    cluster.kubectl("wait pod/first --for jsonpath={.status.phase}=Running --timeout 15m").run()?;
    let pod = started.elapsed();
    cluster.kubectl("delete pod first").run()?;
    cluster.wait_until_healthy()?;
    Ok([api, api_server, pod])
}

fn memory(cluster: &Cluster) -> Result<()> {
    cluster.start_privileged_pod()?;
    let print = |subject: &str, kibibytes: u32| {
        let result = format!("{:.1} MiB", f64::from(kibibytes) / 1024.0);
        row(&format!("{}: memory of {subject}", cluster.provisioner), &result, "PSS");
    };
    let mut total = 0;
    for (name, pid) in [("init", 1), ("machined", cluster.pid_of("machined")?), ("apid", cluster.pid_of("apid")?)] {
        let pss = cluster.on_host(&format!("awk '/^Pss:/ {{print $2}}' /proc/{pid}/smaps_rollup")).run()?;
        let kibibytes = pss.trim().parse().context(pss)?;
        print(name, kibibytes);
        total += kibibytes;
    }
    print("all three", total);
    Ok(())
}
