//! Snapshots of etcd, and the change of its minor version.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Cluster, Env, Program, Provisioner, expect_text, step};

/// The one in the test tools, a minor behind the image's.
const OLD_VERSION: &str = "3.4.16";
const SNAPSHOTS: &str = "var/lib/corten/etcd-snapshots";

fn snapshots_on_node(cluster: &Cluster) -> Result<Vec<String>> {
    let files = fs::read_dir(cluster.sandbox_root()?.join(SNAPSHOTS))?;
    files.map(|file| Ok(file?.file_name().to_string_lossy().into_owned())).collect()
}

pub fn both_clients_take_snapshots(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        cluster.kubectl("create configmap to-be-found").run()?;
        step("each file holds the cluster's data", || {
            cluster.osctl("etcd snapshot ours.db").run()?;
            // talosctl opens the database, to print its revision.
            cluster.talosctl("etcd snapshot theirs.db").prints(&["revision"])?;
            for file in ["ours.db", "theirs.db"] {
                let text = String::from_utf8_lossy(&fs::read(env.home().join(file))?).into_owned();
                ensure!(text.contains("/registry/configmaps/default/to-be-found"), "{file} lacks the key");
            }
            ensure!(env.home().join("ours.db").metadata()?.permissions().mode() & 0o777 == 0o600, "others can read it");
            Ok(())
        })?;
        step("the node keeps the last three", || {
            for label in ["a", "b", "c", "d"] {
                cluster.osctl("etcd snapshot --on-node").arg(label).run()?;
            }
            cluster.osctl("etcd snapshot --on-node ../x").fails_with(&["label"])?;
            let kept = snapshots_on_node(cluster)?;
            ensure!(kept.len() == 3 && !kept.iter().any(|name| name.ends_with("-a.db")), "it keeps {kept:?}");
            Ok(())
        })?;
        step("a failure leaves the earlier file", || {
            let files = || anyhow::Ok((fs::read(env.home().join("ours.db"))?, fs::read_dir(env.home())?.count()));
            let before = files()?;
            cluster.osctl("service etcd stop").run()?;
            cluster.osctl("etcd snapshot ours.db").fails_with(&["etcd is not answering"])?;
            ensure!(files()? == before, "the folder changed");
            Ok(())
        })
    })
}

/// Has machined start again on a root that bundles the old etcd. It lasts until the next boot.
fn run_older_release(cluster: &Cluster) -> Result<()> {
    let (root, path) = (cluster.sandbox_root()?, "usr/share/corten/bundle.json");
    let mut bundle: Value = serde_json::from_slice(&fs::read(root.join(path))?)?;
    bundle["etcd"] = json!(OLD_VERSION);
    fs::write(root.join("var/older-bundle"), bundle.to_string())?;
    fs::copy(cluster.env.tools.join("etcd"), root.join("var/older-etcd"))?;
    cluster.sandbox_bind("var/older-bundle", path)?;
    cluster.sandbox_bind("var/older-etcd", "usr/bin/etcd")?;
    cluster.sandbox_kill_machined()
}

/// The version that the running process says it is.
fn running_version(cluster: &Cluster) -> Result<String> {
    let pid = cluster.services()?.get("etcd").filter(|etcd| etcd.healthy).and_then(|etcd| etcd.pid);
    let program = cluster.sandbox_root()?.join(format!("proc/{}/exe", pid.context("etcd is not healthy")?));
    Program::new(program).arg("--version").run()
}

pub fn etcd_changes_its_minor_after_a_snapshot_and_never_back(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "--skip-config", |cluster| {
        let runs = |version: &str| cluster.eventually(|| expect_text(&running_version(cluster)?, &[version]));
        let has_its_data = || cluster.eventually(|| cluster.kubectl("get configmap from-the-old-etcd").run().map(drop));
        step("a cluster starts on the old etcd", || {
            cluster.osctl_insecure("apply-config").arg("-f").arg(cluster.file("controlplane.yaml")).run()?;
            cluster.eventually(|| cluster.osctl("get machinestatus").prints(&["running"]))?;
            run_older_release(cluster)?;
            cluster.eventually(|| cluster.osctl("bootstrap").run())?;
            runs(OLD_VERSION)?;
            cluster.osctl("kubeconfig").arg(cluster.file("kubeconfig")).run()?;
            cluster.eventually(|| cluster.kubectl("create configmap from-the-old-etcd").run())
        })?;
        step("the next release takes a snapshot with the old one, and switches", || {
            cluster.osctl("reboot").run()?;
            runs("Version: 3.5.")?;
            let kept = snapshots_on_node(cluster)?;
            ensure!(kept.len() == 1 && kept[0].ends_with("-etcd-3.4.db"), "the snapshots are {kept:?}");
            has_its_data()
        })?;
        step("the older release goes on with the new one", || {
            run_older_release(cluster)?;
            cluster.eventually(|| cluster.osctl("get etcdbinaries").prints(&[OLD_VERSION, "3.5."]))?;
            cluster.osctl("service etcd restart").run()?;
            runs("Version: 3.5.")?;
            has_its_data()
        })
    })
}
