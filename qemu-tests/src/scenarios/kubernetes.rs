//! A cluster that starts on an older Kubernetes from a registry, and is upgraded to the bundled one.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::life::run_pods;
use crate::harness::{Cluster, Env, NodeRegistry, Provisioner, expect_text, step};

pub const OLD: &str = "1.33.4";
pub const NEW: &str = "1.34.3";
/// In the order of an upgrade.
pub const COMPONENTS: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];

pub fn upgrade_from_a_registry_to_the_bundle(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "--skip-config", |cluster| {
        let registry = NodeRegistry::start(cluster)?;
        step("the old version comes through a mirror with TLS and a password", || start_old(cluster, &registry))?;
        step("pods run", || run_pods(cluster).and_then(|()| cluster.start_privileged_pod()))?;
        // A container runs before its pod's status says so.
        let pods = cluster.eventually(|| {
            let pods = cluster.containers()?;
            ensure!(!pods.contains("waiting"), "a container has not started: {pods}");
            Ok(pods)
        })?;
        step("refusals and a dry run change nothing", || changes_nothing(cluster, || refusals(cluster, &registry)))?;
        step("talosctl is sent to osctl", || changes_nothing(cluster, || talosctl_is_refused(cluster)))?;
        step("an apply restarts only what it changes", || apply_restarts_little(cluster))?;
        step("no log holds the registry's password", || {
            let logs = cluster.osctl("logs containerd").run()? + &cluster.osctl("logs machined").run()?;
            ensure!(!logs.contains(NodeRegistry::USER) && !logs.contains(r"\ word"), "it is in:\n{logs}");
            Ok(())
        })?;
        drop(registry);
        step("a damaged binary is replaced before it runs", || damaged_binary(cluster))?;
        step("an interrupted upgrade is resumed", || interrupt_and_resume(cluster))?;
        step("no pod was restarted", || {
            cluster.wait_until_healthy()?;
            let now = cluster.containers()?;
            ensure!(now == pods, "the containers were\n{pods}\nand are\n{now}");
            cluster.eventually(|| cluster.fetch("greeting").prints(&["hello"]))
        })?;
        step("upgrading again changes nothing", || changes_nothing(cluster, || upgrade(cluster, NEW).run().map(drop)))
    })
}

fn upgrade(cluster: &Cluster, words: &str) -> crate::harness::Program {
    cluster.osctl(&format!("upgrade-k8s --timeout 5m --to {words}"))
}

fn serve(cluster: &Cluster, registry: &NodeRegistry, component: &str, version: &str) -> Result<()> {
    let repository = if component == "kubelet" { "siderolabs/kubelet" } else { component };
    registry.add(&cluster.env.tools.join(format!("{component}-{OLD}.tar")), repository, &format!("v{version}"))
}

fn start_old(cluster: &Cluster, registry: &NodeRegistry) -> Result<()> {
    COMPONENTS.into_iter().try_for_each(|component| serve(cluster, registry, component, OLD))?;
    let (host, user, password) = (NodeRegistry::HOST, NodeRegistry::USER, NodeRegistry::PASSWORD);
    // Nothing listens at the first endpoint.
    let endpoints = ["127.0.0.1:5001", host].map(|host| json!({ "url": format!("https://{host}") }));
    let documents = [
        json!({ "kind": "RegistryMirrorConfig", "name": "*", "endpoints": endpoints, "skipFallback": true }),
        json!({ "kind": "RegistryTLSConfig", "name": host, "ca": registry.ca }),
        json!({ "kind": "RegistryAuthConfig", "name": host, "username": user, "password": password }),
    ];
    let path = cluster.file("controlplane.yaml");
    let mut config = format!("# A comment.\n{}", fs::read_to_string(&path)?.replace(NEW, OLD));
    for mut document in documents {
        document["apiVersion"] = "v1alpha1".into();
        config += &format!("---\n{document}\n");
    }
    fs::write(&path, config + "---\napiVersion: corten/v1\nkind: KubernetesConfig\nenabled: true\n")?;
    let warnings = cluster.osctl_insecure("apply-config --dry-run").arg("-f").arg(&path).succeed()?.stderr;
    expect_text(&warnings, &[&format!("kube-proxy:v{OLD} is not bundled and will be pulled")])?;
    cluster.command("create --reuse").words(&cluster.wait_timeout()).run()?;
    expect_version(cluster, OLD)
}

fn expect_version(cluster: &Cluster, version: &str) -> Result<()> {
    cluster.kubectl("get --raw /version").prints(&[&format!("\"v{version}")])?;
    cluster.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}").prints(&[version])?;
    COMPONENTS
        .into_iter()
        .try_for_each(|name| cluster.osctl(&format!("get componentbinaries {name}")).prints(&[version]))
}

/// With the `corten/v1` documents.
fn stored_config(cluster: &Cluster) -> Result<String> {
    let stored: serde_json::Value = serde_json::from_str(&cluster.talosctl("read /system/state/config.json").run()?)?;
    Ok(stored["documents"].as_str().context("the stored config has no documents")?.to_owned())
}

fn processes(cluster: &Cluster) -> Result<BTreeMap<String, Option<u32>>> {
    Ok(cluster.services()?.into_iter().map(|(name, service)| (name, service.pid)).collect())
}

