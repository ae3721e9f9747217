//! From the start of `apply-config` until a new link has its address.

use std::time::Instant;

use anyhow::Result;

use super::Samples;
use crate::harness::Provisioner::Sandbox;
use crate::harness::{Env, WITHOUT_KUBERNETES};

const RUNS: usize = 7;
/// Of the kinds that a config can make, the one that every host kernel has.
const BRIDGE: &str = "{apiVersion: v1alpha1, kind: BridgeConfig, name: br0, addresses: [{address: 10.201.0.1/24}]}";

pub fn run(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--config-patch @off.yaml", |cluster| {
        let samples = Samples::take(RUNS, || {
            cluster.apply_patches(&[])?.run()?;
            let (apply, started) = (cluster.apply_patches(&[BRIDGE])?, Instant::now());
            apply.run()?;
            cluster.eventually(|| cluster.osctl("get addresses").prints(&["br0/10.201.0.1/24"]))?;
            Ok(started.elapsed())
        });
        samples.map(|samples| samples.print("sandbox: apply to a new bridge with an address"))
    })
}
