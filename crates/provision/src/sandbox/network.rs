//! A sandbox cluster's network: a bridge, with one port for each node and one for the host.
//!
//! The bridge has a namespace of its own. The host's firewall never sees what nodes say to each
//! other, and the host holds only one link and one nftables table, both named by the cluster's tag.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use super::{BRIDGE, IP, NFT, dns};
use crate::{Cluster, Node, Record, addresses};

const HOST_PORT: &str = "host";

pub(super) struct Namespace(File);

impl Namespace {
    fn current() -> Result<Self> {
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    fn new() -> Result<Self> {
        Self::current()?.run(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("creating a network namespace")?;
            Self::current()
        })
    }

    fn of_bridge(cluster: &Cluster) -> Result<Self> {
        let keeper = cluster.keeper(BRIDGE).find().context("the cluster's network is not running")?;
        Ok(Self(File::open(format!("/proc/{}/ns/net", keeper.pid))?))
    }

    fn enter(&self) -> Result<()> {
        setns(&self.0, CloneFlags::CLONE_NEWNET).context("entering a network namespace")
    }

    /// Runs `work` with this thread, and the processes that it starts, in the namespace.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = Self::current()?;
        self.enter()?;
        let result = work();
        before.enter()?;
        result
    }

    /// How `ip` names the namespace.
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

fn ip(command: &str) -> Result<()> {
    IP.run(&command.split(' ').collect::<Vec<_>>())
}

/// Deletes a link if it exists. It can vanish at any moment, with the namespace of its peer.
fn delete_link(name: &str) -> Result<()> {
    let exists = || nix::net::if_::if_nametoindex(name).is_ok();
    if !exists() {
        return Ok(());
    }
    ip(&format!("link delete {name}")).or_else(|error| if exists() { Err(error) } else { Ok(()) })
}

/// Replaces a table in one transaction. Declaring it first lets the deletion succeed when it is absent.
fn replace_table(table: &str, content: Option<&str>) -> Result<()> {
    let content = content.map(|content| format!("table {table} {{\n{content}}}")).unwrap_or_default();
    NFT.run(&[&format!("add table {table}\ndelete table {table}\n{content}")])
}

/// The keeper that holds the bridge's namespace.
pub(crate) fn run(cluster: &Cluster) -> Result<()> {
    let (record, link) = (&cluster.record, cluster.record.tag());
    let _claims = addresses::claim_all(record)?;
    let (host, bridge) = (Namespace::current()?, Namespace::new()?);

    replace_table(&format!("inet {link}"), Some(&host_rules(record)))?;
    delete_link(&link)?;
    ip(&format!("link add {link} type veth peer name {HOST_PORT} netns {}", bridge.path()))?;
    ip(&format!("address add {}/24 dev {link}", record.gateway()))?;
    ip(&format!("link set {link} up"))?;
    if !record.isolated {
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("turning on forwarding")?;
    }

    bridge.enter()?;
    ip("link add nodes up type bridge")?;
    ip(&format!("link set {HOST_PORT} master nodes up"))?;
    ip(&format!("address add {}/24 dev nodes", record.name_server()))?;
    update_partitions(cluster)?;
    if !record.isolated {
        let forwarder = dns::Forwarder::bind(record.name_server())?;
        // Threads stay in the namespace in which they start, and there they reach the host's server.
        host.run(|| forwarder.start())?;
    }
    // Others find the bridge's namespace through this thread, which stays in it.
    cluster.keeper(BRIDGE).announce_ready()?;
    loop {
        std::thread::park();
    }
}

fn host_rules(record: &Record) -> String {
    let (link, network) = (record.tag(), record.network());
    let chain = |kind: &str, hook: &str, priority: &str, rules: &[String]| {
        format!("chain {hook} {{\ntype {kind} hook {hook} priority {priority}\n{}\n}}\n", rules.join("\n"))
    };
    let only_replies = |side: &str| {
        [format!("{side} \"{link}\" ct state established,related accept"), format!("{side} \"{link}\" drop")]
    };
    if record.isolated {
        // Input too: a proxy or a resolver on the host would be a way out.
        let nothing = [format!("iifname \"{link}\" drop"), format!("oifname \"{link}\" drop")];
        chain("filter", "input", "filter", &only_replies("iifname")) + &chain("filter", "forward", "filter", &nothing)
    } else {
        let masquerade = [format!("ip saddr {network} oifname != \"{link}\" masquerade")];
        chain("filter", "forward", "filter", &only_replies("oifname"))
            + &chain("nat", "postrouting", "srcnat", &masquerade)
    }
}

pub(super) fn remove_from_host(record: &Record) -> Result<()> {
    delete_link(&record.tag())?;
    replace_table(&format!("inet {}", record.tag()), None)
}

fn port(node: &Node) -> String {
    format!("node{}", node.cluster_address.octets()[3])
}

/// Makes a fresh namespace for a node, with `eth0` on the bridge.
pub(super) fn plug_in(cluster: &Cluster, node: &Node) -> Result<Namespace> {
    let (namespace, port) = (Namespace::new()?, port(node));
    Namespace::of_bridge(cluster)?.run(|| {
        delete_link(&port)?;
        let peer = format!("name eth0 address {} netns {}", node.mac_text(), namespace.path());
        ip(&format!("link add {port} master nodes up type veth peer {peer}"))
    })?;
    namespace.run(|| {
        ip("link set lo up")?;
        ip(&format!("address add {}/24 dev eth0", node.cluster_address))?;
        ip("link set eth0 up")?;
        if cluster.record.isolated {
            Ok(())
        } else {
            ip(&format!("route add default via {}", cluster.record.gateway()))
        }
    })?;
    Ok(namespace)
}

pub(super) fn update_partitions(cluster: &Cluster) -> Result<()> {
    let cut_off = cluster.record.nodes.iter().filter(|node| cluster.is_cut_off(node)).map(port);
    let rules: Vec<_> = cut_off
        .map(|port| {
            format!("iifname \"{port}\" oifname != \"{HOST_PORT}\" drop\noifname \"{port}\" iifname != \"{HOST_PORT}\" drop\n")
        })
        .collect();
    let chain = format!("chain forward {{\ntype filter hook forward priority filter\n{}}}\n", rules.concat());
    Namespace::of_bridge(cluster)?.run(|| replace_table("bridge partitions", (!rules.is_empty()).then_some(&chain)))
}
