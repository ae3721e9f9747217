//! The firewall, the host DNS and the clock.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::network::inside;
use crate::harness::Provisioner::{Qemu, Sandbox};
use crate::harness::{Cluster, Env, Peer, WITHOUT_KUBERNETES, step};

/// The upstream is on the node's loopback, where no pod could reach it by itself.
pub const HOST_DNS: &str = "machine:
  network: {nameservers: [127.0.0.1], extraHostEntries: [{ip: 192.0.2.8, aliases: [static.example]}]}
  features: {hostDNS: {enabled: true, forwardKubeDNSToHost: true, resolveMemberNames: true}}\n";

/// Blocks all but the two APIs.
pub fn firewall() -> String {
    "---\n{apiVersion: v1alpha1, kind: NetworkDefaultActionConfig, ingress: block}\n".to_owned()
        + &rule("apis", "6443, 50000", "0.0.0.0/0")
}

pub fn rule(name: &str, ports: &str, subnet: &str) -> String {
    format!(
        "---\n{{apiVersion: v1alpha1, kind: NetworkRuleConfig, name: {name}, \
         portSelector: {{protocol: tcp, ports: [{ports}]}}, ingress: [{{subnet: {subnet}}}]}}\n"
    )
}

/// Applies the config that the cluster was created with, after `edit`.
pub fn apply(cluster: &Cluster, edit: impl FnOnce(String) -> String) -> Result<()> {
    cluster.env.write("edited.yaml", edit(fs::read_to_string(cluster.file("controlplane.yaml"))?))?;
    cluster.osctl("apply-config -f edited.yaml").run().map(drop)
}

/// Whether the first node's kernel answers, be it with a refusal.
pub fn lets_in(cluster: &Cluster, port: u16, wait: Duration) -> Result<bool> {
    let address = SocketAddr::new(cluster.node().address.parse()?, port);
    Ok(!TcpStream::connect_timeout(&address, wait).is_err_and(|error| error.kind() == ErrorKind::TimedOut))
}

fn expect_right_time(cluster: &Cluster, server: &str) -> Result<()> {
    cluster.eventually(|| {
        let time = cluster.osctl("time --check").arg(server).within(Duration::from_secs(30)).json()?;
        ensure!(time["aheadSeconds"].as_f64().is_some_and(|ahead| ahead.abs() < 5.0), "{time}");
        Ok(())
    })
}

pub fn pods_resolve_through_the_host_behind_a_firewall(env: &Env) -> Result<()> {
    env.write("patch.yaml", HOST_DNS)?;
    env.with_cluster(Sandbox, "--config-patch @patch.yaml", |cluster| {
        let (node, time_server) = (cluster.node(), format!("time.test:{}", Peer::TIME_PORT));
        let _peers = inside(node, || Ok([Peer::name_server()?, Peer::time_server(env)?]))?;
        let kubelet_is = |open: bool| {
            cluster.eventually(|| {
                ensure!(lets_in(cluster, 10250, Duration::from_millis(500))? == open, "open is not {open}");
                Ok(())
            })
        };
        step("the firewall closes the kubelet's port", || {
            apply(cluster, |text| text + &firewall())?;
            kubelet_is(false)?;
            cluster.eventually(|| cluster.osctl("get firewall").prints(&["block", "true"]))
        })?;
        step("a pod resolves upstream, static and member names", || {
            cluster.import_busybox()?;
            cluster.start_pod("client", "")?;
            let names = [("a.test", "192.0.2.7"), ("static.example", "192.0.2.8"), (&node.name, &node.cluster_address)];
            names.iter().try_for_each(|(name, address)| {
                cluster.eventually(|| cluster.in_pod("client", &format!("nslookup -type=a {name}.")).prints(&[address]))
            })
        })?;
        step("both clients compare the clock with chrony", || {
            expect_right_time(cluster, &time_server)?;
            cluster.talosctl("time --check").arg(&time_server).prints(&["NTP-SERVER", &time_server])?;
            cluster.talosctl("get timestatus").prints(&["TimeStatus", "true"])?;
            cluster.osctl("time").fails_with(&["the node's clock shows", "no time server"]).map(drop)
        })?;
        step("the server has no privileges, and the node resolves without it", || {
            let pid = cluster.services()?.remove("dns").and_then(|dns| dns.pid).context("dns is not running")?;
            cluster
                .talosctl(&format!("read /proc/{pid}/status"))
                .prints(&["Uid:\t53\t", "CapEff:\t0000000000000400"])?;
            cluster.talosctl("read /etc/resolv.conf").prints(&["nameserver 127.0.0.53\nnameserver 127.0.0.1\n"])?;
            cluster.osctl("service dns stop").run()?;
            cluster.eventually(|| {
                inside(node, || TcpStream::connect("127.0.0.53:53").err().context("it still listens"))
            })?;
            expect_right_time(cluster, &time_server)
        })?;
        step("removing the keys undoes them", || {
            apply(cluster, |text| text.replace("forwardKubeDNSToHost: true", "forwardKubeDNSToHost: false"))?;
            kubelet_is(true)?;
            cluster.eventually(|| {
                ensure!(!cluster.osctl("get addresses").run()?.contains("169.254.116.108"), "the address is left");
                Ok(())
            })
        })
    })
}

