//! Working with one of a cluster's several nodes.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Cluster, Node, Program};

impl Cluster<'_> {
    pub fn control_planes(&self) -> Vec<&Node> {
        self.nodes.iter().filter(|node| node.role != "worker").collect()
    }

    pub fn workers(&self) -> Vec<&Node> {
        self.nodes.iter().filter(|node| node.role == "worker").collect()
    }

    /// `osctl cluster node VERB`.
    pub fn power_node(&self, node: &Node, verb: &str) -> Result<()> {
        self.command(&format!("node {verb} {}", node.name)).run().map(drop)
    }

    /// Straight to the node, and through no other.
    pub fn osctl_on(&self, node: &Node, words: &str) -> Program {
        self.osctl(&format!("{words} -e {} -n {}", node.address, node.cluster_address))
    }

    pub fn talosctl_on(&self, node: &Node, words: &str) -> Program {
        self.talosctl(&format!("{words} -e {} -n {}", node.address, node.cluster_address))
    }

    pub fn kubectl_on(&self, node: &Node, words: &str) -> Program {
        self.kubectl(&format!("--server https://{}:6443 {words}", node.address))
    }

    /// Waits until the node sees this many members, all of them voters, and returns them.
    pub fn wait_for_voters(&self, node: &Node, count: usize) -> Result<Vec<Value>> {
        self.eventually(|| {
            let members = self.osctl_on(node, "etcd members").documents()?;
            ensure!(members.len() == count && members.iter().all(|it| it["learner"] == false), "etcd has {members:?}");
            Ok(members)
        })
    }

    /// As if the disk had been replaced: the node tells nobody, and comes back with its config.
    pub fn lose_ephemeral(&self, node: &Node) -> Result<()> {
        self.osctl_on(node, "reset --yes --graceful=false --system-labels-to-wipe EPHEMERAL").run().map(drop)
    }
}
