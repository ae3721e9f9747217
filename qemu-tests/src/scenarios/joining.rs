//! Nodes that join by config or by token, and calls that reach them through a control plane.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::Provisioner::Sandbox;
use crate::harness::{Cluster, Env, Node, WITHOUT_KUBERNETES, expect_text, step};

fn adopt_client_config(cluster: &Cluster, file: &str) -> Result<()> {
    std::fs::copy(cluster.env.home().join(file), cluster.file("osconfig"))?;
    cluster.osctl("config endpoint").arg(&cluster.node().address).run()?;
    cluster.osctl("config node").arg(&cluster.node().address).run().map(drop)
}

fn apply_first(cluster: &Cluster, node: &Node, file: &str, patch: &Value) -> Result<()> {
    let words = format!("apply-config --insecure -n {} -f {file} -p", node.address);
    cluster.eventually(|| cluster.env.osctl(&words).arg(patch.to_string()).run()).map(drop)
}

/// Of the members that `target` knows.
fn names(cluster: &Cluster, target: &str) -> Result<Vec<String>> {
    let members = cluster.osctl("get members -n").arg(target).documents()?;
    members.iter().map(|member| Ok(member["spec"]["hostname"].as_str().context("no hostname")?.to_owned())).collect()
}

fn wait_for_members(cluster: &Cluster, target: &str, expected: &[&str]) -> Result<()> {
    let mut expected = expected.to_vec();
    expected.sort_unstable();
    cluster.eventually(|| {
        let found = names(cluster, target)?;
        ensure!(found == expected, "{target} knows {found:?}, not {expected:?}");
        Ok(())
    })
}

fn wait_for_cause(cluster: &Cluster, node: &Node, cause: &str) -> Result<()> {
    cluster
        .eventually(|| cluster.osctl("get conditions cluster-join --unverified -n").arg(&node.address).prints(&[cause]))
}

fn hostname(name: &str) -> Value {
    json!({ "machine": { "network": { "hostname": name } } })
}

fn token(cluster: &Cluster, flags: &str) -> Result<String> {
    Ok(cluster.osctl("token create").words(flags).run()?.trim().to_owned())
}

fn join(cluster: &Cluster, node: &Node, token: &str) -> crate::harness::Program {
    cluster.env.osctl(&format!("join {token} --insecure -n {}", node.address))
}

