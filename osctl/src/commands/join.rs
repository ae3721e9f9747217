//! `osctl join` and `osctl member`

use std::path::Path;

use anyhow::{Result, ensure};
use corten_api::corten::member_service_client::MemberServiceClient;
use corten_api::corten::{JoinRequest, RemoveMemberRequest};

use crate::connection::{InsecureOptions, Options, on_each, only};
use crate::progress::{self, Progress};
use crate::{files, offline};

#[derive(clap::Args)]
pub struct Args {
    /// What `osctl token create` printed, or - for standard input
    token: String,
    /// A patch, or @FILE, for what is the node's own: its disk, hostname or addresses. Repeat it for several
    #[arg(short = 'p', long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch: Vec<String>,
    /// Check the token and the config, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    insecure: InsecureOptions,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    ensure!(args.insecure.is_set(), "only a node in maintenance mode can join: give --insecure");
    let token = if args.token == "-" { files::read_text(Path::new("-"))? } else { args.token };
    let patches = offline::read_patches(&args.config_patch)?.into_iter().map(|(_, text)| text).collect();
    let request = JoinRequest { token, patches, dry_run: args.dry_run };
    let nodes = options.nodes_or_insecure(&args.insecure)?;
    let outcome = on_each(&nodes, async |node| {
        let (mut client, progress) =
            (MemberServiceClient::new(node.connect().await?.transport()), Progress::new(&node.name));
        progress.waiting("fetching and applying the config; an install to disk can take minutes");
        let joined = only(client.join(request.clone()).await?.into_inner().messages)?;
        joined.warnings.iter().for_each(|warning| progress.note(&format!("warning: {warning}")));
        progress.note(&joined.details);
        Ok(())
    });
    outcome.await.1
}

#[derive(clap::Subcommand)]
pub enum MemberCommand {
    /// Free the name and addresses of a node that is gone or was reinstalled
    #[command(alias = "rm", after_help = "Example:\n  osctl member remove worker-1")]
    Remove {
        /// As `osctl get members` shows it
        name: String,
    },
}

pub async fn member(options: &Options, MemberCommand::Remove { name }: MemberCommand) -> Result<()> {
    let connection = options.any_control_plane("member")?.connect().await?;
    MemberServiceClient::new(connection.transport()).remove_member(RemoveMemberRequest { name: name.clone() }).await?;
    progress::note(&format!("the name {name} is free; a node that still runs with it joins again"));
    Ok(())
}
