//! Certificates: their renewal, those of people, revocation, and replacing the CAs.

use std::fs;

use anyhow::{Context, Result, ensure};
use corten_pki::Certificate;

use super::availability::{FLAGS, virtual_ip};
use crate::harness::{Cluster, Env, Program, Provisioner, Writer, step};

const ASKS_FOR_ITS_CERTIFICATE: &str = r#"{"machine":{"kubelet":{"extraArgs":{"rotate-server-certificates":"true"}}}}"#;
const ROTATE: &str = "rotate-ca --dry-run=false";

fn first_certificate(text: &str) -> Result<Certificate> {
    const END: &str = "-----END CERTIFICATE-----";
    let (start, end) = text.find("-----BEGIN CERT").zip(text.find(END)).context("there is no certificate")?;
    Ok(Certificate::from_pem(&text[start..end + END.len()])?)
}

/// By address, and so without a server name, as the API server calls a kubelet.
fn served(address: &str, port: u16) -> Result<Certificate> {
    let mut client = Program::new("openssl").words(&format!("s_client -noservername -connect {address}:{port}"));
    first_certificate(&client.finish()?.stdout)
}

fn osctl_as(cluster: &Cluster, osconfig: &str, words: &str) -> Program {
    cluster.osctl(words).words("--osconfig").arg(osconfig)
}

fn expect_kubelets_verified(cluster: &Cluster) -> Result<()> {
    cluster.nodes.iter().try_for_each(|node| {
        let call = format!("get --raw /api/v1/nodes/{}/proxy/healthz", node.name);
        cluster.eventually(|| cluster.kubectl(&call).prints(&["ok"]))
    })
}

pub fn are_renewed_issued_and_revoked(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        let address = &cluster.node().address;
        step("servers take up a new certificate", || {
            let folder = cluster.sandbox_root()?.join("run/corten/services");
            let servers = [("kube-apiserver", 6443), ("kubelet", 10250), ("etcd", 2379)];
            let before = servers.iter().map(|(_, port)| served(address, *port)).collect::<Result<Vec<_>>>()?;
            let pid = cluster.services()?["kube-apiserver"].pid;
            servers.iter().try_for_each(|(name, _)| fs::write(folder.join(name).join("server.pem"), "unusable"))?;
            cluster.sandbox_kill_machined()?;
            for ((name, port), old) in servers.into_iter().zip(before) {
                cluster.eventually(|| {
                    ensure!(served(address, port)? != old, "{name} still serves its old certificate");
                    Ok(())
                })?;
            }
            ensure!(cluster.services()?["kube-apiserver"].pid == pid, "the API server restarted");
            cluster.osctl("certs").prints(&["osconfig", "machine.ca", "apid/server", "kubelet/server", "364"])
        })?;
        step("a person's kubeconfig has only their rights", || {
            cluster.osctl("kubeconfig dev.kubeconfig --user dev --group team --ttl 1h").run()?;
            let kubectl = |words| cluster.kubectl(words).words("--kubeconfig dev.kubeconfig");
            kubectl("auth whoami").prints(&["dev", "[team system:authenticated]"])?;
            kubectl("get secrets").fails_with(&["Forbidden"])?;
            cluster.osctl("kubeconfig - --ttl 9000h").fails_with(&["certLifetime"])?;
            cluster.osctl("kubeconfig - --user=").fails_with(&["--user is empty"])?;
            cluster.osctl("certs revoke dev.kubeconfig").fails_with(&["rotate-ca --talos=false"]).map(drop)
        })?;
        step("a revoked client is refused, and its streams end", || {
            cluster.talosctl("config new leaked --roles os:reader").run()?;
            cluster.osctl("config new brief --roles os:reader,os:etcd:backup --crt-ttl 100h").run()?;
            let leaked = |words| osctl_as(cluster, "leaked", words).words("-n").arg(address);
            leaked("reboot").fails_with(&["os:reader"])?;
            let log = fs::File::create(env.home().join("followed"))?;
            let mut follower = leaked("logs machined -f").spawn(log)?;
            cluster.eventually(|| env.read("followed")?.lines().next().map(drop).context("no line yet"))?;
            cluster.osctl("certs revoke").arg(cluster.file("osconfig")).fails_with(&["in use"])?;
            cluster.osctl("certs revoke leaked").run()?;
            leaked("version").fails_with(&["revoked"])?;
            cluster.eventually(|| follower.try_wait()?.context("the stream goes on"))?;
            let warned = osctl_as(cluster, "brief", "version").succeed()?.stderr;
            crate::harness::expect_text(&warned, &["expires in 4 days"])
        })?;
        step("a kubelet that asks for its certificate gets it", || {
            cluster.osctl("patch mc -p").arg(ASKS_FOR_ITS_CERTIFICATE).run()?;
            cluster.eventually(|| cluster.kubectl("get csr").prints(&["kubelet-serving", "Approved,Issued"]))?;
            expect_kubelets_verified(cluster)
        })
    })
}

