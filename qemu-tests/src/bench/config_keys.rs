//! The time from `apply-config` until a key's effect can be seen.

use std::time::Instant;

use anyhow::Result;

use super::Samples;
use crate::harness::{Env, Provisioner};

/// Each patch has `N` where a run puts its number.
const FILE: &str = "machine: {files: [{path: /var/bench, op: create, content: 'N'}]}";
const MANIFEST: &str =
    "cluster: {inlineManifests: [{name: a, contents: '{apiVersion: v1, kind: ConfigMap, metadata: {name: run-N}}'}]}";
const POD: &str = "machine: {pods: [{metadata: {name: run-N}, spec: {terminationGracePeriodSeconds: 0, containers: \
                   [{name: a, image: 'corten.test/busybox:1', command: [sleep, '600']}]}}]}";

pub fn run(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        cluster.import_busybox()?;
        let measure = |subject: &str, patch: &str, shows: &dyn Fn(u32) -> Result<()>| {
            let mut number = 0;
            let samples = Samples::take(5, || {
                number += 1;
                let apply = cluster.apply_patches(&[&patch.replace('N', &number.to_string())])?;
                let started = Instant::now();
                apply.run().and_then(|_| cluster.eventually(|| shows(number))).map(|()| started.elapsed())
            });
            samples.map(|samples| samples.print(&format!("sandbox: apply to {subject}")))
        };
        measure("a written file", FILE, &|number| cluster.wait_for_file("/var/bench", Some(&number.to_string())))?;
        measure("an applied manifest", MANIFEST, &|number| {
            cluster.kubectl(&format!("get cm run-{number}")).prints(&[])
        })?;
        measure("a running static pod", POD, &|number| {
            cluster.kubectl(&format!("get pod run-{number}-{}", cluster.node().name)).prints(&["Running"])
        })
    })
}
