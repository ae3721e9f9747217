//! `osctl time`

use anyhow::{Context, Result};
use corten_api::time::TimeRequest;
use corten_api::time::time_service_client::TimeServiceClient;
use jiff::Timestamp;
use serde_json::json;

use crate::connection::{Options, on_each, only};
use crate::output::{FormatOption, Listing};

#[derive(clap::Args)]
pub struct Args {
    /// Compare with this server, and not with the node's own
    #[arg(long, value_name = "SERVER")]
    check: Option<String>,
    #[command(flatten)]
    format: FormatOption,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = options.nodes()?;
    let (replies, outcome) = on_each(&nodes, async |node| {
        let mut client = TimeServiceClient::new(node.connect().await?.transport());
        let reply = match args.check.clone() {
            Some(server) => client.time_check(TimeRequest { server }).await?,
            None => client.time(()).await?,
        };
        let reply = only(reply.into_inner().messages)?;
        let [own, theirs] = [reply.localtime, reply.remotetime].map(|time| {
            time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok()).context("the reply has no time")
        });
        Ok((&node.name, reply.server, own?, theirs?))
    })
    .await;
    let mut listing =
        Listing::new(args.format.output, ["NODE", "SERVER", "NODE TIME", "SERVER TIME", "NODE IS AHEAD BY"]);
    for (node, server, own, theirs) in replies {
        let ahead = own.duration_since(theirs).as_secs_f64();
        let item =
            json!({ "node": node, "server": server, "nodeTime": own, "serverTime": theirs, "aheadSeconds": ahead });
        listing
            .push([node, &server, &format!("{own:.3}"), &format!("{theirs:.3}"), &format!("{ahead:.3} s")], &item)?;
    }
    listing.finish(outcome)
}
