//! Pods on several nodes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::harness::{Cluster, Env, Node, Provisioner, expect_text, pod, step};

pub const DUAL_STACK: &str = "cluster: {network: {podSubnets: [10.244.0.0/16, 'fd00:10:244::/56'], serviceSubnets: [10.96.0.0/12, 'fd00:10:96::/112']}}";
const NODE_PORT: u16 = 30080;
const HOST_PORT: u16 = 8888;
/// Serves its caller's address, and a file that fills many packets.
const SERVER: &str = r"mkdir -p /www/cgi-bin; cd /www; head -c 300000 /dev/zero > large
printf '#!/bin/sh\necho; echo caller $REMOTE_ADDR\n' > cgi-bin/who; chmod +x cgi-bin/who; httpd -p 8080";

/// Starts a server on each of the two nodes, named after it, and a Service for that of `far`.
pub fn start_servers(cluster: &Cluster, near: &Node, far: &Node) -> Result<()> {
    for node in [near, far] {
        cluster.osctl_on(node, "image import").arg(cluster.env.tools.join("busybox.tar")).run()?;
        // Only this namespace may have host ports.
        let mut pod = pod("kube-system", &node.name, SERVER);
        pod["spec"]["nodeName"] = json!(node.name);
        pod["spec"]["containers"][0]["ports"] = json!([{ "containerPort": 8080, "hostPort": HOST_PORT }]);
        cluster.apply(&pod)?;
    }
    cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": "far", "namespace": "kube-system" },
        "spec": {
            "type": "NodePort",
            "ipFamilyPolicy": "PreferDualStack",
            "selector": { "app": far.name },
            "ports": [{ "port": 8080, "nodePort": NODE_PORT }],
        },
    }))
}

fn words(cluster: &Cluster, object: &str, path: &str) -> Result<Vec<String>> {
    cluster.eventually(|| {
        let found = cluster.kubectl(&format!("get -n kube-system {object} -o jsonpath={{{path}}}")).run()?;
        ensure!(!found.is_empty(), "{object} has no {path}");
        Ok(found.split(' ').map(str::to_owned).collect())
    })
}

fn pod_addresses(cluster: &Cluster, node: &Node) -> Result<Vec<String>> {
    words(cluster, &format!("pod/{}", node.name), ".status.podIPs[*].ip")
}

/// The pod on `from` calls a server, which must see it as `caller`.
fn call(cluster: &Cluster, from: &Node, host: &str, port: u16, caller: &str) -> Result<()> {
    let url = if host.contains(':') { format!("http://[{host}]:{port}") } else { format!("http://{host}:{port}") };
    let script = format!("timeout 5 wget -qO- {url}/cgi-bin/who; timeout 10 wget -qO- {url}/large | wc -c");
    let pod = format!("--namespace kube-system {}", from.name);
    cluster.eventually(|| cluster.in_pod(&pod, &script).prints(&[&format!("{caller}]"), "300000"]))
}

fn call_from_outside(cluster: &Cluster, node: &Node, port: u16) -> Result<()> {
    cluster.eventually(|| {
        let patience = Duration::from_secs(3);
        let mut stream = TcpStream::connect_timeout(&format!("{}:{port}", node.address).parse()?, patience)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(b"GET /cgi-bin/who HTTP/1.0\r\n\r\n")?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        expect_text(&reply, &["caller"])
    })
}

pub fn check_paths(cluster: &Cluster, near: &Node, far: &Node, families: usize) -> Result<()> {
    let (own, others) = step("pods start", || Ok((pod_addresses(cluster, near)?, pod_addresses(cluster, far)?)))?;
    let service = words(cluster, "service/far", ".spec.clusterIPs[*]")?;
    ensure!([&own, &others, &service].iter().all(|it| it.len() == families), "{own:?}, {others:?}, {service:?}");
    step("a pod reaches another node's pod, and its Service, under its own address", || {
        let mut paths = others.iter().zip(&own).chain(service.iter().zip(&own));
        paths.try_for_each(|(to, caller)| call(cluster, near, to, 8080, caller))?;
        call(cluster, near, "far.kube-system.svc.cluster.local", 8080, "")
    })?;
    step("what leaves the pod network has the node's address", || {
        call(cluster, near, &far.cluster_address, HOST_PORT, &near.cluster_address)
    })?;
    step("a NodePort answers on a node without the pod, and a host port on its own", || {
        call_from_outside(cluster, near, NODE_PORT).and_then(|()| call_from_outside(cluster, far, HOST_PORT))
    })
}

pub fn a_node_moves(cluster: &Cluster, near: &Node, far: &Node) -> Result<()> {
    let address = format!("{}.200", far.cluster_address.rsplit_once('.').context("no IPv4 address")?.0);
    let interface = json!({ "interface": "eth0", "addresses": [format!("{address}/24")] });
    let kubelet = json!({ "nodeIP": { "validSubnets": [format!("{address}/32")] } });
    let patch = json!({ "machine": { "network": { "interfaces": [interface] }, "kubelet": kubelet } });
    cluster.talosctl_on(far, "patch machineconfig").arg(format!("--patch={patch}")).run()?;
    for node in [near, far] {
        cluster.eventually(|| cluster.osctl_on(node, "get podpeers").arg(&far.name).prints(&[&address]))?;
    }
    call(cluster, near, &pod_addresses(cluster, far)?[0], 8080, &pod_addresses(cluster, near)?[0])
}

pub fn a_node_goes(cluster: &Cluster, near: &Node, far: &Node) -> Result<()> {
    let subnets = words(cluster, &format!("node/{}", far.name), ".spec.podCIDRs[*]")?;
    let expect_routes = |count: usize| {
        let routes = cluster.osctl_on(near, "get routes").run()?;
        ensure!(subnets.iter().filter(|subnet| routes.contains(*subnet)).count() == count, "the routes are\n{routes}");
        Ok(())
    };
    expect_routes(subnets.len())?;
    cluster.power_node(far, "kill")?;
    cluster.kubectl("delete node").arg(&far.name).run()?;
    cluster.eventually(|| expect_routes(0))?;
    cluster.osctl("health --wait-timeout 20s").fails_with(&[&far.name]).map(drop)
}

pub fn pods_on_two_nodes_reach_each_other(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "--workers 1 --vip", |cluster| {
        let (near, far) = (&cluster.nodes[0], &cluster.nodes[1]);
        start_servers(cluster, near, far)?;
        check_paths(cluster, near, far, 1)?;
        step("talosctl finds the cluster healthy, and misses a node that is not in it", || {
            let health = |workers: &str| {
                cluster.talosctl(&format!("health --control-plane-nodes {} --worker-nodes {workers}", near.address))
            };
            health(&far.address).words(&cluster.wait_timeout()).run()?;
            let refusal = health("192.0.2.9").words("--wait-timeout 1s").fails_with(&["192.0.2.9"]);
            refusal.map(drop)
        })
    })
}
