//! A small etcd that fills up.

use anyhow::{Result, ensure};
use serde_json::json;

use super::members::{THREE, configure, status};
use crate::harness::{Cluster, Env, Provisioner, Writer, step};

const QUOTA_MIB: u64 = 24;

fn add_ballast(cluster: &Cluster, number: u64) -> Result<()> {
    let metadata = json!({ "name": format!("ballast-{number}"), "labels": { "ballast": "yes" } });
    let object = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "x": "x".repeat(1_000_000) } });
    cluster.kubectl("create --validate=false -f -").input(&object).run().map(drop)
}

fn drop_ballast(cluster: &Cluster) -> Result<()> {
    cluster.kubectl("delete configmaps --wait=false -l ballast").run().map(drop)
}

fn expect_small(cluster: &Cluster) -> Result<()> {
    cluster.nodes.iter().try_for_each(|node| {
        let size = status(cluster, node)?["size"].as_u64();
        ensure!(size.is_some_and(|size| size < (QUOTA_MIB / 2) << 20), "{} has {size:?} bytes", node.name);
        Ok(())
    })
}

pub fn etcd_takes_new_settings_and_gives_space_back(env: &Env) -> Result<()> {
    let compaction = json!({ "cluster": { "apiServer": { "extraArgs": { "etcd-compaction-interval": "2s" } } } });
    env.write("patch.yaml", compaction.to_string())?;
    env.with_cluster(Provisioner::Sandbox, &format!("{THREE} --config-patch @patch.yaml"), |cluster| {
        let [first, second, third] = cluster.control_planes()[..] else { unreachable!() };
        step("a member restarts only when the others can spare it", || {
            let writer = Writer::start(cluster, &first.address)?;
            let quota = json!({ "quota-backend-bytes": (QUOTA_MIB << 20).to_string() });
            let restarts =
                |node| anyhow::Ok(cluster.osctl_on(node, "get services etcd").json()?["spec"]["restarts"].take());
            cluster.osctl_on(third, "service etcd stop").run()?;
            for node in [third, second, first] {
                configure(cluster, node, &json!({ "cluster": { "etcd": { "extraArgs": quota } } }))?;
            }
            for node in [first, second] {
                cluster.eventually(|| cluster.osctl_on(node, "get conditions etcd").prints(&["can spare"]))?;
                ensure!(restarts(node)? == 0, "{} has restarted", node.name);
            }
            cluster.osctl_on(third, "service etcd start").run()?;
            for node in [first, second] {
                cluster.eventually(|| {
                    ensure!(restarts(node)? == 1, "{} has not restarted once", node.name);
                    Ok(())
                })?;
                cluster.wait_for_voters(node, 3)?;
            }
            writer.finish()
        })?;
        step("a full database raises an alarm, and is mended through the API", || {
            let refusal = (0..QUOTA_MIB * 2).find_map(|number| add_ballast(cluster, number).err());
            ensure!(format!("{refusal:?}").contains("space exceeded"), "the last write gave {refusal:?}");
            cluster.osctl("etcd alarm list").prints(&["NOSPACE"])?;
            cluster.talosctl("etcd alarm list").prints(&["NOSPACE"])?;
            drop_ballast(cluster)?;
            cluster.talosctl_on(first, "etcd defrag").run()?;
            [second, third].iter().try_for_each(|node| cluster.osctl_on(node, "etcd defrag").run().map(drop))?;
            expect_small(cluster)?;
            cluster.talosctl("etcd alarm disarm").prints(&["NOSPACE"])?;
            ensure!(cluster.osctl("etcd alarm disarm").documents()?.is_empty(), "an alarm is left");
            cluster.kubectl("create configmap room-again").run()
        })?;
        step("free space is given back unasked", || {
            (0..QUOTA_MIB / 2).try_for_each(|number| add_ballast(cluster, number))?;
            ensure!(expect_small(cluster).is_err(), "the database has not grown");
            drop_ballast(cluster)?;
            cluster.eventually(|| expect_small(cluster))
        })
    })
}
