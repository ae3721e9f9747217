//! A cluster that lasts as long as a test, and explains itself when the test fails.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Env, PATIENCE, Program, host, retry, step};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Provisioner {
    Qemu,
    Sandbox,
}

impl fmt::Display for Provisioner {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Qemu { "qemu" } else { "sandbox" })
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub role: String,
    pub address: String,
    pub cluster_address: String,
    pub state: String,
    pub pid: Option<u32>,
    pub console: PathBuf,
    pub disks: Vec<PathBuf>,
}

impl Node {
    pub fn console_text(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.console).unwrap_or_default()).into_owned()
    }
}

#[derive(Deserialize)]
struct Shown {
    id: String,
    nodes: Vec<Node>,
}

pub struct Cluster<'a> {
    pub env: &'a Env,
    pub provisioner: Provisioner,
    pub name: &'a str,
    /// What the cluster's link, table and cgroups on the host are called.
    pub id: String,
    /// As they were when the cluster had been created.
    pub nodes: Vec<Node>,
}

impl Env {
    /// Runs `body` on an isolated cluster, created with these further flags.
    pub fn with_cluster(
        &self,
        provisioner: Provisioner,
        flags: &str,
        body: impl FnOnce(&Cluster) -> Result<()>,
    ) -> Result<()> {
        self.with_named_cluster("test", provisioner, &format!("--isolated {flags}"), body)
    }

    /// Afterwards it destroys the cluster, and checks that nothing is left of it.
    pub fn with_named_cluster(
        &self,
        name: &str,
        provisioner: Provisioner,
        flags: &str,
        body: impl FnOnce(&Cluster) -> Result<()>,
    ) -> Result<()> {
        let timeout = patience(provisioner).as_secs();
        let words = format!("create --provisioner {provisioner} --wait-timeout {timeout}s {flags}");
        let created = step(&words, || self.cluster_command(name, &words).run());
        let cluster = match Cluster::open(self, name, provisioner) {
            Ok(cluster) => cluster,
            Err(error) => return created.and(Err(error)),
        };
        if let Err(error) = created.and_then(|_| body(&cluster)) {
            cluster.explain();
            return Err(error);
        }
        step("destroy leaves nothing behind", || {
            cluster.command("destroy").run()?;
            host::expect_no_trace(self, name, Some(&cluster.id))
        })
    }
}

fn patience(provisioner: Provisioner) -> Duration {
    if provisioner == Provisioner::Qemu { PATIENCE } else { PATIENCE / 5 }
}

fn show(env: &Env, name: &str) -> Result<Shown> {
    Ok(serde_json::from_value(env.cluster_command(name, "show").json()?)?)
}

impl<'a> Cluster<'a> {
    fn open(env: &'a Env, name: &'a str, provisioner: Provisioner) -> Result<Self> {
        let Shown { id, nodes } = show(env, name)?;
        Ok(Self { env, provisioner, name, id, nodes })
    }

    pub fn node(&self) -> &Node {
        &self.nodes[0]
    }

    /// The nodes as they are now.
    pub fn show(&self) -> Result<Vec<Node>> {
        Ok(show(self.env, self.name)?.nodes)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.env.state().join(self.name).join(name)
    }

    pub fn command(&self, words: &str) -> Program {
        self.env.cluster_command(self.name, words)
    }

    /// `osctl cluster node VERB` on the first node.
    pub fn power(&self, verb: &str) -> Result<()> {
        self.power_node(self.node(), verb)
    }

    pub fn osctl(&self, words: &str) -> Program {
        self.env.osctl(words).env("OSCONFIG", self.file("osconfig"))
    }

    /// For the first node while it is in maintenance mode.
    pub fn osctl_insecure(&self, words: &str) -> Program {
        self.env.osctl(words).words("--insecure -n").arg(&self.node().address)
    }

    pub fn talosctl(&self, words: &str) -> Program {
        self.env.tool("talosctl", words).env("TALOSCONFIG", self.file("osconfig"))
    }

    pub fn kubectl(&self, words: &str) -> Program {
        self.env.tool("kubectl", words).env("KUBECONFIG", self.file("kubeconfig"))
    }

    /// The flag for a command that waits by itself.
    pub fn wait_timeout(&self) -> String {
        format!("--wait-timeout {}s", patience(self.provisioner).as_secs())
    }

    pub fn wait_until_healthy(&self) -> Result<()> {
        // A booting node can answer on one link before it has the address that the call names.
        self.eventually(|| self.osctl("health").words(&self.wait_timeout()).run()).map(drop)
    }

    pub fn eventually<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        retry(patience(self.provisioner), attempt)
    }

    fn explain(&self) {
        let print = |title: &str, text: &str, lines: usize| {
            let all: Vec<_> = text.lines().collect();
            println!("---- {title}\n{}", all[all.len().saturating_sub(lines)..].join("\n").replace('\x1b', "^["));
        };
        let report = |title: &str, program: Program| {
            let finished = program.within(Duration::from_secs(30)).finish().context(title.to_owned())?;
            print(title, &(finished.stdout + &finished.stderr), 60);
            anyhow::Ok(finished.succeeded)
        };
        for node in &self.nodes {
            print(&format!("console of {}", node.name), &node.console_text(), 60);
        }
        for node in self.nodes.iter().skip(1) {
            for words in ["get conditions", "service", "logs machined --tail 30"] {
                let _ = report(&format!("{words} of {}", node.name), self.osctl_on(node, words));
            }
        }
        if !report("conditions", self.osctl("get conditions")).unwrap_or(false) {
            let _ = report("conditions in maintenance mode", self.osctl_insecure("get conditions"));
            return;
        }
        let _ = report("services", self.osctl("service"));
        let _ = report("log of machined", self.osctl("logs machined --tail 60"));
        for service in self.services().unwrap_or_default().keys() {
            let _ = report(&format!("log of {service}"), self.osctl(&format!("logs {service} --tail 15")));
        }
        if self.file("kubeconfig").exists() {
            let _ = report("pods", self.kubectl("get nodes,pods --all-namespaces -o wide"));
            let _ = report("events", self.kubectl("events --all-namespaces"));
        }
    }
}
