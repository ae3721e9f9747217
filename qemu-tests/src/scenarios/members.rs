//! How control planes join etcd, leave it and come back.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::Provisioner::{Qemu, Sandbox};
use crate::harness::{Cluster, Env, Node, Writer, expect_text, step};

/// Three control planes, and no pod to slow their reboots.
pub const THREE: &str = r#"--controlplanes 3 --config-patch {"cluster":{"coreDNS":{"disabled":true}}}"#;

/// Applies the cluster's config with a patch.
pub fn configure(cluster: &Cluster, node: &Node, patch: &Value) -> Result<()> {
    let patched = cluster.env.osctl("machineconfig patch -o patched.yaml").arg(cluster.file("controlplane.yaml"));
    patched.arg("-p").arg(patch.to_string()).run()?;
    cluster.osctl_on(node, "apply-config -f patched.yaml").run().map(drop)
}

fn set_up(cluster: &Cluster, node: &Node) -> Result<()> {
    let apply = cluster.env.osctl(&format!("apply-config --insecure -n {} -f", node.address));
    apply.arg(cluster.file("controlplane.yaml")).run().map(drop)
}

pub fn status(cluster: &Cluster, node: &Node) -> Result<Value> {
    cluster.osctl_on(node, "etcd status").json()
}

fn member_id(cluster: &Cluster, node: &Node) -> Result<String> {
    Ok(status(cluster, node)?["member"].as_str().context("the status has no member")?.to_owned())
}

/// The one node of which `holds` is true.
fn the_one<'a>(cluster: &Cluster, nodes: &[&'a Node], holds: impl Fn(&Node) -> Result<bool>) -> Result<&'a Node> {
    cluster.eventually(|| {
        let found = nodes.iter().filter_map(|node| holds(node).map(|is| is.then_some(*node)).transpose());
        let found = found.collect::<Result<Vec<_>>>()?;
        ensure!(found.len() == 1, "it is true of {} nodes", found.len());
        Ok(found[0])
    })
}

fn leader<'a>(cluster: &Cluster, nodes: &[&'a Node]) -> Result<&'a Node> {
    the_one(cluster, nodes, |node| Ok(!cluster.osctl_on(node, "get leaderships").documents()?.is_empty()))
}

fn etcd_leader<'a>(cluster: &Cluster, nodes: &[&'a Node]) -> Result<&'a Node> {
    the_one(cluster, nodes, |node| Ok(status(cluster, node)?["role"] == "leader"))
}

fn reports(cluster: &Cluster, node: &Node, reason: &str) -> Result<()> {
    cluster.eventually(|| cluster.osctl_on(node, "get conditions etcd-membership").prints(&[reason]))
}

fn serves_the_data(cluster: &Cluster, node: &Node) -> Result<()> {
    cluster.wait_for_voters(node, cluster.control_planes().len())?;
    cluster.eventually(|| cluster.kubectl_on(node, "get configmap kept --request-timeout 5s").run().map(drop))
}

fn data_folder(cluster: &Cluster, node: &Node) -> std::path::PathBuf {
    cluster.file(&node.name).join("var/lib/etcd")
}

/// The node that loses it is the cluster's endpoint, so only its memory leads it to the others.
pub fn a_control_plane_that_lost_its_data_rejoins(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, THREE, |cluster| {
        let (first, second) = (cluster.node(), &cluster.nodes[1]);
        cluster.kubectl("create configmap kept").run()?;
        let before = member_id(cluster, first)?;
        step("it comes back as a new member, and cannot be bootstrapped", || {
            cluster.lose_ephemeral(first)?;
            cluster.osctl("bootstrap").fails_with(&["already bootstrapped"])?;
            serves_the_data(cluster, first)?;
            let after = member_id(cluster, first)?;
            let listed = cluster.talosctl_on(second, "etcd members").run()?;
            ensure!(after != before && !listed.contains(&before), "the old member is still there:\n{listed}");
            expect_text(&listed, &[&after, &first.name, &format!("https://{}:2380", first.cluster_address)])
        })
    })
}

