//! `UpgradeService`, and Talos's `Upgrade` on the same path: reserve, receive, install.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use corten_api::corten::install_progress::Step;
use corten_api::corten::install_request::Part;
use corten_api::corten::install_start::Source;
use corten_api::corten::upgrade_service_server::UpgradeService;
use corten_api::corten::{
    InstallProgress, InstallRequest, Installed, Key, KeyRequest, Keys, KeysResponse, Transfer, WantedChunks,
};
use corten_api::machine::{Upgrade, UpgradeRequest};
use corten_config::ImageRef;
use corten_registry::Remote;
use corten_upgrade::{Header, PublicKey, Stored, UpgradeFile};
use futures_util::{StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Node, Replies, Reply, announce, failed};
use crate::machine_config::MachineConfig;
use crate::runtime::Store;
use crate::upgrade::{Offer, Options, Release, Trust};

/// A silent client loses its turn to upgrade after this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const REPORT_BYTES: u64 = 1 << 20;

enum Origin {
    Client(Vec<u8>, Box<Streaming<InstallRequest>>),
    Registry(String),
}

/// Unbounded, so that a client which does not read cannot hold the turn. A transfer has a few thousand steps at most.
#[derive(Clone)]
struct Steps(mpsc::UnboundedSender<Result<Step, Status>>);

impl Steps {
    fn send(&self, step: Step) -> Result<()> {
        self.0.send(Ok(step)).ok().context("the client went away")
    }
}

