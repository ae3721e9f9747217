//! Upgrading Kubernetes, one component at a time.
//!
//! The config is the only record of progress. Each step changes one image in it, so a run can be
//! dropped at any point and the next one goes on from there.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::upgrade_plan::{Others, Stage, Step, Version, check_skew, plan};
use super::{Client, KubernetesNode, NODES, Server};
use crate::cluster::Member;
use crate::containers::{Component, ComponentBinary, DefaultVersions, fetch_binary, needs_pull};
use crate::etcd::{Membership, snapshot_to_disk};
use crate::facts::{NodeFacts, kubernetes_config};
use crate::lifecycle::Applier;
use crate::runtime::Store;
use crate::services::ServiceStatus;
use crate::tool;

const HEALTH_DEADLINE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(100);

pub enum Report {
    Waiting(String),
    Done(String),
}

pub struct Upgrade<'a> {
    pub store: &'a Store,
    pub applier: &'a Applier,
    pub from: Option<Version>,
    pub to: Version,
    pub dry_run: bool,
    pub stage: Stage,
    pub report: &'a (dyn Fn(Report) + Sync),
}

impl Upgrade<'_> {
    pub async fn run(&self) -> anyhow::Result<()> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let _turn = ONE_AT_A_TIME.lock().await;
        let (store, to) = (self.store, self.to);
        let active = kubernetes_config(store).context("this node runs no Kubernetes")?;
        // Unless a node has just booted, this is known already.
        let defaults = store.wait_for::<DefaultVersions, _>(DefaultVersions::current).await;
        let is_in_cluster = active.config.control_plane.is_none() || Membership::is_active(store)?;
        ensure!(is_in_cluster, "the cluster is not bootstrapped; apply a config with the new images");
        self.check_nothing_else_is_pending()?;
        let images = Component::enabled(&active.config).map(|it| (it, it.image(&active.config, &defaults)));
        let mut steps = plan(images, self.from, to)?;
        if self.dry_run {
            return self.describe(&steps).await;
        }

        steps.retain(|step| self.stage == Stage::Fetch || self.stage.restarts(step.component));
        for step in steps.iter().filter(|step| step.old != step.new) {
            (self.report)(Report::Waiting(format!("fetching {}", step.new)));
            self.fetch(step).await.with_context(|| format!("nothing was stopped: {}", step.new))?;
        }
        if self.stage == Stage::Fetch {
            return Ok(());
        }
        // Once the new API server has run, the data is no longer what the old one wrote.
        if let Some(first) = steps.first().filter(|step| step.component == Component::ApiServer && step.old != step.new)
        {
            (self.report)(Report::Waiting("saving a snapshot of etcd".to_owned()));
            let path = snapshot_to_disk(store, &format!("kubernetes-{}", first.version)).await?;
            (self.report)(Report::Done(format!("saved a snapshot of etcd as {}", path.display())));
        }
        for step in &steps {
            if step.old != step.new {
                self.check_nothing_else_is_pending()?;
                check_skew(step.component, to, &self.others().await?)?;
                self.applier.set_image(step.component.stock(), step.new.clone()).await?;
            }
            self.wait_until_healthy(step).await?;
            (self.report)(Report::Done(format!("{} runs {to}", step.component.name())));
        }
        if !self.stage.restarts(Component::Kubelet) {
            return Ok(());
        }
        // Otherwise taking an image out of the config would be a downgrade.
        let (defaults, store) = (DefaultVersions { kubernetes: to.to_string(), ..(*defaults).clone() }, store.clone());
        spawn_blocking(move || defaults.record(&store)).await??;
        if self.stage == Stage::Whole {
            let done = format!("Kubernetes is at {to}. Update the images in your own copy of the machine config too");
            (self.report)(Report::Done(done));
        }
        Ok(())
    }

    /// Fails unless every other control plane's API server is ready.
    async fn others(&self) -> anyhow::Result<Others> {
        let node = NodeFacts::gather(self.store).ok().context("the node is not ready; see `osctl get conditions`")?;
        let (mut others, members) = (Others::default(), self.store.list::<Member>());
        if members.iter().all(|(name, _)| *name == node.name) {
            return Ok(others);
        }
        for (name, member) in members.iter().filter(|(name, member)| *name != node.name && member.is_control_plane()) {
            let ask = async {
                let mut client = Client::observer_of(&node, Server::of_member(member).collect()).await?;
                client.check_readiness().await?;
                let answer = client.get("/version").await?.unwrap_or_default();
                answer["gitVersion"].as_str().and_then(Version::without_suffix).context("it tells no version")
            };
            let version =
                ask.await.with_context(|| format!("the upgrade needs the API server of {name} to be ready"))?;
            others.api_servers.push((name.clone(), version));
        }
        let note = |object: &serde_json::Value| {
            let version = object["status"]["nodeInfo"]["kubeletVersion"].as_str().and_then(Version::without_suffix);
            others.kubelets.extend(object["metadata"]["name"].as_str().map(str::to_owned).zip(version));
        };
        Client::observer(&node).await?.list_in_pages(NODES, note).await?;
        Ok(others)
    }

    fn check_nothing_else_is_pending(&self) -> anyhow::Result<()> {
        ensure!(!crate::upgrade::is_under_way(self.store), "an OS upgrade is under way; see `osctl get upgrades`");
        ensure!(crate::lifecycle::staged_documents()?.is_none(), "a staged config would be lost; reboot into it first");
        Ok(())
    }

    async fn describe(&self, steps: &[Step]) -> anyhow::Result<()> {
        for Step { component, old, new, .. } in steps {
            let source = if needs_pull(*component, new).await? { "to be pulled" } else { "on the node" };
            let change = if old == new { format!("stays at {old}") } else { format!("{old} -> {new} ({source})") };
            (self.report)(Report::Done(format!("{}: {change}", component.name())));
        }
        if self.stage == Stage::Whole {
            (self.report)(Report::Done("This was a dry run: nothing has changed.".to_owned()));
        }
        Ok(())
    }

    async fn fetch(&self, step: &Step) -> anyhow::Result<()> {
        let answer = tool::output(&fetch_binary(step.component, &step.new).await?, &["--version"], "").await?;
        let version = answer.trim().strip_prefix("Kubernetes ").and_then(Version::without_suffix);
        let version = version.with_context(|| format!("its {} does not tell its version", step.component.name()))?;
        ensure!(version == self.to, "its {} is version {version}, not {}", step.component.name(), self.to);
        Ok(())
    }

    /// What keeps the component from being healthy at the new version.
    fn obstacle(&self, step: &Step) -> Option<String> {
        let name = step.component.name();
        let binary = self.store.get::<ComponentBinary>(name).filter(|binary| binary.image == step.new.to_string());
        let Some((binary, status)) = binary.and_then(|it| it.path.clone()).zip(self.store.get::<ServiceStatus>(name))
        else {
            return Some("its binary is not ready".to_owned());
        };
        let running = status.pid.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
        if !status.healthy {
            return Some(status.reason().to_owned());
        } else if running.as_deref() != Some(Path::new(&binary)) {
            return Some("the old version still runs".to_owned());
        } else if step.component != Component::Kubelet
            || !crate::facts::kubernetes_config(self.store)?.config.registers_node()
        {
            return None;
        }
        match KubernetesNode::own(self.store) {
            Some(node) if Version::without_suffix(&node.kubelet_version) == Some(self.to) => {
                (!node.ready).then(|| format!("the node is not Ready: {}", node.reason))
            }
            _ => Some("the Node does not show the new version yet".to_owned()),
        }
    }

    async fn wait_until_healthy(&self, step: &Step) -> anyhow::Result<()> {
        let (name, deadline, mut last) = (step.component.name(), Instant::now() + HEALTH_DEADLINE, String::new());
        while let Some(obstacle) = self.obstacle(step) {
            if Instant::now() >= deadline {
                bail!(
                    "{name} is not healthy: {obstacle}. See `osctl logs {name}`, and run this command again to go on"
                );
            }
            if obstacle != last {
                (self.report)(Report::Waiting(format!("waiting for {name}: {obstacle}")));
                last = obstacle;
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