fn start_as_the_first_release_did(cluster: &Cluster, node: &Node) -> Result<()> {
    set_up(cluster, node)?;
    cluster.eventually(|| cluster.osctl("get conditions etcd-membership").prints(&["osctl bootstrap"]))?;
    let marker = json!({ "format": 1, "name": node.name, "peerAddress": node.cluster_address });
    let folder = data_folder(cluster, node);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("corten-membership.json"), marker.to_string())?;
    let etcd = Some(corten_node::accounts::ETCD.id);
    std::os::unix::fs::chown(folder, etcd, etcd)?;
    cluster.osctl("reboot --wait=false").run()?;
    cluster.wait_for_voters(node, 1)?;
    cluster.osctl("kubeconfig").arg(cluster.file("kubeconfig")).run()?;
    cluster.eventually(|| cluster.kubectl("create configmap kept").run().map(drop))
}

fn a_foreign_config_is_reported(cluster: &Cluster, node: &Node) -> Result<()> {
    let local = json!({ "machine": { "time": { "disabled": true }, "network": { "nameservers": ["127.0.0.1"] } } });
    let generate = format!("gen config other https://{}:6443 --offline --config-patch", cluster.node().cluster_address);
    cluster.env.osctl(&generate).arg(local.to_string()).run()?;
    cluster.env.osctl(&format!("apply-config --insecure -n {} -f controlplane.yaml", node.address)).run()?;
    let osctl = |words| cluster.osctl_on(node, words).env("OSCONFIG", cluster.env.home().join("osconfig"));
    cluster
        .eventually(|| osctl("get conditions etcd-membership").prints(&["Failing", "belongs to another cluster"]))?;
    osctl("bootstrap").fails_with(&["belongs to another cluster"])?;
    osctl("reset --yes").run().map(drop)
}

pub fn a_cluster_grows_and_shrinks(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, &format!("{THREE} --skip-config"), |cluster| {
        let nodes = cluster.control_planes();
        let [first, second, third] = nodes[..] else { unreachable!() };
        let leases = || cluster.kubectl("get leases -n kube-system kube-controller-manager kube-scheduler");
        step("one node has no elections, and cannot leave", || {
            start_as_the_first_release_did(cluster, first)?;
            cluster.wait_until_healthy()?;
            leases().fails_with(&["not found"])?;
            cluster.osctl("etcd leave").fails_with(&["last voting member"]).map(drop)
        })?;
        step("a config from another cluster changes nothing", || {
            a_foreign_config_is_reported(cluster, third)?;
            cluster.wait_for_voters(first, 1)
        })?;
        step("two more join, and the controllers elect a leader", || {
            let writer = Writer::start(cluster, &first.address)?;
            [second, third].iter().try_for_each(|node| set_up(cluster, node))?;
            cluster.eventually(|| cluster.osctl_on(third, "bootstrap").fails_with(&["already bootstrapped"]))?;
            nodes.iter().try_for_each(|node| serves_the_data(cluster, node))?;
            cluster.eventually(|| leases().prints(&["test-controlplane-"]))?;
            writer.finish()
        })?;
        step("a removal that would lose the quorum changes nothing", || {
            let (id, before) = (member_id(cluster, second)?, cluster.wait_for_voters(first, 3)?);
            cluster.osctl_on(third, "service etcd stop").run()?;
            cluster.eventually(|| cluster.osctl_on(third, "etcd status").fails_with(&["not answering"]))?;
            for refused in [
                cluster.osctl("etcd remove-member").arg(&second.name),
                cluster.talosctl("etcd remove-member").arg(id),
                cluster.osctl_on(second, "etcd leave"),
                cluster.osctl_on(second, "reset --yes"),
            ] {
                refused.fails_with(&["would lose its quorum", &third.name])?;
            }
            cluster.osctl("etcd remove-member nobody").fails_with(&["no member"])?;
            ensure!(cluster.wait_for_voters(first, 3)? == before, "the members changed");
            Ok(())
        })?;
        let stays_out = |node: &Node| {
            reports(cluster, node, "osctl etcd join")?;
            cluster.wait_for_voters(first, 2)?;
            ensure!(!data_folder(cluster, node).join("member").exists(), "it has kept its data");
            cluster.osctl_on(node, "etcd join").run()?;
            serves_the_data(cluster, node)
        };
        step("a removed member stays out until it is asked back", || {
            cluster.osctl("etcd remove-member").arg(&third.name).run()?;
            cluster.osctl_on(third, "service etcd start").run()?;
            stays_out(third)
        })?;
        step("so does one that left, through a reboot", || {
            cluster.talosctl_on(third, "etcd leave").run()?;
            cluster.power_node(third, "stop")?;
            cluster.power_node(third, "start")?;
            stays_out(third)
        })?;
        step("a graceful reset leaves first", || {
            cluster.osctl_on(second, "reset --yes --system-labels-to-wipe EPHEMERAL --reboot=false").run()?;
            cluster.wait_for_voters(first, 2)?;
            cluster.eventually(|| cluster.command("show").prints(&["stopped"]))?;
            cluster.power_node(second, "start")?;
            serves_the_data(cluster, second)
        })?;
        step("a member follows listenSubnets to a new address", || {
            let new = format!("{}0", third.cluster_address);
            let addresses = [format!("{}/24", third.cluster_address), format!("{new}/24")];
            let network = json!({ "interfaces": [{ "interface": "eth0", "addresses": addresses }] });
            let etcd = json!({ "listenSubnets": [format!("{new}/32")] });
            configure(cluster, third, &json!({ "machine": { "network": network }, "cluster": { "etcd": etcd } }))?;
            let urls = [format!("https://{new}:2380"), format!("https://{new}:2379")];
            cluster.eventually(|| cluster.osctl("etcd members").prints(&[&urls[0], &urls[1]]))?;
            ensure!(std::net::TcpStream::connect((third.address.as_str(), 2379)).is_err(), "it listens on the old one");
            serves_the_data(cluster, third)
        })
    })
}

