//! Configs that cut off the API, which the node must undo unaided.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::network::inside;
use crate::harness::Provisioner::{Qemu, Sandbox};
use crate::harness::{Cluster, Env, Node, Program, WITHOUT_KUBERNETES, expect_text, step};

const BLOCK_ALL: &str = "{apiVersion: v1alpha1, kind: NetworkDefaultActionConfig, ingress: block}";

/// For a config that is to be reverted. Nothing waits for the timeout of one that stays.
const SOON: &str = "--timeout 1s";

/// A node, and the address at which it should answer.
#[derive(Clone, Copy)]
struct Target<'a> {
    cluster: &'a Cluster<'a>,
    endpoint: &'a str,
    node: &'a str,
}

impl Target<'_> {
    fn osctl(self, words: &str) -> Program {
        self.cluster.osctl(&format!("-e {} -n {} {words}", self.endpoint, self.node))
    }

    fn talosctl(self, words: &str) -> Program {
        self.cluster.talosctl(&format!("-e {} -n {} {words}", self.endpoint, self.node))
    }

    /// Waits until the newest config has this outcome and reason.
    fn ends(self, outcome: &str, reason: &str) -> Result<()> {
        let limit = Duration::from_secs(if self.cluster.provisioner == Qemu { 10 } else { 2 });
        let newest = self.cluster.eventually(|| {
            let newest = self.osctl("config-history").within(limit).json()?;
            ensure!(newest["outcome"] != "on trial", "it is still on trial");
            Ok(newest)
        })?;
        ensure!(newest["outcome"] == outcome, "it ended as {newest}");
        expect_text(&newest.to_string(), &[reason])
    }

    fn both_revert(self, patches: &[impl AsRef<str>], evidence: &str) -> Result<()> {
        patch(self.osctl(""), patches).words(SOON).fails_with(&["was reverted", "no client reached"])?;
        patch(self.talosctl(""), patches).words(SOON).run()?;
        self.ends("reverted", evidence)
    }
}

/// Two patches: one takes the link's document away, and the other gives it this address alone.
fn moved_to(address: &str) -> [String; 2] {
    ["$patch: delete".to_owned(), format!("addresses: [{{address: {address}/24}}]")]
        .map(|keys| format!("apiVersion: v1alpha1\nkind: LinkConfig\nname: eth0\n{keys}\n"))
}

fn patch(client: Program, patches: &[impl AsRef<str>]) -> Program {
    patches.iter().fold(client.words("patch mc"), |client, patch| client.arg("-p").arg(patch.as_ref()))
}

/// Gives the node's address to its config, so that a config can take it away.
fn hand_over_address(target: Target, node: &Node) -> Result<()> {
    patch(target.osctl(""), &moved_to(&node.cluster_address)[1..]).run()?;
    inside(node, || Program::new("ip").words(&format!("address del {}/24 dev eth0", node.cluster_address)).run())?;
    target.cluster.eventually(|| target.osctl("get addresses -o yaml").prints(&["managed: true"]))
}

pub fn a_config_that_cuts_off_the_api_is_reverted(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--skip-config --config-patch @off.yaml", |cluster| {
        let (node, address) = (cluster.node(), cluster.node().address.as_str());
        let target = Target { cluster, endpoint: address, node: address };
        step("a first config that fails ends in maintenance mode", || {
            let apply = || cluster.osctl_insecure("apply-config").arg("-f").arg(cluster.file("controlplane.yaml"));
            apply().words("--timeout 2s -p").arg(BLOCK_ALL).run()?;
            cluster.eventually(|| {
                let revisions = cluster.osctl_insecure("get configrevisions").within(Duration::from_secs(1));
                revisions.prints(&["reverted", "firewall drops port 50000"])
            })?;
            apply().run()?;
            hand_over_address(target, node)
        })?;
        step("a wrong address", || target.both_revert(&moved_to("10.99.0.2"), "answered before it"))?;
        step("a firewall that blocks the API", || target.both_revert(&[BLOCK_ALL], "firewall drops port 50000"))?;
        step("across a restart of machined", || {
            target.talosctl("patch mc --timeout 2s -p").arg(BLOCK_ALL).run()?;
            cluster.sandbox_kill_machined()?;
            target.ends("reverted", "firewall")
        })?;
        step("a correct renumbering stays", || {
            let [second, third] =
                [200, 201].map(|host| format!("{}.{host}", address.rsplit_once('.').unwrap_or_default().0));
            let account = patch(target.osctl(""), &moved_to(&second)).succeed()?.stderr;
            expect_text(&account, &[&format!("confirmed at the new address {second}")])?;
            patch(Target { cluster, endpoint: &second, node: &second }.talosctl(""), &moved_to(&third)).run()?;
            // In silence: only the node's own disk is watched.
            let trial = cluster.sandbox_root()?.join("system/state/config-trial.v1.json");
            cluster.eventually(|| (!trial.exists()).then_some(()).ok_or(anyhow::anyhow!("it is still on trial")))?;
            Target { cluster, endpoint: &third, node: &third }.ends("applied", "still did")
        })
    })
}

pub fn a_config_from_another_node_is_confirmed_or_reverted(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--controlplanes 2 --config-patch @off.yaml", |cluster| {
        let (endpoint, node) = (cluster.node().address.as_str(), &cluster.nodes[1]);
        let target = Target { cluster, endpoint, node: &node.cluster_address };
        step("a harmless change is confirmed", || hand_over_address(target, node))?;
        step("a firewall is reverted, though the old connection works", || {
            target.both_revert(&[BLOCK_ALL], &format!("port 50000 from {}", cluster.node().cluster_address))
        })?;
        step("a correct renumbering stays", || {
            let moved = format!("{}.200", endpoint.rsplit_once('.').unwrap_or_default().0);
            patch(target.osctl(""), &moved_to(&moved)).run()?;
            Target { node: &moved, ..target }.ends("applied", "a client reached")
        })
    })
}

pub fn a_wrong_vlan_is_reverted_across_a_power_cut(env: &Env) -> Result<()> {
    // The host's way in is eth1, which has no VLANs.
    let wrong_vlan = "{machine: {network: {interfaces: [{interface: eth1, vlans: [{vlanId: 99, dhcp: true}]}]}}}";
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Qemu, "--config-patch @off.yaml", |cluster| {
        let address = cluster.node().address.as_str();
        let target = Target { cluster, endpoint: address, node: address };
        let cut_power = || cluster.power("kill").and_then(|()| cluster.power("start"));
        step("by osctl", || target.osctl("patch mc --timeout 5s -p").arg(wrong_vlan).fails_with(&["was reverted"]))?;
        step("by talosctl, with a power cut", || {
            target.talosctl("patch mc --timeout 15s -p").arg(wrong_vlan).run()?;
            cut_power()?;
            target.ends("reverted", "answered before it")
        })?;
        step("an unconfirmed config does not outlive a power cut", || {
            target.osctl("patch mc --mode try --timeout 1h -p").arg(wrong_vlan).run()?;
            cut_power()?;
            target.ends("reverted", "restarted before it was confirmed")
        })
    })
}
