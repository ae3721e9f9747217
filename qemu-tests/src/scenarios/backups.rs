//! Backups, recovery and the rotation of the encryption key.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::harness::{Cluster, Env, Node, Program, Provisioner, S3Server, Writer, expect_text, step};

const OFF_SITE: &str = "no backup of etcd is off the control planes";
const KEYS_FILE: &str = "run/corten/services/kube-apiserver/encryption.json";

pub fn apply_policy(cluster: &Cluster, backup: Value) -> Program {
    cluster
        .osctl("policy apply -f -")
        .input(&json!({ "apiVersion": "corten/v1", "kind": "ClusterPolicy", "backup": backup }))
}

fn create_secret(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.kubectl(&format!("create secret generic {name} --from-literal key=value-of-{name}")).run().map(drop)
}

/// From a list, which fails if any Secret cannot be read.
fn expect_secrets(cluster: &Cluster, node: &Node, names: &[&str]) -> Result<()> {
    let list = || {
        cluster.kubectl_on(node, "get secrets -o").arg("go-template={{range .items}}{{.data.key|base64decode}} {{end}}")
    };
    let expected: String = names.iter().map(|name| format!("value-of-{name} ")).collect();
    let found = cluster.eventually(|| list().run())?;
    ensure!(found == expected, "{} has {found:?}, not {expected:?}", node.name);
    Ok(())
}

/// The name and the location of each backup whose location starts so, oldest first.
fn backups(cluster: &Cluster, node: &Node, place: &str) -> Result<Vec<(String, String)>> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let listed = cluster.osctl_on(node, "etcd backup list").documents()?;
    Ok(listed
        .iter()
        .map(|it| (text(&it["name"]), text(&it["location"])))
        .filter(|it| it.1.starts_with(place))
        .collect())
}

fn health(cluster: &Cluster) -> Result<String> {
    Ok(cluster.osctl("health").words(&cluster.wait_timeout()).succeed()?.stderr)
}

fn config_key(cluster: &Cluster) -> Result<String> {
    let config = fs::read_to_string(cluster.file("controlplane.yaml"))?;
    let key = config.lines().find_map(|line| line.trim().strip_prefix("secretboxEncryptionSecret: "));
    Ok(key.context("the config has no key")?.trim_matches(['"', '\'']).to_owned())
}

fn apply_first_config(cluster: &Cluster) -> Result<()> {
    cluster.osctl("apply-config -f").arg(cluster.file("controlplane.yaml")).run().map(drop)
}

fn bad_snapshots_change_nothing(cluster: &Cluster) -> Result<()> {
    let env = cluster.env;
    let whole = fs::read(env.home().join("etcd.db"))?;
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (content, flags, cause) in [
        (&flipped[..], "", "does not match its SHA-256"),
        (&whole[..whole.len() / 2], "", "cut short"),
        (&[], "--recover-skip-hash-check", "is empty"),
        (&whole[..16384], "--recover-skip-hash-check", "etcd cannot"),
    ] {
        env.write("bad.db", content)?;
        cluster.osctl("bootstrap --recover-from bad.db").words(flags).fails_with(&[cause])?;
    }
    let config = fs::read_to_string(cluster.file("controlplane.yaml"))?;
    env.write("other.yaml", config.replace(&config_key(cluster)?, &format!("{}=", "A".repeat(43))))?;
    cluster.osctl("apply-config -f other.yaml").run()?;
    cluster.osctl("bootstrap --recover-from etcd.db").fails_with(&["Secrets cannot be read", "another cluster"])?;
    let root = cluster.sandbox_root()?;
    for folder in ["etcd/member", "etcd-upload", "etcd-recovery"] {
        ensure!(!root.join("var/lib").join(folder).exists(), "a refusal left {folder}");
    }
    apply_first_config(cluster)
}

