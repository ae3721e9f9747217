//! Setting a node up command by command, as on real hardware.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};

use super::life;
use crate::harness::{Cluster, Env, Program, Provisioner, expect_text, step};

pub fn with_osctl(env: &Env, provisioner: Provisioner) -> Result<()> {
    env.with_cluster(provisioner, "--skip-config", |cluster| {
        let node = cluster.node();
        let endpoint = format!("https://{}:6443", node.cluster_address);
        env.osctl("gen secrets").run()?;
        env.osctl(&format!("gen config mine {endpoint} --offline --with-secrets secrets.yaml")).run()?;
        env.osctl("validate --config controlplane.yaml --mode metal").run()?;
        adopt_client_config(cluster, "osconfig")?;

        step("maintenance mode serves only inspection and apply", || maintenance_mode(cluster))?;
        step("an invalid config is refused with its place", || {
            refuse_invalid_config(cluster, |words| cluster.osctl_insecure(words))?;
            cluster.osctl_insecure("version").run()
        })?;
        step("apply, bootstrap, health", || {
            let fingerprint = cluster.eventually(|| console_fingerprint(cluster))?;
            cluster
                .osctl_insecure("apply-config -f controlplane.yaml")
                .arg("--cert-fingerprint")
                .arg(fingerprint)
                .run()?;
            cluster.eventually(|| cluster.osctl("bootstrap").run())?;
            cluster.wait_until_healthy()?;
            cluster.osctl("kubeconfig").arg(cluster.file("kubeconfig")).run()?;
            cluster.kubectl("get nodes").prints(&[" Ready", "control-plane"])
        })?;
        step("an invalid config leaves a running node as it was", || {
            let state = || anyhow::Ok((cluster.osctl("get machineconfig").json()?, cluster.services()?));
            let before = state()?;
            refuse_invalid_config(cluster, |words| cluster.osctl(words))?;
            ensure!(state()? == before, "the node's config or services changed");
            Ok(())
        })?;
        step("a caller without the node's certificate gets nothing", || strangers(cluster, &endpoint))?;
        step("service and logs", || inspect(cluster))?;
        step("shutdown", || {
            cluster.osctl("shutdown").run()?;
            cluster.eventually(|| cluster.command("show").prints(&["stopped"]))
        })
    })
}

/// Points a generated client config at the node, and makes it the cluster's.
fn adopt_client_config(cluster: &Cluster, file: &str) -> Result<()> {
    fs::copy(cluster.env.home().join(file), cluster.file("osconfig"))?;
    cluster.talosctl("config endpoint").arg(&cluster.node().address).run()?;
    cluster.talosctl("config node").arg(&cluster.node().cluster_address).run().map(drop)
}

fn console_fingerprint(cluster: &Cluster) -> Result<String> {
    let console = cluster.node().console_text();
    expect_text(&console.to_lowercase(), &[&cluster.node().cluster_address, "maintenance", "fingerprint"])?;
    // A SHA-256 digest in base64.
    let fingerprint = console.split_whitespace().rfind(|word| word.len() == 44 && word.ends_with('='));
    Ok(fingerprint.context("the console shows no fingerprint")?.to_owned())
}

fn maintenance_mode(cluster: &Cluster) -> Result<()> {
    cluster.osctl_insecure("version").prints(&["v1.12.6+corten."])?;
    cluster.osctl_insecure("get addresses").prints(&[&cluster.node().cluster_address])?;
    cluster.osctl_insecure("get machineconfig").fails_with(&["os:admin"])?;
    cluster.osctl("bootstrap").fails_with(&["maintenance mode"])?;
    let wrong = format!("{}=", "A".repeat(43));
    cluster
        .osctl_insecure("apply-config -f controlplane.yaml")
        .arg("--cert-fingerprint")
        .arg(wrong)
        .fails_with(&["not the one given"])?;
    Ok(())
}

fn refuse_invalid_config(cluster: &Cluster, osctl: impl Fn(&str) -> Program) -> Result<()> {
    let valid = cluster.env.read("controlplane.yaml")?;
    let mut lines: Vec<_> = valid.lines().map(str::to_owned).collect();
    let index = lines.iter().position(|line| line.trim() == "type: controlplane").context("the config has no type")?;
    let indent = lines[index].len() - lines[index].trim_start().len();
    lines.insert(index, format!("{}certSAMs: [a.test]", " ".repeat(indent)));
    cluster.env.write("invalid.yaml", lines.join("\n"))?;
    let refusal = osctl("apply-config -f invalid.yaml").fails_with(&["machine.certSAMs"])?.stderr;
    let numbers: Vec<usize> = refusal.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok()).collect();
    let place = [index + 1, indent + 1];
    ensure!(numbers.windows(2).any(|pair| pair == place), "expected the line and column {place:?} in: {refusal}");
    Ok(())
}