/// Powers the virtual machine on with its hardware clock at this time.
fn start_at(cluster: &Cluster, date: &str) -> Result<()> {
    let (home, path) = (cluster.env.home(), std::env::var("PATH")?);
    let script = format!("#!/bin/sh\nPATH=${{PATH#*:}} exec qemu-system-x86_64 \"$@\" -rtc base={date}\n");
    cluster.env.write("qemu-system-x86_64", script)?;
    fs::set_permissions(home.join("qemu-system-x86_64"), Permissions::from_mode(0o755))?;
    cluster.power("kill")?;
    let start = cluster.command("node start").arg(&cluster.node().name);
    start.env("PATH", format!("{}:{path}", home.display())).run().map(drop)
}

/// The cluster is not `--isolated`, so that its gateway leads to this process's loopback. Its suite has no other link.
pub fn a_wrong_clock_is_put_right(env: &Env) -> Result<()> {
    let _chrony = Peer::time_server(env)?;
    env.write("patch.yaml", format!("{HOST_DNS}---\n{WITHOUT_KUBERNETES}{}", firewall()))?;
    env.with_named_cluster("test", Qemu, "--config-patch @patch.yaml", |cluster| {
        let (network, _) = cluster.node().cluster_address.rsplit_once('.').context("no IPv4 address")?;
        let server = format!("{network}.1:{}", Peer::TIME_PORT);
        let status = |key: &str, wanted: Value| {
            cluster.eventually(|| {
                let status = cluster.osctl("get timestatus").within(Duration::from_secs(30)).json()?["spec"].take();
                ensure!(status[key] == wanted, "{status}");
                Ok(status)
            })
        };
        step("a dead clock starts at the saved time, behind the firewall", || {
            start_at(cluster, "2001-01-01T00:00:00")?;
            status("epoch", 1.into())?;
            let time = cluster.eventually(|| cluster.osctl("time --check").arg(&server).json())?;
            ensure!(time["aheadSeconds"].as_f64().is_some_and(|ahead| (-7200.0..0.0).contains(&ahead)), "{time}");
            cluster.eventually(|| cluster.osctl("get firewall").prints(&["block", "true"]))
        })?;
        step("a server in the config steps it", || {
            apply(cluster, |text| text.replacen("disabled: true", &format!("servers: ['{server}']"), 1))?;
            status("server", server.as_str().into())?;
            expect_right_time(cluster, &server)?;
            cluster.talosctl("time").prints(&[&server])
        })?;
        let year = 1970 + SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / 31_556_952;
        step("a clock that is past the client's certificate is stepped back", || {
            start_at(cluster, &format!("{}-06-01T00:00:00", year + 3))?;
            ensure!(status("synced", true.into())?["epoch"] == 1, "it was not stepped once");
            expect_right_time(cluster, &server)
        })?;
        step("the hardware clock keeps the time through a reboot", || {
            apply(cluster, |text| text)?;
            cluster.osctl("reboot").run()?;
            status("syncDisabled", true.into())?;
            expect_right_time(cluster, &server)
        })
    })
}