pub fn the_cas_rotate_under_a_writer(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, FLAGS, |cluster| {
        let (last_plane, worker) = (cluster.control_planes()[2], cluster.workers()[1]);
        step("a revocation reaches nodes that were off", || {
            cluster.osctl("config new leaked").run()?;
            [last_plane, worker].iter().try_for_each(|node| cluster.power_node(node, "kill"))?;
            cluster.osctl("certs revoke leaked").fails_with(&["3 of 5 nodes now refuse"])?;
            cluster.osctl(ROTATE).fails_with(&["must answer"])?;
            [last_plane, worker].iter().try_for_each(|node| cluster.power_node(node, "start"))?;
            for node in [last_plane, worker] {
                let version = format!("version -e {0} -n {0}", node.address);
                cluster.eventually(|| osctl_as(cluster, "leaked", &version).fails_with(&["revoked"]))?;
            }
            cluster.wait_until_healthy()
        })?;
        // Like a pod that started before the rotation: a token, and only the old CA.
        cluster.kubectl("create serviceaccount writer").run()?;
        cluster
            .kubectl("create clusterrolebinding writer --clusterrole admin --serviceaccount default:writer")
            .run()?;
        let token = cluster.kubectl("create token writer").run()?;
        fs::copy(cluster.file("osconfig"), env.home().join("old.osconfig"))?;
        fs::copy(cluster.file("kubeconfig"), env.home().join("old.kubeconfig"))?;
        let writer = Writer::with_token(cluster, &virtual_ip(cluster)?, Some(token.trim()))?;

        step("a dry run changes nothing", || {
            let before = cluster.machine_config()?;
            cluster.osctl("rotate-ca").run()?;
            ensure!(cluster.machine_config()? == before, "the config changed");
            Ok(())
        })?;
        step("an interrupted rotation goes on", || {
            let mut first = cluster.osctl(ROTATE).spawn(std::process::Stdio::null())?;
            let old = served(&cluster.node().address, 6443)?;
            cluster.eventually(|| {
                ensure!(served(&cluster.node().address, 6443)? != old, "the API server has its old certificate");
                Ok(())
            })?;
            first.kill().and_then(|()| first.wait())?;
            let again = cluster.osctl(ROTATE).succeed()?.stderr;
            crate::harness::expect_text(&again, &["going on with the rotation"])
        })?;
        step("the old credentials are refused, and no write is lost", || {
            writer.wait_for_more()?;
            // A client that believes the nodes, with its old certificate.
            let (old, new) = (env.read("old.osconfig")?, fs::read_to_string(cluster.file("osconfig"))?);
            let ca = |text: &str| text.lines().find(|line| line.contains(" ca: ")).unwrap_or_default().to_owned();
            env.write("mixed.osconfig", old.replace(&ca(&old), &ca(&new)))?;
            for node in &cluster.nodes {
                let version = format!("version -e {0} -n {0}", node.address);
                osctl_as(cluster, "old.osconfig", &version).fails_with(&["another cluster"])?;
                osctl_as(cluster, "mixed.osconfig", &version).fails_with(&["refused the client certificate"])?;
            }
            cluster.kubectl("get nodes --kubeconfig old.kubeconfig").fails_with(&["logged in"])?;
            cluster.osctl("kubeconfig --merge=false --force").arg(cluster.file("kubeconfig")).run()?;
            let report = writer.finish()?;
            println!("  {} writes, at most {:.1?} apart", report.acknowledged, report.longest_gap);
            cluster.wait_until_healthy()?;
            expect_kubelets_verified(cluster)?;
            cluster.talosctl("health").run().map(drop)
        })
    })
}
