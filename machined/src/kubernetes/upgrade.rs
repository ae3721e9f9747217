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

use super::KubernetesNode;
use super::upgrade_plan::{Step, Version, plan};
use crate::containers::{Component, ComponentBinary, DefaultVersions, fetch_binary, needs_pull};
use crate::etcd::{Membership, snapshot_to_disk};
use crate::facts::kubernetes_config;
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
        ensure!(Membership::is_active(store)?, "the cluster is not bootstrapped; apply a config with the new images");
        self.check_nothing_else_is_pending()?;
        let images = Component::enabled(&active.config).map(|it| (it, it.image(&active.config, &defaults)));
        let steps = plan(images, self.from, to)?;
        if self.dry_run {
            return self.describe(&steps).await;
        }

        for step in steps.iter().filter(|step| step.old != step.new) {
            (self.report)(Report::Waiting(format!("fetching {}", step.new)));
            self.fetch(step).await.with_context(|| format!("nothing was stopped: {}", step.new))?;
        }
        // Once the new API server has run, the data is no longer what the old one wrote.
        if let Some(first) = steps.first().filter(|step| step.old != step.new) {
            (self.report)(Report::Waiting("saving a snapshot of etcd".to_owned()));
            let path = snapshot_to_disk(store, &format!("kubernetes-{}", first.version)).await?;
            (self.report)(Report::Done(format!("saved a snapshot of etcd as {}", path.display())));
        }
        for step in &steps {
            if step.old != step.new {
                self.check_nothing_else_is_pending()?;
                self.applier.set_image(step.component.stock(), step.new.clone()).await?;
            }
            self.wait_until_healthy(step).await?;
            (self.report)(Report::Done(format!("{} runs {to}", step.component.name())));
        }
        // Otherwise taking an image out of the config would be a downgrade.
        let (defaults, store) = (DefaultVersions { kubernetes: to.to_string(), ..(*defaults).clone() }, store.clone());
        spawn_blocking(move || defaults.record(&store)).await??;
        (self.report)(Report::Done(format!(
            "Kubernetes is at {to}. Update the images in your own copy of the machine config too"
        )));
        Ok(())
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
        (self.report)(Report::Done("This was a dry run: nothing has changed.".to_owned()));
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
        } else if step.component != Component::Kubelet {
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
