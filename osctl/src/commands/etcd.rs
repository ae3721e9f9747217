//! `osctl etcd`

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use corten_api::corten::SaveSnapshotRequest;
use corten_api::corten::etcd_service_client::EtcdServiceClient;
use corten_api::machine::EtcdSnapshotRequest;
use corten_node::etcd_snapshot::SnapshotFile;
use tokio::signal::unix::{SignalKind, signal};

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
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    match command {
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
            Some(path) => format!("saved {}, {} bytes", path.display(), download(&connection, path).await?),
            None => format!("saved {} on the node", save_on_node(&connection, on_node.as_deref().unwrap_or("")).await?),
        });
        Ok(())
    });
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Cancel safety: dropping the download is what removes its unfinished file.
    tokio::select! {
        (_, outcome) = outcome => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("interrupted"),
    }
}

/// Has a control plane keep a snapshot on its own disk, and returns the path there.
async fn save_on_node(connection: &Connection, label: &str) -> Result<String> {
    let request = SaveSnapshotRequest { label: label.to_owned() };
    let reply = EtcdServiceClient::new(connection.transport()).save_snapshot(request).await?;
    Ok(only(reply.into_inner().messages)?.path)
}

async fn download(connection: &Connection, path: &Path) -> Result<u64> {
    ensure!(path != "-", "a snapshot is checked before it is handed over, so it needs a file");
    // Replace what a link points to, not the link.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    ensure!(fs::metadata(&path).ok().is_none_or(|it| it.is_file()), "{} is not a regular file", path.display());
    let writing = || format!("writing {}", path.display());
    let staged = SnapshotFile::create(&path).with_context(writing)?;
    let mut chunks = connection.machine().etcd_snapshot(EtcdSnapshotRequest {}).await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        staged.file().write_all(&chunk.bytes).with_context(writing)?;
    }
    staged.commit().with_context(writing)
}