fn strangers(cluster: &Cluster, endpoint: &str) -> Result<()> {
    let env = cluster.env;
    for words in ["version", "get addresses", "apply-config -f controlplane.yaml"] {
        let refused = cluster.osctl_insecure(words).fails_with(&["certificate"])?;
        ensure!(!refused.stdout.contains("v1.12.6"), "the node answered: {}", refused.stdout);
    }
    // This client trusts the node, so only the node can be the one that refuses.
    env.osctl(&format!("gen config mine {endpoint} --offline --output other")).run()?;
    let authority = |config: &str| config.lines().find(|line| line.trim().starts_with("ca:")).map(str::to_owned);
    let (own, other) = (env.read("osconfig")?, env.read("other/osconfig")?);
    let (theirs, ours) = authority(&other).zip(authority(&own)).context("an osconfig has no CA")?;
    env.write("stranger", other.replace(&theirs, &ours))?;
    let address = &cluster.node().address;
    let words = format!("service --osconfig stranger -e {address} -n {address}");
    env.osctl(&words).fails_with(&["refused the client certificate"]).map(drop)
}

fn inspect(cluster: &Cluster) -> Result<()> {
    cluster.osctl("service").prints(&["apid", "containerd", "etcd", "kubelet"])?;
    let tail = cluster.osctl("logs etcd --tail 3").run()?;
    ensure!(tail.lines().count() == 3, "expected three lines:\n{tail}");

    let followed = File::create(cluster.env.home().join("followed"))?;
    let mut follower = cluster.osctl("logs kubelet --follow --tail 1").spawn(followed)?;
    let follow = || {
        cluster.eventually(|| expect_text(&cluster.env.read("followed")?, &["\n"]))?;
        cluster.osctl("service kubelet restart").run()?;
        cluster.eventually(|| expect_text(&cluster.env.read("followed")?, &["Started kubelet"]))
    };
    let outcome = follow();
    follower.kill()?;
    follower.wait()?;
    outcome
}

/// An unmodified talosctl, with its generated config unedited.
pub fn with_talosctl(env: &Env, provisioner: Provisioner) -> Result<()> {
    env.with_cluster(provisioner, "--skip-config", |cluster| {
        let node = cluster.node();
        let endpoint = format!("https://{}:6443", node.cluster_address);
        env.tool("talosctl", &format!("gen config mine {endpoint} --kubernetes-version 1.34.3")).run()?;
        adopt_client_config(cluster, "talosconfig")?;

        step("apply-config warns of what takes no effect", || {
            let words = format!("apply-config --insecure -e {0} -n {0} -f controlplane.yaml", node.address);
            let applied = cluster.talosctl(&words).succeed()?;
            expect_text(&(applied.stdout + &applied.stderr), &["WARNING", "machine.install.image"])
        })?;
        step("bootstrap", || cluster.eventually(|| cluster.talosctl("bootstrap").run()))?;
        step("health", || cluster.talosctl("health").words(&cluster.wait_timeout()).run())?;
        step("a second bootstrap is refused", || cluster.talosctl("bootstrap").fails_with(&["AlreadyExists"]))?;
        step("service and logs", || {
            cluster.talosctl("version").prints(&["v1.12.6+corten."])?;
            cluster.talosctl("service").prints(&["etcd", "kubelet", "Running", "OK"])?;
            cluster.talosctl("logs etcd").prints(&["ready to serve client requests"])
        })?;
        step("kubeconfig", || {
            cluster.talosctl("kubeconfig").arg(cluster.file("kubeconfig")).run()?;
            // The host reaches a virtual machine only at its forwarded address.
            cluster.kubectl(&format!("config set-cluster mine --server https://{}:6443", node.address)).run()?;
            cluster.kubectl("get nodes").prints(&[" Ready", "v1.34.3"])
        })?;
        step("a pod reaches a Service by its name", || life::run_pods(cluster))
    })
}
