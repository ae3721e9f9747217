//! `osctl bootstrap`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use corten_api::common::Data;
use corten_api::corten::BackupRequest;
use corten_api::corten::backup_service_client::BackupServiceClient;
use corten_api::machine::BootstrapRequest;
use tokio::io::AsyncReadExt;
use tokio_stream::wrappers::ReceiverStream;

use crate::connection::{Connection, Options, on_each, only};
use crate::progress::Progress;

const CHUNK_BYTES: usize = 128 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// Start the cluster with the data of this snapshot
    #[arg(long, value_name = "FILE")]
    recover_from: Option<PathBuf>,
    /// The file is a copy of etcd's member/snap/db, which has no hash
    #[arg(long, requires = "recover_from")]
    recover_skip_hash_check: bool,
    /// Start it with the data of a backup that `osctl etcd backup list` shows, or of the `latest`
    #[arg(long, value_name = "NAME", conflicts_with = "recover_from")]
    recover_from_backup: Option<String>,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    // Two bootstrapped nodes would be two clusters.
    let nodes = [options.one_node("bootstrap")?];
    let outcome = on_each(&nodes, async |node| {
        let connection = node.connect().await?;
        let progress = Progress::new(&node.name);
        let source = if let Some(file) = &args.recover_from {
            upload(&connection, file, &progress).await?;
            progress.waiting("restoring the snapshot");
            let request =
                BootstrapRequest { recover_etcd: true, recover_skip_hash_check: args.recover_skip_hash_check };
            connection.machine().bootstrap(request).await?;
            Some(file.display().to_string())
        } else if let Some(name) = args.recover_from_backup.clone() {
            progress.waiting("fetching and restoring the backup");
            let reply =
                BackupServiceClient::new(connection.transport()).recover_from_backup(BackupRequest { name }).await?;
            Some(only(only(reply.into_inner().messages)?.backups)?.location)
        } else {
            progress.waiting("starting a new etcd cluster");
            bootstrap(&connection).await?;
            None
        };
        if let Some(source) = source {
            progress.note(&format!("recovered from {source}; its join tokens are void"));
        }
        progress.note("bootstrapped; `osctl health` waits until the cluster is ready");
        Ok(())
    });
    outcome.await.1
}

pub async fn bootstrap(connection: &Connection) -> Result<()> {
    connection.machine().bootstrap(BootstrapRequest::default()).await?;
    Ok(())
}

async fn upload(connection: &Connection, path: &Path, progress: &Progress) -> Result<()> {
    let reading = || format!("reading {}", path.display());
    let found = path.metadata().with_context(reading)?;
    ensure!(found.is_file(), "{} is not a regular file", path.display());
    let (mut file, (sender, chunks)) =
        (tokio::fs::File::open(path).await.with_context(reading)?, tokio::sync::mpsc::channel(1));
    let feed = async move {
        let mut sent = 0;
        loop {
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            sent += file.read_buf(&mut bytes).await.with_context(reading)? as u64;
            progress.transferring("sending the snapshot", sent, found.len());
            // When the node stops reading, its reply says why.
            if bytes.is_empty() || sender.send(Data { metadata: None, bytes }).await.is_err() {
                return anyhow::Ok(());
            }
        }
    };
    let call = async { Ok(connection.machine().etcd_recover(ReceiverStream::new(chunks)).await?) };
    tokio::try_join!(feed, call).map(drop)
}
