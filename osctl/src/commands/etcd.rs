//! `osctl etcd`

use std::path::PathBuf;

use anyhow::Result;
use corten_api::corten::SaveSnapshotRequest;
use corten_api::corten::etcd_service_client::EtcdServiceClient;
use corten_api::machine::EtcdSnapshotRequest;

use super::snapshot_file::{download, until_interrupted};
use crate::connection::{Connection, Options, on_each, only};
use crate::progress::Progress;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Members(super::etcd_members::Command),
    /// Save a verified snapshot of the cluster's data
    #[command(after_help = "Example:\n  osctl etcd snapshot -n 10.0.0.2 etcd.db")]
    Snapshot {
        /// It is replaced only by a whole snapshot
        #[arg(required_unless_present = "on_node")]
        file: Option<PathBuf>,
        /// Keep it on the node instead, with this label in its name
        #[arg(long, conflicts_with = "file", value_name = "LABEL")]
        on_node: Option<String>,
    },
    /// List, take and fetch the backups that the cluster keeps
    #[command(subcommand, after_help = "Example:\n  osctl etcd backup list -n 10.0.0.2")]
    Backup(super::backup::Command),
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    match command {
        Command::Backup(command) => super::backup::run(options, command).await,
        Command::Members(command) => super::etcd_members::run(options, command).await,
        Command::Snapshot { file, on_node } => snapshot(options, file, on_node).await,
    }
}

async fn snapshot(options: &Options, file: Option<PathBuf>, on_node: Option<String>) -> Result<()> {
    let nodes = [options.one_node("etcd snapshot")?];
    let outcome = on_each(&nodes, async |node| {
        let connection = node.connect().await?;
        let progress = Progress::new(&node.name);
        progress.waiting("taking a snapshot of etcd");
        progress.note(&match &file {
            Some(path) => {
                let bytes = download(connection.machine().etcd_snapshot(EtcdSnapshotRequest {}), path).await?;
                format!("saved {}, {bytes} bytes", path.display())
            }
            None => format!("saved {} on the node", save_on_node(&connection, on_node.as_deref().unwrap_or("")).await?),
        });
        Ok(())
    });
    until_interrupted(async { outcome.await.1 }).await
}

/// Has a control plane keep a snapshot on its own disk, and returns the path there.
async fn save_on_node(connection: &Connection, label: &str) -> Result<String> {
    let request = SaveSnapshotRequest { label: label.to_owned() };
    let reply = EtcdServiceClient::new(connection.transport()).save_snapshot(request).await?;
    Ok(only(reply.into_inner().messages)?.path)
}
