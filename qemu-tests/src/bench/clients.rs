//! osctl beside talosctl: the same command, on the same files or against the same node.

use anyhow::Result;

use super::{Samples, row};
use crate::harness::{Cluster, Env, Program};

const RUNS: usize = 21;

fn compare(subject: &str, osctl: impl Fn() -> Program, talosctl: impl Fn() -> Program) -> Result<()> {
    let (mut ours, mut theirs) = (Samples(Vec::new()), Samples(Vec::new()));
    // In turns, so that both meet the same noise. The first round only warms the caches.
    for round in 0..=RUNS {
        let took = [osctl().succeed()?.took, talosctl().succeed()?.took];
        if round > 0 {
            ours.0.push(took[0]);
            theirs.0.push(took[1]);
        }
    }
    let (ours, theirs) = (ours.median(), theirs.median());
    let remark =
        format!("talosctl {theirs:.2?}, {:.1} times as long; medians of {RUNS}", theirs.div_duration_f64(ours));
    row(subject, &format!("{ours:.2?}"), &remark);
    Ok(())
}

pub fn offline(env: &Env) -> Result<()> {
    let generate = "gen config bench https://10.5.0.2:6443 --kubernetes-version 1.34.3 --force";
    env.tool("talosctl", "gen secrets").run()?;
    let commands = [
        ("gen config", generate),
        ("gen config --with-secrets", &format!("{generate} --with-secrets secrets.yaml")),
        // Of the file that talosctl has just written.
        ("validate", "validate --config controlplane.yaml --mode metal"),
    ];
    commands.iter().try_for_each(|(name, words)| {
        compare(&format!("`osctl {name}`"), || env.osctl(words), || env.tool("talosctl", words))
    })
}

pub fn online(cluster: &Cluster) -> Result<()> {
    ["version", "get addresses", "service", "logs etcd --tail 100"].iter().try_for_each(|words| {
        let subject = format!("{}: `osctl {words}`", cluster.provisioner);
        compare(&subject, || cluster.osctl(words), || cluster.talosctl(words))
    })
}