fn refused(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

async fn next_part(requests: &mut Streaming<InstallRequest>) -> Result<Option<Part>> {
    let request =
        tokio::time::timeout(STALL_TIMEOUT, requests.message()).await.context("the client stopped sending")?;
    Ok(request.map_err(|status| anyhow!("{}", status.message()))?.and_then(|request| request.part))
}

/// It blocks. `fetch` must give each chunk of its first argument to its second.
fn receive(
    store: &Store,
    steps: &Steps,
    offer: Offer,
    fetch: impl FnOnce(&[Stored], &mut dyn FnMut(Stored, &[u8]) -> Result<()>) -> Result<()>,
) -> Result<Release> {
    steps.send(Step::Activity(format!("comparing {} with the running release", offer.manifest.version)))?;
    let file_size = offer.layout.last().map_or(0, |last| last.end());
    let mut done = file_size - Stored::total(&offer.layout);
    let mut incoming = offer.compare(store)?;
    let missing = incoming.missing();
    let total = done + Stored::total(&missing);
    let report = |done| steps.send(Step::Transfer(Transfer { done, total, file_size }));
    report(done)?;
    fetch(&missing, &mut |stored, bytes| {
        incoming.receive(stored, bytes)?;
        let before = done;
        done += bytes.len() as u64;
        if done == total || done / REPORT_BYTES > before / REPORT_BYTES { report(done) } else { Ok(()) }
    })?;
    tracing::info!("received {done} of the upgrade's {file_size} bytes");
    incoming.finish()
}

impl Origin {
    fn receive(self, store: &Store, steps: &Steps) -> Result<Release> {
        match self {
            Self::Client(header, mut requests) => {
                receive(store, steps, Offer::accept(&Header::read(&header[..])?)?, |missing, take| {
                    let offsets = missing.iter().map(|stored| stored.offset).collect();
                    steps.send(Step::Wanted(WantedChunks { offsets }))?;
                    for stored in missing {
                        match Handle::current().block_on(next_part(&mut requests))? {
                            Some(Part::Chunk(bytes)) => take(*stored, &bytes)?,
                            Some(Part::Start(_)) => bail!("a call can start only one upgrade"),
                            None => break,
                        }
                    }
                    Ok(())
                })
            }
            Self::Registry(reference) => {
                let image: ImageRef = reference.parse().map_err(anyhow::Error::msg)?;
                // A node whose config does not load can still be upgraded, from a registry that needs none.
                let registries = MachineConfig::active(store).map(|active| active.config.registries.clone());
                steps.send(Step::Activity(format!("looking up {image}")))?;
                let mut remote = Remote::open(&registries.unwrap_or_default(), &image)?;
                let offer = Offer::accept(&remote.header)?;
                UpgradeFile::check_size(remote.size, &offer.layout)?;
                receive(store, steps, offer, |missing, take| remote.fetch(missing, take))
            }
        }
    }
}

/// The last step is `Installed`, or an error. Dropping the stream ends a transfer, but not the writing of a slot.
fn start(node: &Node, origin: Origin, options: Options) -> Result<Replies<Step>, Status> {
    let reservation = node.upgrader.reserve(options).map_err(refused)?;
    let (sender, replies) = mpsc::unbounded_channel();
    let (store, steps) = (node.store.clone(), Steps(sender.clone()));
    let work = async move {
        let reporter = steps.clone();
        let received = spawn_blocking(move || origin.receive(&store, &reporter)).await?;
        let release = received.inspect_err(|error| tracing::warn!("the upgrade is refused: {error:#}"))?;
        steps.send(Step::Activity(format!("writing {} to the idle slot", release.manifest.version)))?;
        let outcome = reservation.install(release).await?;
        Ok(Step::Installed(Installed { summary: outcome.summary, actor_id: outcome.actor_id }))
    };
    tokio::spawn(async move { drop(sender.send(work.await.map_err(refused))) });
    Ok(UnboundedReceiverStream::new(replies).boxed())
}

pub async fn from_registry(node: &Node, request: UpgradeRequest) -> Result<Upgrade, Status> {
    let options = Options { stage: request.stage, force: request.force, ..Options::default() };
    let mut steps = start(node, Origin::Registry(request.image), options)?;
    while let Some(step) = steps.try_next().await? {
        if let Step::Installed(Installed { summary, actor_id }) = step {
            return Ok(Upgrade { metadata: None, ack: summary, actor_id });
        }
    }
    Err(Status::internal("the upgrade crashed; see `osctl logs machined`"))
}

impl Node {
    /// Makes the change, if there is one, and lists the keys that are then trusted.
    async fn trusted_keys(&self, change: Option<(PublicKey, bool)>) -> Reply<KeysResponse> {
        let store = self.store.clone();
        let keys = spawn_blocking(move || {
            let trust = Trust::of_node()?;
            change.map_or(Ok(()), |(key, trusted)| trust.set(key, trusted))?;
            trust.publish(&store)
        });
        let keys = keys.await.map_err(failed)?.map_err(failed)?.into_iter().filter(|(_, status)| status.trusted);
        let keys = keys.map(|(key, status)| Key { key: key.to_string(), reason: status.reason.to_owned() }).collect();
        Ok(Response::new(KeysResponse { messages: vec![Keys { metadata: None, keys }] }))
    }

    async fn set_key(&self, request: Request<KeyRequest>, trusted: bool) -> Reply<KeysResponse> {
        let key = request.get_ref().key.parse::<PublicKey>();
        let key = key.map_err(|error| Status::invalid_argument(error.to_string()))?;
        announce(&request, &format!("{} the key {key}", if trusted { "trust" } else { "stop trusting" }))?;
        self.trusted_keys(Some((key, trusted))).await
    }
}

#[tonic::async_trait]
impl UpgradeService for Node {
    type InstallStream = Replies<InstallProgress>;

    async fn install(&self, request: Request<Streaming<InstallRequest>>) -> Reply<Replies<InstallProgress>> {
        announce(&request, "upgrade")?;
        let mut requests = request.into_inner();
        let Some(Part::Start(first)) = next_part(&mut requests).await.map_err(failed)? else {
            return Err(Status::invalid_argument("the first message must be `start`"));
        };
        let origin = match first.source.ok_or_else(|| Status::invalid_argument("give a header or an image"))? {
            Source::Header(header) => Origin::Client(header, Box::new(requests)),
            Source::Image(reference) => Origin::Registry(reference),
        };
        let health_timeout =
            first.health_timeout_seconds.map_or(Options::default().health_timeout, Duration::from_secs);
        let options = Options { prepare: first.prepare, stage: first.stage, force: first.force, health_timeout };
        let steps = start(self, origin, options)?;
        Ok(Response::new(steps.map_ok(|step| InstallProgress { metadata: None, step: Some(step) }).boxed()))
    }

    async fn list_keys(&self, _: Request<()>) -> Reply<KeysResponse> {
        self.trusted_keys(None).await
    }

    async fn add_key(&self, request: Request<KeyRequest>) -> Reply<KeysResponse> {
        self.set_key(request, true).await
    }

    async fn remove_key(&self, request: Request<KeyRequest>) -> Reply<KeysResponse> {
        self.set_key(request, false).await
    }
}
