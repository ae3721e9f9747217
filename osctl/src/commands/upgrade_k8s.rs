//! `osctl upgrade-k8s`

use std::time::Duration;

use anyhow::{Context, Result};
use corten_api::corten::kubernetes_service_client::KubernetesServiceClient;
use corten_api::corten::{KubernetesUpgradeRequest, KubernetesUpgradeStage as Stage};

use super::{members, parse_duration};
use crate::connection::{Node, Options, on_each};
use crate::progress::{self, Progress};

const FETCHES_AT_ONCE: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The version to upgrade to, at most one minor version ahead
    #[arg(long, value_name = "VERSION")]
    to: String,
    /// Refuse unless the cluster runs this version
    #[arg(long, value_name = "VERSION")]
    from: Option<String>,
    /// Show the images that would change, and pull none
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for one stage of one node
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
}

async fn run_stage(node: &Node, args: &Args, stage: Stage, dry_run: bool) -> Result<()> {
    let request =
        KubernetesUpgradeRequest { to: args.to.clone(), from: args.from.clone(), dry_run, stage: stage.into() };
    // A node that is down now is an error. One that restarts on the way is waited for.
    node.connect().await?.machine().version(()).await?;
    let progress = Progress::new(&node.name);
    let upgrade = node.retry(&progress, async |connection| {
        let mut client = KubernetesServiceClient::new(connection.transport());
        let mut lines = client.upgrade_kubernetes(request.clone()).await?.into_inner();
        while let Some(line) = lines.message().await? {
            if line.is_done { progress.note(&line.message) } else { progress.waiting(&line.message) }
        }
        Ok(())
    });
    progress.within(args.timeout, upgrade).await
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = members::all(options).await?;
    if nodes.len() == 1 {
        return on_each(&nodes, async |node| run_stage(node, &args, Stage::Whole, args.dry_run).await).await.1;
    }
    // Every node must agree to the plan, and have its binaries, before any of them restarts anything.
    for batch in nodes.chunks(FETCHES_AT_ONCE) {
        on_each(batch, async |node| run_stage(node, &args, Stage::Fetch, args.dry_run).await).await.1?;
    }
    if args.dry_run {
        progress::note("This was a dry run: nothing has changed.");
        return Ok(());
    }
    for stage in [Stage::ApiServer, Stage::Controllers, Stage::Node] {
        for node in &nodes {
            run_stage(node, &args, stage, false).await.with_context(|| node.name.clone())?;
        }
    }
    progress::note(&format!(
        "Every node runs Kubernetes {}. Update the images in your own copies of the machine configs too",
        args.to
    ));
    Ok(())
}
