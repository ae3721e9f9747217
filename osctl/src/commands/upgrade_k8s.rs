//! `osctl upgrade-k8s`

use std::time::Duration;

use anyhow::Result;
use corten_api::corten::KubernetesUpgradeRequest;
use corten_api::corten::kubernetes_service_client::KubernetesServiceClient;

use super::parse_duration;
use crate::connection::{Options, on_each};
use crate::progress::Progress;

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
    /// How long to wait
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = [options.one_node("upgrade-k8s")?];
    let request = KubernetesUpgradeRequest { to: args.to, from: args.from, dry_run: args.dry_run };
    let outcome = on_each(&nodes, async |node| {
        // A node that is down now is an error. One that restarts on the way is waited for.
        node.connect().await?;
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
    });
    outcome.await.1
}
