//! `osctl rotate-encryption-key`

use std::time::Duration;

use anyhow::Result;
use corten_api::corten::KeyRotation;
use corten_api::corten::encryption_service_client::EncryptionServiceClient;

use super::parse_duration;
use crate::connection::{Node, Options, on_each, only};
use crate::error::describe;
use crate::progress::Progress;

const ASK_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// How long to wait. The cluster goes on with the rotation either way
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = [options.one_node("rotate-encryption-key")?];
    let outcome = on_each(&nodes, async |node| {
        let mut client = EncryptionServiceClient::new(node.connect().await?.transport());
        let KeyRotation { key, is_new, .. } = only(client.begin_key_rotation(()).await?.into_inner().messages)?;
        let progress = Progress::new(&node.name);
        let verb = if is_new { "started a rotation" } else { "a rotation is under way," };
        progress.note(&format!("{verb} to the key {key}; it takes a few minutes, and goes on without osctl"));
        progress.within(args.timeout, follow(node, &key, &progress)).await?;
        progress.note(&format!("every Secret is encrypted with {key}, and the old key is retired"));
        Ok(())
    });
    outcome.await.1
}

async fn follow(node: &Node, key: &str, progress: &Progress) -> Result<()> {
    loop {
        let ask = async {
            let reply = EncryptionServiceClient::new(node.connect().await?.transport()).get_key_rotation(()).await?;
            only(reply.into_inner().messages)
        };
        match ask.await {
            Ok(rotation) if rotation.key.is_empty() || rotation.key != key => return Ok(()),
            Ok(rotation) => progress.waiting(&rotation.progress),
            // The node or its etcd may restart on the way.
            Err(error) => progress.waiting(&format!("waiting for the node: {}", describe(&error))),
        }
        tokio::time::sleep(ASK_EVERY).await;
    }
}
