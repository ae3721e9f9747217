//! The networks of local clusters. A way out is judged by routes and rules, never by trying it.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, setns};

use crate::harness::Provisioner::{Qemu, Sandbox};
use crate::harness::{Cluster, Env, Node, Program, WITHOUT_KUBERNETES, expect_text, step};

/// Runs `work` in the network namespace of a sandbox node.
pub fn inside<T: Send>(node: &Node, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let supervisor = node.pid.context("the node is off")?;
    let is_init = |process: &PathBuf| {
        fs::read_to_string(process.join("status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{supervisor}\n")))
    };
    let init =
        fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).find(is_init).context("the node has no init")?;
    let namespace = File::open(init.join("ns/net"))?;
    let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(enter).join()).map_err(|_| anyhow!("a thread panicked"))?
}

fn reaches(from: &Node, to: &Node) -> Result<bool> {
    let api = format!("{}:50000", to.cluster_address).parse()?;
    inside(from, || Ok(TcpStream::connect_timeout(&api, Duration::from_secs(2)).is_ok()))
}

pub fn nodes_are_isolated_and_healed(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--controlplanes 3 --config-patch @off.yaml", |cluster| {
        let expect_links = |expected: [bool; 4]| {
            let nodes = cluster.show()?;
            cluster.eventually(|| {
                let links = [(0, 1), (1, 0), (2, 0), (1, 2)].map(|(from, to)| reaches(&nodes[from], &nodes[to]));
                let links = links.into_iter().collect::<Result<Vec<_>>>()?;
                ensure!(links == expected, "the links are {links:?}");
                Ok(())
            })
        };
        step("nodes reach each other", || expect_links([true; 4]))?;
        step("an isolated node reaches only the host, after a restart too", || {
            for verb in ["isolate", "kill", "start"] {
                cluster.power(verb)?;
            }
            cluster.eventually(|| cluster.osctl("version -n").arg(&cluster.node().cluster_address).run())?;
            cluster.command("show").prints(&["isolated"])?;
            expect_links([false, false, false, true])
        })?;
        step("a healed node reaches the others", || cluster.power("heal").and_then(|()| expect_links([true; 4])))
    })
}

pub fn clusters_coexist_and_only_one_routes_out(env: &Env) -> Result<()> {
    let routes = |cluster: &Cluster| inside(cluster.node(), || Program::new("ip").words("route").run());
    let rules = |cluster: &Cluster| Program::new("nft").words("list table inet").arg(&cluster.id).run();
    env.with_named_cluster("closed", Sandbox, "--isolated --skip-config", |closed| {
        env.with_named_cluster("open", Sandbox, "--skip-config --workers 1", |open| {
            ensure!(open.node().address != closed.node().address, "the clusters share an address");
            expect_text(&routes(open)?, &["default via"])?;
            expect_text(&rules(open)?, &["masquerade"])?;
            ensure!(!routes(closed)?.contains("default"), "the isolated node has a default route");
            let dropped = format!("iifname \"{}\" drop", closed.id);
            let rules = rules(closed)?;
            expect_text(&rules, &["hook input", "hook forward"])?;
            ensure!(rules.matches(&dropped).count() == 2 && !rules.contains("masquerade"), "the rules are {rules}");
            ensure!(reaches(&open.nodes[1], open.node())?, "the worker does not reach its control plane");
            ensure!(!reaches(open.node(), closed.node())?, "one cluster reaches the other");
            Ok(())
        })?;
        closed.osctl_insecure("version").run().map(drop)
    })
}

pub fn a_static_address_outlives_a_reboot(env: &Env) -> Result<()> {
    // With any link configured, DHCP runs only where the config asks for it. The host's way in needs it.
    let links = "apiVersion: v1alpha1\nkind: LinkConfig\nname: eth0\naddresses:\n  - address: 10.5.0.77/24\n\
        routes:\n  - destination: 10.6.0.0/16\n    gateway: 10.5.0.78\n---\n\
        apiVersion: v1alpha1\nkind: DHCPv4Config\nname: eth1\n";
    env.write("patch.yaml", format!("{WITHOUT_KUBERNETES}---\n{links}"))?;
    env.with_cluster(Qemu, "--skip-config --config-patch @patch.yaml", |cluster| {
        let node = cluster.node();
        let leased = format!("{}/24", node.cluster_address);
        let osctl = |words: &str| cluster.osctl(words).arg("-n").arg(&node.address);
        let is_static = || {
            let addresses = osctl("get addresses").within(Duration::from_secs(10)).run()?;
            expect_text(&addresses, &["10.5.0.77/24"])?;
            ensure!(!addresses.contains(&leased), "the lease is still in use:\n{addresses}");
            osctl("get routes").prints(&["10.6.0.0/16", "10.5.0.78"])
        };
        step("DHCP gives the first address", || {
            cluster.eventually(|| cluster.osctl_insecure("get addresses").prints(&[&leased]))
        })?;
        step("the config replaces it", || {
            cluster.osctl_insecure("apply-config").arg("-f").arg(cluster.file("controlplane.yaml")).run()?;
            cluster.eventually(is_static)
        })?;
        step("it is back after a reboot", || osctl("reboot").run().and_then(|_| cluster.eventually(is_static)))?;
        step("dmesg has the kernel's log", || osctl("dmesg").prints(&["Linux version"]))?;
        step("shutdown powers off", || {
            osctl("shutdown").run()?;
            cluster.eventually(|| cluster.command("show").prints(&["stopped"]))?;
            super::disks::expect_unmounted(&node.disks[0])
        })
    })
}
