//! `osctl upgrade`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use corten_api::UPGRADES;
use corten_api::corten::install_progress::Step;
use corten_api::corten::install_request::Part;
use corten_api::corten::install_start::Source;
use corten_api::corten::upgrade_service_client::UpgradeServiceClient;
use corten_api::corten::{InstallRequest, InstallStart, Installed, Transfer};
use corten_api::cosi::ListRequest;
use corten_api::cosi::state_client::StateClient;
use corten_upgrade::UpgradeFile;
use indicatif::HumanBytes;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::parse_duration;
use super::power::Wait;
use crate::connection::{Connection, Node, Options};
use crate::progress::Progress;

const RECHECK_PAUSE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    /// An upgrade file. Only the chunks that a node lacks are sent
    #[arg(long, group = "source")]
    file: Option<PathBuf>,
    /// An upgrade file in a registry, which the node fetches itself
    #[arg(short, long, group = "source", value_name = "REF")]
    image: Option<String>,
    /// Write the idle slot, and stop before the drain
    #[arg(long, conflicts_with_all = ["stage", "health_timeout"])]
    prepare: bool,
    /// Reboot into the release without a drain
    #[arg(short, long)]
    stage: bool,
    /// Skip the check of etcd's quorum, and go on if the drain fails
    #[arg(short, long)]
    force: bool,
    /// How long the release has to become healthy before the node falls back [default: 10m]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    health_timeout: Option<Duration>,
    #[command(flatten)]
    wait: Wait,
}

/// One node at a time, so that a release which breaks one reaches no other.
pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = options.nodes()?;
    let open = |path: &PathBuf| UpgradeFile::open(path).with_context(|| format!("checking {}", path.display()));
    let file = args.file.as_ref().map(open).transpose()?;
    for node in &nodes {
        let progress = Progress::new(&node.name);
        let upgrade = async {
            let installed = install(&node.connect().await?, &args, file.as_ref(), &progress).await?;
            progress.note(&installed.summary);
            if args.wait.wait && !args.prepare { follow(node, &installed.actor_id, &progress).await } else { Ok(()) }
        };
        progress.within(args.wait.timeout, upgrade).await.with_context(|| node.name.clone())?;
    }
    Ok(())
}

async fn install(
    connection: &Connection,
    args: &Args,
    file: Option<&UpgradeFile>,
    progress: &Progress,
) -> Result<Installed> {
    let header = file.map(|file| Source::Header(file.header.as_bytes().to_vec()));
    let start = InstallStart {
        source: header.or(args.image.clone().map(Source::Image)),
        prepare: args.prepare,
        stage: args.stage,
        force: args.force,
        health_timeout_seconds: args.health_timeout.map(|timeout| timeout.as_secs()),
    };
    let (sender, requests) = mpsc::channel(4);
    sender.send(InstallRequest { part: Some(Part::Start(start)) }).await?;
    let (ask, asked) = oneshot::channel::<Vec<u64>>();
    let feed = async move {
        let Some((file, offsets)) = file.zip(asked.await.ok()) else { return Ok(()) };
        for offset in offsets {
            let at = file.chunks.binary_search_by_key(&offset, |stored| stored.offset).ok();
            let chunk = file.read(file.chunks[at.context("the node asks for a chunk that the file does not have")?])?;
            if sender.send(InstallRequest { part: Some(Part::Chunk(chunk)) }).await.is_err() {
                // The node has stopped reading, and its reply says why.
                break;
            }
        }
        anyhow::Ok(())
    };
    let call = async {
        let (doing, did) = if file.is_some() { ("sending", "sent") } else { ("fetching", "fetched") };
        let mut client = UpgradeServiceClient::new(connection.transport());
        let (mut replies, mut ask) = (client.install(ReceiverStream::new(requests)).await?.into_inner(), Some(ask));
        while let Some(reply) = replies.message().await? {
            match reply.step {
                Some(Step::Activity(activity)) => progress.waiting(&activity),
                Some(Step::Wanted(wanted)) => drop(ask.take().map(|ask| ask.send(wanted.offsets))),
                Some(Step::Transfer(Transfer { done, total, .. })) if done < total => {
                    progress.transferring(doing, done, total);
                }
                Some(Step::Transfer(Transfer { done, file_size, .. })) => {
                    let percent = done as f64 * 100.0 / file_size as f64;
                    progress.note(&format!("{did} {done} bytes, {percent:.1}% of {}", HumanBytes(file_size)));
                }
                Some(Step::Installed(installed)) => return Ok(installed),
                None => {}
            }
        }
        bail!("the node ended the call early; see `osctl get upgrades`")
    };
    Ok(tokio::try_join!(feed, call)?.1)
}

/// A row of `osctl get upgrades`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    actor_id: String,
    from: String,
    to: String,
    state: String,
    reason: String,
}

/// Waits, through any number of reboots, until the node says how the upgrade ended.
async fn follow(node: &Node, actor_id: &str, progress: &Progress) -> Result<()> {
    node.retry(progress, async |connection| {
        loop {
            if let Some(Record { from, to, state, reason, .. }) = find(&connection, actor_id).await? {
                match state.as_str() {
                    "succeeded" => {
                        progress.note(&format!("upgraded from {from} to {to}"));
                        return Ok(());
                    }
                    "fellBack" => bail!("the node fell back from {to} to {from}: {reason}"),
                    "failed" => bail!("the upgrade failed, and the node stays on {from}: {reason}"),
                    "trial" => progress.waiting(&format!("waiting for {to} to prove healthy")),
                    state => progress.waiting(state),
                }
            }
            tokio::time::sleep(RECHECK_PAUSE).await;
        }
    })
    .await
}

async fn find(connection: &Connection, actor_id: &str) -> Result<Option<Record>> {
    let request = ListRequest { namespace: UPGRADES.0.into(), r#type: UPGRADES.1.into() };
    let mut replies = StateClient::new(connection.transport()).list(request).await?.into_inner();
    while let Some(reply) = replies.message().await? {
        let yaml = reply.resource.and_then(|resource| resource.spec).unwrap_or_default().yaml_spec;
        let record: Record = serde_saphyr::from_str(&yaml).context("reading the node's upgrades")?;
        if record.actor_id == actor_id {
            return Ok(Some(record));
        }
    }
    Ok(None)
}
