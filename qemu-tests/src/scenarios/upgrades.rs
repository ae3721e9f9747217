//! Upgrades that succeed, and the ways back.

use anyhow::{Result, ensure};

use super::life;
use crate::harness::{Cluster, Env, Provisioner, Registry, Release, expect_text, step};

const OLD_KUBERNETES: &str = "1.33.4";

pub fn pods_and_kubernetes_outlive_upgrades(env: &Env) -> Result<()> {
    let first = env.draft("1.0.0")?.with(&format!("--kubernetes {OLD_KUBERNETES}")).build()?;
    let (second, third) = (env.draft("1.1.0")?.build()?, env.draft("1.2.0")?.with_new_programs(1)?.build()?);
    ensure!(second.manifest()?["bundle"]["kubernetes"] != OLD_KUBERNETES, "the releases bundle one Kubernetes");
    let registry = Registry::start(env)?;
    let image = registry.push_release(&second)?;
    let flags = format!("{} {}", first.images_flag(), registry.cluster_flags());
    env.with_cluster(Provisioner::Qemu, &flags, |cluster| {
        step("a pod gets data", || life::run_pods(cluster))?;
        let is_at_work = |release| cluster.expect_arrived(release).and_then(|()| expect_at_work(cluster));
        step("talosctl upgrade --image", || {
            cluster.talosctl("upgrade --image").arg(&image).run()?;
            is_at_work(&second)
        })?;
        step("new programs are under 15% of the image", || {
            let before = cluster.bytes_received()?;
            cluster.upgrade_to(&third).arg("--prepare").run()?;
            let (sent, size) = (cluster.bytes_received()? - before, third.file().metadata()?.len());
            println!("  sent {sent} of {size} bytes");
            ensure!(sent * 100 < size * 15, "that is too much");
            Ok(())
        })?;
        step("osctl upgrade --file", || cluster.upgrade_to(&third).run().and_then(|_| is_at_work(&third)))?;
        step("a cold boot", || {
            cluster.power("kill")?;
            cluster.power("start")?;
            is_at_work(&third)
        })?;
        step("osctl rollback", || cluster.osctl("rollback").run().and_then(|_| is_at_work(&second)))
    })
}

/// The node is uncordoned and on its old Kubernetes, and its pod has its data.
fn expect_at_work(cluster: &Cluster) -> Result<()> {
    cluster.wait_until_healthy()?;
    cluster.eventually(|| cluster.fetch("greeting").prints(&["hello"]))?;
    let node = &cluster.kubectl("get nodes").json()?["items"][0];
    ensure!(node["spec"]["unschedulable"] != true, "the node is still cordoned");
    expect_text(&node["status"]["nodeInfo"]["kubeletVersion"].to_string(), &[OLD_KUBERNETES])?;
    expect_text(&cluster.kubectl("version").json()?["serverVersion"]["gitVersion"].to_string(), &[OLD_KUBERNETES])
}

pub fn upgrades_are_prepared_staged_and_undone(env: &Env) -> Result<()> {
    let [first, second, third] = ["1.0.0", "1.1.0", "1.2.0"].map(|version| env.lean_draft(version)?.build());
    let (first, second, third): (Release, Release, Release) = (first?, second?, third?);
    let registry = Registry::start(env)?;
    let image = registry.push_release(&second)?;
    env.with_bare_node(&first, &registry.cluster_flags(), |cluster| {
        step("a first install has nothing to roll back to", || cluster.osctl("rollback").fails_with(&["is empty"]))?;
        step("after --prepare a reboot stays on the old slot", || {
            let boot = cluster.boot_id()?;
            cluster.upgrade_to(&third).arg("--prepare").run()?;
            ensure!(cluster.outcome()?.state == "prepared" && cluster.boot_id()? == boot, "it did more than prepare");
            cluster.osctl("reboot").run()?;
            cluster.expect_running(&first)
        })?;
        step("osctl upgrade --image", || {
            cluster.osctl("upgrade --image").arg(&image).run()?;
            cluster.expect_arrived(&second)
        })?;
        step("osctl upgrade --stage", || {
            cluster.upgrade_to(&third).arg("--stage").run()?;
            cluster.expect_arrived(&third)
        })?;
        step("talosctl rollback", || {
            cluster.talosctl("rollback").run()?;
            cluster.eventually(|| cluster.expect_arrived(&second))
        })
    })
}
