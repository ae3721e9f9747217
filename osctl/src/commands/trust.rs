//! `osctl trust`

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use corten_api::corten::KeyRequest;
use corten_api::corten::upgrade_service_client::UpgradeServiceClient;
use corten_upgrade::{Error, Header, MAX_HEADER_BYTES, PublicKey};
use serde_json::json;

use crate::connection::{Options, on_each, only};
use crate::output::{FormatOption, Listing};
use crate::{files, progress};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the keys that are trusted
    #[command(alias = "ls", after_help = "Example:\n  osctl trust list -o json")]
    List(FormatOption),
    /// Accept upgrades that a key signs
    #[command(after_help = "Example:\n  osctl trust add corten-vm.upgrade")]
    Add(Change),
    /// Refuse upgrades that a key signs, even after an upgrade or a rollback to an image that was built with it
    #[command(alias = "rm", after_help = "Example:\n  osctl trust remove old.pub")]
    Remove(Change),
}

#[derive(clap::Args)]
pub struct Change {
    /// A public key as `trust list` shows it, a file with one (also in PEM), or an upgrade file that it signed
    key: String,
    #[command(flatten)]
    format: FormatOption,
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let (key, format) = match &command {
        Command::List(format) => (String::new(), format),
        Command::Add(change) | Command::Remove(change) => (read_key(&change.key)?.to_string(), &change.format),
    };
    let nodes = options.nodes()?;
    let (lists, outcome) = on_each(&nodes, async |node| {
        let mut client = UpgradeServiceClient::new(node.connect().await?.transport());
        let request = KeyRequest { key: key.clone() };
        let reply = match command {
            Command::List(_) => client.list_keys(()).await?,
            Command::Add(_) => client.add_key(request).await?,
            Command::Remove(_) => client.remove_key(request).await?,
        };
        let keys = only(reply.into_inner().messages)?.keys;
        if keys.is_empty() {
            progress::note(&format!("warning: {} accepts no upgrade until `osctl trust add`", node.name));
        }
        Ok(keys.into_iter().map(|key| (&node.name, key)))
    })
    .await;
    let mut listing = Listing::new(format.output, ["NODE", "KEY", "REASON"]);
    for (node, key) in lists.into_iter().flatten() {
        let item = json!({ "node": node, "key": key.key, "reason": key.reason });
        listing.push([node, &key.key, &key.reason], &item)?;
    }
    listing.finish(outcome)
}

fn read_key(argument: &str) -> Result<PublicKey> {
    // Never taken for a path, which an error would repeat: this may be a private key, given by mistake.
    if argument.starts_with("ed25519:") || argument.contains("-----BEGIN") {
        return Ok(argument.parse()?);
    }
    let mut start = Vec::new();
    let read = files::open(Path::new(argument))?.take(MAX_HEADER_BYTES as u64).read_to_end(&mut start);
    let key = read.map_err(Error::Io).and_then(|_| match Header::read(&start[..]) {
        Err(Error::NotAnUpgrade) => String::from_utf8_lossy(&start).parse(),
        header => header.map(|header| header.signer()),
    });
    key.with_context(|| format!("reading a key from {argument}"))
}
