//! `osctl version`

use anyhow::Result;
use corten_api::VERSION_TAG_PREFIX;
use serde_json::json;

use crate::connection::{InsecureOptions, Options, on_each, only};
use crate::output::{FormatOption, Listing};

#[derive(clap::Args)]
pub struct Args {
    /// Show only osctl's version
    #[arg(long)]
    client: bool,
    #[command(flatten)]
    insecure: InsecureOptions,
    #[command(flatten)]
    format: FormatOption,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let mut listing = Listing::new(args.format.output, ["NODE", "VERSION", "API TAG", "ARCH", "PLATFORM"]);
    let (own, arch) = (corten_node::VERSION, std::env::consts::ARCH.replace("x86_64", "amd64"));
    listing.push(["(osctl)", own, "", &arch], &json!({ "client": "osctl", "version": own, "arch": arch }))?;
    let outcome = if args.client { Ok(()) } else { add_nodes(options, &args.insecure, &mut listing).await };
    listing.finish(outcome)
}

async fn add_nodes(options: &Options, insecure: &InsecureOptions, listing: &mut Listing) -> Result<()> {
    let nodes = options.nodes_or_insecure(insecure)?;
    let (replies, outcome) = on_each(&nodes, async |node| {
        Ok((&node.name, only(node.connect().await?.machine().version(()).await?.into_inner().messages)?))
    })
    .await;
    for (node, reply) in replies {
        let (info, platform) = (reply.version.unwrap_or_default(), reply.platform.unwrap_or_default().name);
        let version = info.tag.strip_prefix(VERSION_TAG_PREFIX).unwrap_or(&info.tag);
        let item =
            json!({ "node": node, "version": version, "tag": info.tag, "arch": info.arch, "platform": platform });
        listing.push([node, version, &info.tag, &info.arch, &platform], &item)?;
    }
    outcome
}