fn restarted_since(cluster: &Cluster, before: &BTreeMap<String, Option<u32>>) -> Result<Vec<String>> {
    Ok(processes(cluster)?.into_iter().filter(|(name, pid)| before.get(name) != Some(pid)).map(|it| it.0).collect())
}

fn changes_nothing(cluster: &Cluster, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (before, config) = (processes(cluster)?, stored_config(cluster)?);
    work()?;
    let restarted = restarted_since(cluster, &before)?;
    ensure!(restarted.is_empty(), "{restarted:?} restarted");
    ensure!(stored_config(cluster)? == config, "the config has changed");
    Ok(())
}

fn refusals(cluster: &Cluster, registry: &NodeRegistry) -> Result<()> {
    let plan = upgrade(cluster, &format!("{NEW} --dry-run")).succeed()?.stderr;
    expect_text(&plan, &[&format!("kube-proxy:v{OLD} -> registry.k8s.io/kube-proxy:v{NEW} (on the node)")])?;
    upgrade(cluster, "latest").fails_with(&["not a Kubernetes version"])?;
    upgrade(cluster, "1.33.3").fails_with(&["cannot be downgraded"])?;
    upgrade(cluster, "1.35.0").fails_with(&["upgrade to 1.34 first"])?;
    upgrade(cluster, &format!("{NEW} --from 1.33.1")).fails_with(&["runs Kubernetes 1.33.4"])?;
    upgrade(cluster, "1.33.8").fails_with(&["nothing was stopped", "kube-apiserver:v1.33.8", "not found"])?;
    serve(cluster, registry, COMPONENTS[0], "1.33.9")?;
    upgrade(cluster, "1.33.9").fails_with(&["nothing was stopped", "is version 1.33.4, not 1.33.9"]).map(drop)
}

fn talosctl_is_refused(cluster: &Cluster) -> Result<()> {
    let words = format!("upgrade-k8s --to {NEW} --from {OLD}");
    cluster.talosctl(&words).fails_with(&["osctl upgrade-k8s"])?;
    // Without `--from` it already fails to find the version, which it takes from static pods.
    cluster.talosctl(&format!("upgrade-k8s --to {NEW}")).fails_with(&["version"]).map(drop)
}

fn apply_restarts_little(cluster: &Cluster) -> Result<()> {
    let before = processes(cluster)?;
    let config = stored_config(cluster)?.replace("  scheduler:\n", "  scheduler:\n    extraArgs: { v: '1' }\n");
    cluster.env.write("changed.yaml", config.replace(":5001", ":5002"))?;
    let warnings = cluster.osctl("apply-config --mode no-reboot -f changed.yaml").succeed()?.stderr;
    ensure!(!warnings.contains("will be pulled"), "the node has these images: {warnings}");
    cluster.eventually(|| {
        let (restarted, services) = (restarted_since(cluster, &before)?, cluster.services()?);
        ensure!(restarted == ["kube-scheduler"] && services["kube-scheduler"].healthy, "{restarted:?} restarted");
        Ok(())
    })?;
    cluster.talosctl("read /run/corten/services/containerd/hosts/_default/hosts.toml").prints(&[":5002"])
}

fn damaged_binary(cluster: &Cluster) -> Result<()> {
    let binary = cluster.osctl("get componentbinaries kube-proxy").json()?;
    let path = format!("/host{}", binary["spec"]["path"].as_str().context("kube-proxy has no binary")?);
    let hash = || cluster.on_host(&format!("sha256sum {path}")).run();
    let sound = hash()?;
    cluster.on_host(&format!("rm {path}; echo damaged > {path}")).run()?;
    cluster.kill_machined()?;
    cluster.eventually(|| expect_text(&hash()?, &[&sound]))
}

fn interrupt_and_resume(cluster: &Cluster) -> Result<()> {
    let config = stored_config(cluster)?;
    // The upgrade cannot get past a component that is not healthy.
    cluster.osctl("service kube-scheduler stop").run()?;
    let mut interrupted = upgrade(cluster, NEW).spawn(Stdio::null())?;
    let reached = cluster.eventually(|| expect_text(&stored_config(cluster)?, &[&format!("kube-scheduler:v{NEW}")]));
    interrupted.kill().and_then(|()| interrupted.wait()).map_err(Into::into).and(reached)?;
    cluster.osctl("service kube-scheduler start").run()?;
    cluster.kubectl("get --raw /version").prints(&[NEW])?;
    expect_text(&stored_config(cluster)?, &[&format!("kubelet:v{OLD}"), &format!("kube-proxy:v{OLD}")])?;

    let before = processes(cluster)?;
    upgrade(cluster, &format!("{NEW} --from {OLD}")).run()?;
    expect_version(cluster, NEW)?;
    let restarted = restarted_since(cluster, &before)?;
    ensure!(!restarted.iter().any(|name| ["etcd", COMPONENTS[0]].contains(&name.as_str())), "{restarted:?} restarted");
    ensure!(stored_config(cluster)? == config.replace(OLD, NEW), "more than the images changed in the config");
    let snapshots = cluster.eventually(|| cluster.on_host("ls /host/var/lib/corten/etcd-snapshots").run())?;
    ensure!(snapshots.lines().count() == 1 && snapshots.contains(OLD), "the snapshots are {snapshots}");
    Ok(())
}
