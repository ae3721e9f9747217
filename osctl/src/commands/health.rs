//! `osctl health`

use std::time::{Duration, Instant};

use anyhow::Result;
use corten_api::cluster::cluster_service_client::ClusterServiceClient;
use corten_api::cluster::{ClusterInfo, HealthCheckRequest};

use super::parse_duration;
use crate::connection::{Node, Options, on_each};
use crate::progress::Progress;

/// The node knows best why a wait failed, so its own deadline comes first by this much.
const NODE_HEAD_START: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// How long to wait
    #[arg(long, default_value = "20m", value_parser = parse_duration, value_name = "DURATION")]
    wait_timeout: Duration,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = [options.one_node("health")?];
    let outcome = on_each(&nodes, async |node| {
        let progress = Progress::new(&node.name);
        wait_until_healthy(node, args.wait_timeout, &progress).await?;
        progress.note("the cluster is healthy");
        Ok(())
    });
    outcome.await.1
}

/// Waits for the node's API too, and outlasts a restart of the node.
pub async fn wait_until_healthy(node: &Node, timeout: Duration, progress: &Progress) -> Result<()> {
    let started = Instant::now();
    let checks = node.retry(progress, async |connection| {
        // A wait of zero would mean the node's default.
        let remaining = timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(1));
        let request = HealthCheckRequest {
            wait_timeout: Some(remaining.try_into()?),
            cluster_info: Some(ClusterInfo::default()),
        };
        let mut lines = ClusterServiceClient::new(connection.transport()).health_check(request).await?.into_inner();
        while let Some(line) = lines.message().await? {
            match line.message.trim_end() {
                warning if warning.starts_with("warning: ") => progress.note(warning),
                step => progress.waiting(step),
            }
        }
        Ok(())
    });
    progress.within(timeout + NODE_HEAD_START, checks).await
}
