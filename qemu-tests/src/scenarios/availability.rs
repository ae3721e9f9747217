//! A cluster that loses each of its control planes in turn, while a client writes through the virtual IP.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::network::inside;
use super::pod_network;
use crate::harness::{Cluster, Env, Node, Program, Provisioner, Writer, expect_text, step};

pub const FLAGS: &str = "--controlplanes 3 --workers 2 --vip";
const IPV6_VIP: &str = "fd00:5::253";

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Killed,
    Isolated,
}

pub fn virtual_ip(cluster: &Cluster) -> Result<String> {
    let server = cluster.kubectl("config view --minify -o jsonpath={.clusters[0].cluster.server}").run()?;
    Ok(server.trim_start_matches("https://").trim_end_matches(":6443").to_owned())
}

/// By what the kernel says.
fn has_address(node: &Node, address: &str) -> Result<bool> {
    Ok(node.pid.is_some()
        && inside(node, || Program::new("ip").words("-o address").run())?.contains(&format!(" {address}/")))
}

/// Waits until a node other than `former` has the address. `former` must have let go by then.
fn next_holder(cluster: &Cluster, address: &str, former: Option<&Node>) -> Result<Node> {
    let (old, others): (Vec<_>, Vec<_>) =
        cluster.show()?.into_iter().partition(|node| former.is_some_and(|former| former.name == node.name));
    let holder = cluster.eventually(|| {
        let holder = others.iter().find(|node| has_address(node, address).unwrap_or(false));
        holder.cloned().with_context(|| format!("no other node has {address}"))
    })?;
    for node in old {
        ensure!(!has_address(&node, address)?, "both {} and {} have {address}", node.name, holder.name);
    }
    Ok(holder)
}

/// Both objects list every control plane but `absent`.
fn expect_endpoints(cluster: &Cluster, absent: Option<&Node>) -> Result<()> {
    let mut present = cluster.control_planes();
    present.retain(|node| absent.is_none_or(|absent| absent.name != node.name));
    let expected: BTreeSet<_> = present.iter().map(|node| node.cluster_address.as_str()).collect();
    for (kind, path) in [("endpoints", ".subsets[*].addresses[*].ip"), ("endpointslice", ".endpoints[*].addresses[*]")]
    {
        let words = format!("get {kind} kubernetes --request-timeout 10s -o jsonpath={{{path}}}");
        let listed = cluster.kubectl_on(present[0], &words).run()?;
        ensure!(listed.split(' ').collect::<BTreeSet<_>>() == expected, "the {kind} list {listed}");
    }
    Ok(())
}

/// Has each control plane suffer the fault while it holds the virtual IP, and returns the longest gap in the writes.
pub fn lose_each_control_plane(cluster: &Cluster, fault: Fault) -> Result<Duration> {
    let (address, mut longest) = (virtual_ip(cluster)?, Duration::ZERO);
    let (harm, mend) = match fault {
        Fault::Killed => ("kill", "start"),
        Fault::Isolated => ("isolate", "heal"),
    };
    for node in cluster.control_planes() {
        give_virtual_ip_to(cluster, &address, node)?;
        let writer = Writer::start(cluster, &address)?;
        step(&format!("{harm} {}", node.name), || {
            cluster.power_node(node, harm)?;
            next_holder(cluster, &address, Some(node))?;
            writer.wait_for_more()?;
            cluster.eventually(|| expect_endpoints(cluster, Some(node)))?;
            let through_the_proxy =
                || cluster.kubectl("--server https://127.0.0.1:7445 --request-timeout 5s get nodes").run();
            cluster
                .workers()
                .into_iter()
                .try_for_each(|it| cluster.eventually(|| inside(it, through_the_proxy)).map(drop))
        })?;
        step(&format!("{mend} {}", node.name), || {
            cluster.power_node(node, mend)?;
            cluster.eventually(|| expect_endpoints(cluster, None))
        })?;
        let report = writer.finish()?;
        println!("  {} writes, none lost; the longest gap was {:.1?}", report.acknowledged, report.longest_gap);
        longest = longest.max(report.longest_gap);
    }
    Ok(longest)
}

/// By restarting the API server of each other holder.
fn give_virtual_ip_to(cluster: &Cluster, address: &str, wanted: &Node) -> Result<()> {
    let mut stopped = Vec::new();
    loop {
        let holder = next_holder(cluster, address, None)?;
        if holder.name == wanted.name {
            break;
        }
        stop_api_server(cluster, &holder)?;
        ensure!(!has_address(&holder, address)?, "{} has {address} without an API server", holder.name);
        stopped.push(holder);
    }
    stopped.iter().try_for_each(|node| cluster.osctl_on(node, "service kube-apiserver start").run().map(drop))?;
    cluster.eventually(|| expect_endpoints(cluster, None))
}