pub fn nodes_join_and_are_refused_with_the_cause(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, "--skip-config --workers 3", |cluster| {
        let [first, a, b, c] = &cluster.nodes[..] else { anyhow::bail!("expected four nodes") };
        env.write("off.yaml", WITHOUT_KUBERNETES)?;
        let generate = format!("gen config mine https://{}:6443 --offline --config-patch @off.yaml", first.address);
        env.osctl(&generate).run()?;
        env.osctl(&generate).words("--output other").run()?;
        adopt_client_config(cluster, "osconfig")?;

        step("a worker that cannot join says why, to its owner alone, and takes a better config", || {
            let mut wrong = hostname("a");
            wrong["machine"]["token"] = json!("abcdef.0123456789abcdef");
            apply_first(cluster, a, "worker.yaml", &wrong)?;
            wait_for_cause(cluster, a, "port 50001")?;
            cluster.osctl("version -e").arg(&a.address).arg("-n").arg(&a.address).fails_with(&["--unverified"])?;
            env.osctl("version --insecure -n").arg(&a.address).fails_with(&["certificate"])?;
            env.osctl("version --osconfig other/osconfig --unverified -n").arg(&a.address).fails_with(&["refused"])?;
            apply_first(cluster, first, "controlplane.yaml", &hostname("first"))?;
            wait_for_cause(cluster, a, "machine.token")?;
            let mut right = hostname("a");
            right["machine"]["certSANs"] = json!(["a.test", "first", first.address, c.address, "*.test"]);
            cluster
                .osctl("apply-config -f worker.yaml --unverified -n")
                .arg(&a.address)
                .arg("-p")
                .arg(right.to_string())
                .run()?;
            wait_for_members(cluster, "a", &["a", "first"])?;
            let served = cluster.osctl("get apicertificates -n a.test").json()?["spec"]["names"].clone();
            ensure!(served == json!(["a", "a.test", "localhost", a.address, "127.0.0.1", "::1"]), "it has {served}");
            Ok(())
        })?;
        step("a config from another cluster and a taken name are refused", || {
            apply_first(cluster, b, "other/worker.yaml", &hostname("b"))?;
            apply_first(cluster, c, "worker.yaml", &hostname("a"))?;
            wait_for_cause(cluster, c, "osctl member remove a")?;
            let other =
                |words: &str| env.osctl(words).words("--osconfig other/osconfig --unverified -n").arg(&b.address);
            cluster.eventually(|| other("get conditions").prints(&["another cluster"]))?;
            wait_for_members(cluster, "first", &["a", "first"])?;
            other("reset --yes --wait=false").run().map(drop)
        })?;
        step("a name is freed by hand, or by a reset", || {
            cluster.power_node(a, "kill")?;
            cluster.osctl("member remove nobody").fails_with(&["no member"])?;
            cluster.osctl("member remove a").run()?;
            cluster.eventually(|| cluster.osctl("get members a -n a").prints(&[&c.address]))?;
            cluster.osctl("reset --yes -n a").run()?;
            wait_for_members(cluster, "first", &["first"])
        })?;
        step("tokens", || {
            for node in [b, c] {
                cluster.eventually(|| env.osctl("version --insecure -n").arg(&node.address).run())?;
            }
            let [brief, revoked, once] = ["--ttl 1s", "", "--uses 1"].map(|flags| token(cluster, flags));
            let (brief, revoked, once) = (brief?, revoked?, once?);
            cluster.osctl("token create --role controlplane --ttl 48h").fails_with(&["at most 24h"])?;
            cluster.osctl("token revoke").arg(&revoked).prints(&["revoked"])?;
            join(cluster, b, &revoked).fails_with(&["is revoked"])?;
            join(cluster, b, &once[..200]).fails_with(&["not a whole join token"])?;
            join(cluster, b, &once).arg("-p").arg(hostname("not a name").to_string()).fails_with(&["hostname"])?;
            cluster.osctl("token list").prints(&["0/1"])?;
            join(cluster, b, &once).arg("-p").arg(hostname("b").to_string()).run()?;
            join(cluster, c, &once).fails_with(&["is spent"])?;
            cluster.eventually(|| join(cluster, c, &brief).arg("--dry-run").fails_with(&["expired"]))?;
            join(cluster, c, &token(cluster, "")?).arg("-p").arg(hostname("c").to_string()).run()?;
            wait_for_members(cluster, "c", &["b", "c", "first"])
        })?;
        step("both clients reach every node through one, and a dead node fails alone", || {
            let targets = format!("first,b,{},{}", c.address, a.address);
            for words in ["service", "logs apid --tail 1"] {
                let ours = cluster.osctl(words).arg("-n").arg(&targets).fails_with(&[&format!("{}: ", a.address)])?;
                ensure!(!ours.stderr.contains("nodes failed"), "more than one node failed: {}", ours.stderr);
                expect_text(&ours.stdout, &["first", &c.address])?;
            }
            let theirs = cluster.talosctl("service -n").arg(&targets).finish()?;
            expect_text(&theirs.stdout, &["first ", "b ", &c.address])?;
            expect_text(&theirs.stderr, &[&a.address])?;
            cluster.talosctl("get members -n c").prints(&["controlplane", "worker", &b.address])?;
            cluster.talosctl("logs apid -n b,c").prints(&["b: ", "c: "])?;
            cluster.osctl("version -n first -e").arg(&b.address).fails_with(&["only a control plane"])?;
            cluster.osctl("token list -n b").fails_with(&["no control plane"]).map(drop)
        })?;
        step("a worker's API and its members outlast the control plane and a reboot", || {
            cluster.osctl("shutdown -n first,b -e").arg(&first.address).run()?;
            cluster.osctl_on(c, "reboot").run()?;
            cluster.osctl_on(c, "get members").prints(&["first", &b.address])
        })
    })
}

