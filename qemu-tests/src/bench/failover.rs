//! What the loss of a control plane costs a client of the virtual IP.

use anyhow::Result;

use super::row;
use crate::harness::{Env, Provisioner};
use crate::scenarios::availability::{FLAGS, Fault, lose_each_control_plane};

pub fn run(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, FLAGS, |cluster| {
        for (fault, word) in [(Fault::Killed, "killed"), (Fault::Isolated, "isolated")] {
            let gap = lose_each_control_plane(cluster, fault)?;
            let subject = format!("sandbox: longest gap in writes through the virtual IP, its holder {word}");
            row(&subject, &format!("{gap:.2?}"), "worst of 3, one for each control plane");
        }
        Ok(())
    })
}