pub fn leadership_moves_and_no_second_cluster_starts(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, THREE, |cluster| {
        let nodes = cluster.control_planes();
        let without = |gone: &Node| nodes.iter().copied().filter(|node| node.name != gone.name).collect::<Vec<_>>();
        cluster.kubectl("create configmap kept").run()?;
        step("both clients move the lead of etcd", || {
            let old = etcd_leader(cluster, &nodes)?;
            cluster.osctl_on(old, "etcd forfeit-leadership").run()?;
            let new = etcd_leader(cluster, &without(old))?;
            cluster.talosctl_on(new, "etcd status").prints(&[&member_id(cluster, new)?])?;
            cluster.talosctl_on(new, "etcd forfeit-leadership").run()?;
            etcd_leader(cluster, &without(new))
        })?;
        step("an isolated leader steps down, and another takes over", || {
            let old = leader(cluster, &nodes)?;
            cluster.power_node(old, "isolate")?;
            leader(cluster, &without(old))?;
            ensure!(cluster.osctl_on(old, "get leaderships").documents()?.is_empty(), "two nodes lead");
            cluster.power_node(old, "heal")?;
            serves_the_data(cluster, old)
        })?;
        step("with the endpoint's node dead, a node without data waits and founds nothing", || {
            cluster.power_node(nodes[0], "kill")?;
            cluster.lose_ephemeral(nodes[1])?;
            reports(cluster, nodes[1], "has no quorum")?;
            cluster.osctl_on(nodes[1], "bootstrap").fails_with(&["may hold the cluster's data"])?;
            cluster.power_node(nodes[0], "start")?;
            serves_the_data(cluster, nodes[1])
        })
    })
}

pub fn a_pod_runs_on_a_worker(env: &Env) -> Result<()> {
    env.with_cluster(Qemu, "--workers 1 --memory 2048", |cluster| {
        let worker = cluster.workers()[0];
        cluster.osctl_on(worker, "image import").arg(env.tools.join("busybox.tar")).run()?;
        cluster.kubectl("cordon").arg(&cluster.node().name).run()?;
        cluster.start_pod("far", "")?;
        cluster.eventually(|| cluster.in_pod("far", "echo running").prints(&["running"]))?;
        cluster.kubectl("get pod far -o jsonpath={.spec.nodeName}").prints(&[&worker.name])
    })
}