pub fn talos_configs_and_a_token_make_a_cluster(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, "--skip-config --workers 2", |cluster| {
        let [first, worker, second] = &cluster.nodes[..] else { anyhow::bail!("expected three nodes") };
        let generate = format!("gen config mine https://{}:6443 --kubernetes-version 1.34.3", first.address);
        env.tool("talosctl", &generate).run()?;
        adopt_client_config(cluster, "talosconfig")?;

        step("a worker answers before the cluster is bootstrapped", || {
            cluster.talosctl("apply-config --insecure -f worker.yaml -n").arg(&worker.address).run()?;
            apply_first(
                cluster,
                first,
                "controlplane.yaml",
                &json!({ "cluster": { "coreDNS": { "disabled": true } } }),
            )?;
            cluster.eventually(|| cluster.talosctl("get conditions -n").arg(&worker.address).prints(&["bootstrapped"]))
        })?;
        let worker_name = step("it runs a pod, which the API server reaches", || {
            cluster.eventually(|| cluster.osctl("bootstrap").run())?;
            cluster.osctl("kubeconfig").arg(cluster.file("kubeconfig")).run()?;
            let import = || cluster.osctl("image import -n").arg(&worker.address).arg(env.tools.join("busybox.tar"));
            cluster.eventually(|| import().run())?;
            // The tests' pods tolerate a control plane.
            cluster.eventually(|| cluster.kubectl("cordon").arg(&first.name).run())?;
            cluster.eventually(|| cluster.start_pod("probe", "true"))?;
            cluster.eventually(|| cluster.in_pod("probe", "echo reached").prints(&["reached"]))?;
            let name = cluster.kubectl("get pod probe").json()?["spec"]["nodeName"].as_str().map(str::to_owned);
            let name = name.context("the pod has no node")?;
            cluster.eventually(|| cluster.osctl("get machinestatus -n").arg(&name).prints(&["running", "true"]))?;
            let config = cluster.osctl("get machineconfig -n").arg(&name).words("-o yaml").run()?;
            ensure!(config.contains("type: worker"), "the pod is on {name}");
            Ok(name)
        })?;
        step("its certificates follow a new address, and never take the control plane's", || {
            let added = format!("{}.77", worker.address.rsplit_once('.').context("no address")?.0);
            let addresses = [format!("{}/24", worker.address), format!("{added}/24")];
            let links = json!({ "interfaces": [{ "interface": "eth0", "addresses": addresses }] });
            let patch = json!({ "machine": { "certSANs": [first.address], "network": links } });
            cluster.osctl("apply-config -f worker.yaml -n").arg(&worker_name).arg("-p").arg(patch.to_string()).run()?;
            cluster.eventually(|| cluster.osctl("get workercertificates -n").arg(&added).prints(&[&first.address]))
        })?;
        step("a control plane joins by token, once, and routes calls", || {
            let token = token(cluster, "--role controlplane")?;
            join(cluster, second, &token).arg("-p").arg(hostname("second").to_string()).run()?;
            cluster.osctl("token list").prints(&["controlplane", "spent", &second.address])?;
            cluster.eventually(|| cluster.kubectl("get node second").prints(&[" Ready", "control-plane"]))?;
            cluster.eventually(|| {
                cluster.osctl("get members -e").arg(&second.address).arg("-n").arg(&worker_name).prints(&["second"])
            })?;
            cluster.osctl("token list -e").arg(&second.address).prints(&["spent"])
        })?;
        step("a reset drains the worker and frees its name", || {
            cluster.osctl("reset --yes -n").arg(&worker.address).run()?;
            ensure!(!names(cluster, &first.address)?.contains(&worker_name), "it is still a member");
            cluster.kubectl("get node").arg(&worker_name).prints(&["SchedulingDisabled"])
        })
    })
}