/// Returns as soon as it has been told to end.
fn stop_api_server(cluster: &Cluster, node: &Node) -> Result<()> {
    cluster.osctl_on(node, "service kube-apiserver stop").run()?;
    cluster.eventually(|| {
        let status = cluster.osctl_on(node, "get services kube-apiserver").json()?;
        ensure!(status["spec"]["state"] != "Running", "it still runs");
        Ok(())
    })
}

fn an_ipv6_address_moves(cluster: &Cluster) -> Result<()> {
    // The host takes no neighbour advertisement from an isolated cluster, so a worker is the client.
    let client = cluster.workers()[0];
    let ip = |words: &str| inside(client, || Program::new("ip").words(words).run());
    ip(&format!("route add {IPV6_VIP} dev eth0"))?;
    let words = format!("--server https://[{IPV6_VIP}]:6443 --request-timeout 5s get nodes");
    let answers = || inside(client, || cluster.kubectl(&words).run());
    cluster.eventually(answers)?;
    let holder = next_holder(cluster, IPV6_VIP, None)?;
    stop_api_server(cluster, &holder)?;
    // No wait: it must be out of both before it is told to end.
    expect_endpoints(cluster, Some(&holder))?;
    let next = next_holder(cluster, IPV6_VIP, Some(&holder))?;
    let mac = inside(&next, || Program::new("ip").words("-brief link show eth0").run())?;
    let mac = mac.split_whitespace().nth(2).context("eth0 has no address")?;
    // Nothing has been sent to it since, so only the announcement can have changed this.
    cluster.eventually(|| expect_text(&ip(&format!("neighbour show {IPV6_VIP}"))?, &[mac]))?;
    cluster.eventually(answers)?;
    cluster.osctl_on(&holder, "service kube-apiserver start").run().map(drop)
}

pub fn a_cluster_outlives_each_control_plane(env: &Env) -> Result<()> {
    let ipv6 = format!("{{apiVersion: v1alpha1, kind: Layer2VIPConfig, name: '{IPV6_VIP}', link: eth0}}");
    env.write("patch.yaml", format!("{}\n---\n{ipv6}", pod_network::DUAL_STACK))?;
    env.with_cluster(Provisioner::Sandbox, &format!("{FLAGS} --config-patch @patch.yaml"), |cluster| {
        let (near, far) = (cluster.workers()[0], cluster.workers()[1]);
        pod_network::start_servers(cluster, near, far)?;
        pod_network::check_paths(cluster, near, far, 2)?;
        step("talosctl health passes", || cluster.talosctl("health").words(&cluster.wait_timeout()).run())?;
        step("monitoring finds every control plane", || {
            let addresses: Vec<_> = cluster.control_planes().iter().map(|node| node.cluster_address.as_str()).collect();
            for (name, port) in [("etcd", 2379), ("kube-controller-manager", 10257), ("kube-scheduler", 10259)] {
                cluster.eventually(|| {
                    cluster.kubectl(&format!("get -n kube-system endpointslice corten-{name}")).prints(&addresses)
                })?;
                inside(near, || Ok(std::net::TcpStream::connect((addresses[0], port))?))?;
            }
            Ok(())
        })?;
        step("an API server leaves the endpoints and an IPv6 address before it stops", || {
            an_ipv6_address_moves(cluster)
        })?;
        step("writes go on through a restart of machined", || {
            let address = virtual_ip(cluster)?;
            give_virtual_ip_to(cluster, &address, cluster.node())?;
            let writer = Writer::start(cluster, &address)?;
            cluster.sandbox_kill_machined()?;
            cluster.wait_until_healthy()?;
            writer.finish().map(|report| println!("  the longest gap was {:.1?}", report.longest_gap))
        })?;
        for fault in [Fault::Killed, Fault::Isolated] {
            lose_each_control_plane(cluster, fault)?;
        }
        step("the cluster is healthy again", || cluster.wait_until_healthy())?;
        step("pods follow their node to a new address", || pod_network::a_node_moves(cluster, near, far))?;
        step("a node that is gone loses its routes, and health names it", || {
            pod_network::a_node_goes(cluster, near, far)
        })
    })
}
