//! `osctl etcd backup`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use corten_api::corten::BackupRequest;
use corten_api::corten::backup_service_client::BackupServiceClient;
use indicatif::HumanBytes;
use serde_json::json;

use super::snapshot_file::{download, until_interrupted};
use crate::connection::{Options, on_each, only};
use crate::output::{self, Format, FormatOption, Listing};
use crate::progress::Progress;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the backups on control planes and in S3
    #[command(alias = "ls", after_help = "Example:\n  osctl etcd backup list -n 10.0.0.2")]
    List(FormatOption),
    /// Take a backup, and send it to S3 if the policy names a bucket
    #[command(after_help = "Example:\n  osctl etcd backup now -n 10.0.0.2")]
    Now(FormatOption),
    /// Save a backup as a verified snapshot
    #[command(after_help = "Example:\n  osctl etcd backup get -n 10.0.0.2 latest etcd.db")]
    Get {
        /// As `list` shows it, or `latest`
        name: String,
        /// It is replaced only by a whole snapshot
        file: PathBuf,
    },
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let (name, file) = match command {
        Command::List(format) => return list(options, format.output, false).await,
        Command::Now(format) => return list(options, format.output, true).await,
        Command::Get { name, file } => (name, file),
    };
    let nodes = [options.one_node("etcd backup get")?];
    let outcome = on_each(&nodes, async |node| {
        let mut client = BackupServiceClient::new(node.connect().await?.transport());
        let bytes = download(client.get_backup(BackupRequest { name: name.clone() }), &file).await?;
        Progress::new(&node.name).note(&format!("saved {}, {bytes} bytes", file.display()));
        Ok(())
    });
    until_interrupted(async { outcome.await.1 }).await
}

/// With `takes`, of new backups only.
async fn list(options: &Options, format: Format, takes: bool) -> Result<()> {
    let nodes = options.nodes()?;
    let (replies, outcome) = on_each(&nodes, async |node| {
        let mut client = BackupServiceClient::new(node.connect().await?.transport());
        let reply = if takes { client.take_backup(()).await? } else { client.list_backups(()).await? };
        Ok((&node.name, only(reply.into_inner().messages)?))
    })
    .await;
    let mut listing = Listing::new(format, ["NODE", "NAME", "TAKEN", "SIZE", "LOCATION"]);
    for (node, backup) in replies.iter().flat_map(|(node, reply)| reply.backups.iter().map(move |it| (*node, it))) {
        let (name, taken, location) = (&backup.name, output::time(backup.taken), &backup.location);
        let item = json!({ "node": node, "name": name, "taken": taken, "bytes": backup.bytes, "location": location });
        listing
            .push([node, name, &output::age(backup.taken), &HumanBytes(backup.bytes).to_string(), location], &item)?;
    }
    listing.finish(outcome)?;
    replies.iter().try_for_each(|(node, reply)| {
        ensure!(reply.s3_error.is_empty(), "{node}: the backups in S3 are not listed: {}", reply.s3_error);
        Ok(())
    })
}
