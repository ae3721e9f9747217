//! `osctl config-history`

use std::time::Duration;

use anyhow::Result;
use corten_api::corten::{ConfirmRequest, Revision};
use corten_config::Review;
use serde_json::json;

use super::apply_config::{How, client, fetch_revision};
use crate::connection::{Connection, Options, on_each, only};
use crate::output::{self, FormatOption, Listing};
use crate::progress::Progress;

const CONFIRM_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    format: FormatOption,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the last configs, and what became of each. This is the default
    #[command(alias = "ls", after_help = "Example:\n  osctl config-history list -n 10.0.0.2")]
    List(FormatOption),
    /// Show what a revision changed, without secrets
    #[command(after_help = "Example:\n  osctl config-history show 7 -n 10.0.0.2")]
    Show {
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        revision: u64,
    },
    /// Apply an earlier config again
    #[command(after_help = "Example:\n  osctl config-history restore 6 -n 10.0.0.2 --dry-run")]
    Restore {
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        revision: u64,
        #[command(flatten)]
        how: How,
    },
    /// Keep the config that is on trial, as after --mode try or a move to an address from DHCP
    #[command(after_help = "Example:\n  osctl config-history confirm -n 10.0.0.9")]
    Confirm,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    match args.command.unwrap_or(Command::List(args.format)) {
        Command::List(format) => list(options, format).await,
        Command::Show { revision } => show(&options.one_node("config-history show")?.connect().await?, revision).await,
        Command::Restore { revision, how } => {
            // Each node numbers its own revisions.
            let node = options.one_node("config-history restore")?;
            let (connection, progress) = (node.connect().await?, Progress::new(&node.name));
            let text = fetch_revision(&connection, revision).await?.text;
            progress.note(&how.apply(&node, &connection, &text, "", &progress).await?);
            Ok(())
        }
        Command::Confirm => {
            let nodes = options.nodes()?;
            let outcome = on_each(&nodes, async |node| {
                let progress = Progress::new(&node.name);
                let confirm = async |connection| Ok(client(&connection).confirm(ConfirmRequest::default()).await?);
                progress.within(CONFIRM_TIME, node.retry(&progress, confirm)).await?;
                progress.note("The config is confirmed.");
                Ok(())
            });
            outcome.await.1
        }
    }
}

async fn revisions(connection: &Connection) -> Result<Vec<Revision>> {
    Ok(only(client(connection).list_revisions(()).await?.into_inner().messages)?.revisions)
}

async fn list(options: &Options, format: FormatOption) -> Result<()> {
    let nodes = options.nodes()?;
    let (lists, outcome) =
        on_each(&nodes, async |node| Ok((&node.name, revisions(&node.connect().await?).await?))).await;
    let mut listing = Listing::new(format.output, ["NODE", "REVISION", "TIME", "OUTCOME", "BY", "REASON"]);
    for (node, revisions) in lists {
        for Revision { number, time, by, outcome, reason } in revisions {
            let time = output::time(time).unwrap_or_default();
            let item = json!({ "node": node, "revision": number, "time": time, "outcome": outcome, "by": by, "reason": reason });
            listing.push([node, &number.to_string(), &time, &outcome, &by, &reason], &item)?;
        }
    }
    listing.finish(outcome)
}

async fn show(connection: &Connection, revision: u64) -> Result<()> {
    let text = fetch_revision(connection, revision).await?.text;
    let earlier = revisions(connection).await?.into_iter().rfind(|it| it.number < revision && it.outcome == "applied");
    let (name, old) = match earlier {
        Some(it) => (format!("revision {}", it.number), Some(fetch_revision(connection, it.number).await?.text)),
        None => ("nothing".to_owned(), None),
    };
    output::print(&format!("--- {name}\n+++ revision {revision}\n{}", Review::new(old.as_deref(), &text)?.diff()))
}