pub fn a_lost_node_is_recovered_from_its_backup(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        create_secret(cluster, "before")?;
        step("a policy is taken whole or not at all", || {
            cluster.osctl("policy get").prints(&["interval: 1h"])?;
            apply_policy(cluster, json!({ "keep": 7 })).run()?;
            apply_policy(cluster, json!({ "keep": 9, "interval": "soon" })).fails_with(&["backup.interval"])?;
            cluster.osctl("policy get").prints(&[r#""keep":7"#])?;
            expect_text(&health(cluster)?, &[OFF_SITE])
        })?;
        let seen = step("a backup is taken and fetched, and does not replace a live cluster", || {
            cluster.osctl("etcd backup get latest etcd.db").fails_with(&["knows of no backup"])?;
            cluster.osctl("etcd backup now").prints(&["/var/lib/corten/etcd-backups/"])?;
            cluster.osctl("etcd backup get latest etcd.db").run()?;
            create_secret(cluster, "later")?;
            cluster.osctl("bootstrap --recover-from etcd.db").fails_with(&["bootstrapped"])?;
            expect_secrets(cluster, cluster.node(), &["before", "later"])?;
            cluster.kubectl("get secret later -o jsonpath={.metadata.resourceVersion}").run()
        })?;
        step("the node loses EPHEMERAL", || cluster.lose_ephemeral(cluster.node()))?;
        cluster.eventually(|| cluster.osctl("policy get").prints(&[r#""keep":7"#]))?;
        step("bad snapshots change nothing", || bad_snapshots_change_nothing(cluster))?;
        step("talosctl recovers it, and watchers must list again", || {
            cluster.talosctl("bootstrap --recover-from etcd.db").run()?;
            expect_secrets(cluster, cluster.node(), &["before"])?;
            let watch = format!("get --raw /api/v1/secrets?watch=1&timeoutSeconds=5&resourceVersion={seen}");
            cluster.kubectl(&watch).prints(&["too old resource version"])
        })
    })
}

fn rotate(cluster: &Cluster) -> Program {
    cluster.osctl("rotate-encryption-key --timeout 15m")
}

pub fn keys_rotate_twice_and_a_new_machine_recovers_from_s3(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        let (node, s3) = (cluster.node(), S3Server::start(cluster)?);
        create_secret(cluster, "a")?;
        let first = step("what lands in the bucket is sealed, and faults of the bucket are named", || {
            for (key, value, cause) in [("secretAccessKey", json!("wrong"), "403"), ("ca", Value::Null, "certificate")]
            {
                let mut settings = s3.settings();
                settings[key] = value;
                apply_policy(cluster, json!({ "s3": settings })).run()?;
                cluster.osctl("etcd backup now").fails_with(&["is on the node, but not in S3", cause])?;
                expect_text(&health(cluster)?, &[OFF_SITE])?;
            }
            apply_policy(cluster, json!({ "s3": s3.settings() })).run()?;
            cluster.osctl("etcd backup now").run()?;
            ensure!(!health(cluster)?.contains(OFF_SITE), "health still warns");
            let (name, location) = backups(cluster, node, "s3://")?.pop().context("S3 has no backup")?;
            ensure!(!String::from_utf8_lossy(&s3.get(&location)?).contains("/registry/"), "it is not sealed");
            cluster.osctl("etcd backup get latest etcd.db").run()?;
            ensure!(
                !String::from_utf8_lossy(&fs::read(env.home().join("etcd.db"))?).contains("hush"),
                "it has the S3 key"
            );
            Ok((name, location))
        })?;
        step("a rotation restarts nothing and loses no write", || {
            let (before, writer) = (cluster.services()?, Writer::start(cluster, &node.address)?);
            rotate(cluster).run()?;
            writer.finish()?;
            ensure!(cluster.services()? == before, "a service restarted");
            create_secret(cluster, "b")
        })?;
        step("a second one outlasts osctl, machined and the old config", || {
            cluster.osctl("rotate-encryption-key --timeout 1s").fails_with(&["started a rotation", "timed out"])?;
            cluster.sandbox_kill_machined()?;
            cluster.eventually(|| apply_first_config(cluster))?;
            expect_text(&cluster.eventually(|| rotate(cluster).succeed())?.stderr, &["is under way"])?;
            create_secret(cluster, "c")
        })?;
        step("the API server reads every Secret with the newest key alone", || {
            let keys = fs::read_to_string(cluster.sandbox_root()?.join(KEYS_FILE))?;
            ensure!(
                keys.matches(r#""secret""#).count() == 1 && !keys.contains(&config_key(cluster)?),
                "old keys are in use"
            );
            cluster.osctl("service kube-apiserver restart").run()?;
            cluster.wait_until_healthy()?;
            cluster.talosctl("get machineconfig -o yaml").prints(&["secretboxEncryptionSecret"])?;
            expect_secrets(cluster, node, &["a", "b", "c"])
        })?;
        cluster.osctl("etcd backup now").run()?;
        step("a blank machine needs only the first config and the policy", || {
            cluster.osctl("reset --yes --graceful=false").run()?;
            cluster.osctl_insecure("apply-config").arg("-f").arg(cluster.file("controlplane.yaml")).run()?;
            cluster.eventually(|| {
                cluster.osctl("bootstrap --recover-from-backup latest").fails_with(&["--for-recovery"])
            })?;
            apply_policy(cluster, json!({ "s3": s3.settings() })).arg("--for-recovery").run()?;
            let (sound, recover_first) = (s3.get(&first.1)?, format!("bootstrap --recover-from-backup {}", first.0));
            s3.put(&first.1, &sound[..sound.len() - 1])?;
            cluster.osctl(&recover_first).fails_with(&["damaged"])?;
            s3.put(&first.1, sound)?;
            cluster.osctl("bootstrap --recover-from-backup latest").run()?;
            expect_secrets(cluster, node, &["a", "b", "c"])?;
            cluster.lose_ephemeral(node)?;
            cluster.eventually(|| cluster.osctl(&recover_first).run())?;
            expect_secrets(cluster, node, &["a"])
        })?;
        step("a copy of etcd's own file needs its flag", || {
            create_secret(cluster, "d")?;
            cluster.osctl("service etcd stop").run()?;
            cluster.eventually(|| cluster.services()?["etcd"].pid.map_or(Ok(()), |_| Err(anyhow!("etcd runs"))))?;
            fs::copy(cluster.sandbox_root()?.join("var/lib/etcd/member/snap/db"), env.home().join("raw.db"))?;
            cluster.lose_ephemeral(node)?;
            cluster.osctl("bootstrap --recover-from raw.db").fails_with(&["--recover-skip-hash-check"])?;
            cluster.osctl("bootstrap --recover-from raw.db --recover-skip-hash-check").run()?;
            expect_secrets(cluster, node, &["a", "d"])
        })
    })
}

fn rotate_while_one_is_down(cluster: &Cluster, nodes: &[&Node]) -> Result<()> {
    let writer = Writer::start(cluster, &nodes[0].address)?;
    cluster.power_node(nodes[2], "kill")?;
    cluster.eventually(|| create_secret(cluster, "b").or_else(|_| expect_secrets(cluster, nodes[0], &["a", "b"])))?;
    let mut first_osctl = rotate(cluster).spawn(Stdio::null())?;
    cluster.eventually(|| cluster.osctl("get encryptionkeys").prints(&["corten-"]))?;
    cluster.osctl("rotate-encryption-key --timeout 3s").fails_with(&["adding the new key", &nodes[2].name])?;
    cluster.power_node(nodes[2], "start")?;
    ensure!(first_osctl.wait()?.success(), "the rotation failed");
    writer.finish()?;
    create_secret(cluster, "c")?;
    nodes.iter().try_for_each(|node| {
        let keys = cluster.talosctl_on(node, &format!("read /{KEYS_FILE}")).run()?;
        ensure!(!keys.contains(&config_key(cluster)?), "{} still has the old key", node.name);
        expect_secrets(cluster, node, &["a", "b", "c"])
    })
}

pub fn three_control_planes_come_back_from_s3_after_a_rotation(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "--controlplanes 3", |cluster| {
        let (nodes, s3) = (cluster.control_planes(), S3Server::start(cluster)?);
        create_secret(cluster, "a")?;
        step("a rotation waits for a control plane that is down", || rotate_while_one_is_down(cluster, &nodes))?;
        step("backups are taken everywhere, and only our own old ones go", || {
            cluster.osctl("token create").run()?;
            apply_policy(cluster, json!({ "interval": "10s", "keep": 2, "s3": s3.settings() })).run()?;
            let in_s3 = || backups(cluster, nodes[0], "s3://");
            let (first, location) = cluster.eventually(|| in_s3()?.pop().context("S3 has no backup"))?;
            let folder = location.rsplit_once('/').context("no folder")?.0;
            let others = [format!("{folder}/notes.txt"), format!("{folder}/20200101T000000Z-00.db.sealed")];
            others.iter().try_for_each(|other| s3.put(other, "not ours"))?;
            for (node, place, count) in nodes.iter().map(|node| (node, "/var", 2)).chain([(&nodes[0], "s3://", 3)]) {
                cluster.eventually(|| {
                    let found = backups(cluster, node, place)?;
                    ensure!(found.len() == count && found[count - 2].0 > first, "{} has {found:?}", node.name);
                    Ok(())
                })?;
            }
            others.iter().try_for_each(|other| s3.get(other).map(drop))
        })?;
        step("all three lose EPHEMERAL, and one command brings the cluster back", || {
            // Or the first would join the others again.
            nodes.iter().try_for_each(|node| cluster.osctl_on(node, "service etcd stop").run().map(drop))?;
            nodes.iter().try_for_each(|node| cluster.lose_ephemeral(node))?;
            cluster.eventually(|| cluster.osctl_on(nodes[1], "etcd backup list").run())?;
            cluster.osctl_on(nodes[1], "bootstrap --recover-from-backup latest").run()?;
            cluster.wait_for_voters(nodes[1], 3)?;
            nodes.iter().try_for_each(|node| expect_secrets(cluster, node, &["a", "b", "c"]))?;
            ensure!(cluster.osctl("token list").documents()?.is_empty(), "a token came back");
            Ok(())
        })?;
        step("two are gone for good, and the third goes on alone", || {
            create_secret(cluster, "d")?;
            nodes[1..].iter().try_for_each(|node| cluster.power_node(node, "kill"))?;
            cluster.osctl_on(nodes[0], "etcd snapshot etcd.db").run()?;
            cluster.eventually(|| cluster.osctl_on(nodes[0], "bootstrap --recover-from etcd.db").run())?;
            cluster.wait_for_voters(nodes[0], 1)?;
            expect_secrets(cluster, nodes[0], &["a", "b", "c", "d"])?;
            create_secret(cluster, "e")
        })
    })
}
