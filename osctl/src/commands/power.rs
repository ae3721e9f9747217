//! `osctl reboot`, `osctl rollback` and `osctl shutdown`

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};
use corten_api::machine::machine_status_event::MachineStage;
use corten_api::machine::{
    Event, EventsRequest, MachineStatusEvent, ReadRequest, RebootRequest, RollbackRequest, ShutdownRequest,
    reboot_request, task_event,
};
use corten_api::{BOOT_ID_PATH, EventPayload, STOP_ALL_SERVICES_TASK};
use futures_util::TryStreamExt;
use tonic::{Code, Status, Streaming};

use super::parse_duration;
use crate::connection::{Connection, DialError, Node, Options, on_each, only};
use crate::error;
use crate::progress::Progress;

/// The pause before looking again at a node that is still going down.
pub const RECHECK_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct RebootArgs {
    /// force skips the orderly stop of pods and services
    #[arg(short, long, value_enum, default_value_t)]
    mode: RebootMode,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum RebootMode {
    #[default]
    Default,
    Powercycle,
    Force,
}

#[derive(clap::Args)]
pub struct ShutdownArgs {
    /// Has no effect: the node is not drained either way
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct Wait {
    /// Wait until it is over. --wait=false returns at once
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub wait: bool,
    /// How long to wait
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    pub timeout: Duration,
}

pub async fn reboot(options: &Options, args: RebootArgs) -> Result<()> {
    let mode = match args.mode {
        RebootMode::Default => reboot_request::Mode::Default,
        RebootMode::Powercycle => reboot_request::Mode::Powercycle,
        RebootMode::Force => reboot_request::Mode::Force,
    };
    let request = RebootRequest { mode: mode.into() };
    restart(options, &args.wait, async |connection| {
        Ok(only(connection.machine().reboot(request).await?.into_inner().messages)?.actor_id)
    })
    .await
}

pub async fn rollback(options: &Options, args: RollbackArgs) -> Result<()> {
    restart(options, &args.wait, async |connection| {
        // The reply names no actor.
        only(connection.machine().rollback(RollbackRequest {}).await?.into_inner().messages).map(|_| String::new())
    })
    .await
}

/// `start` makes a node reboot, and gives the id of that operation.
async fn restart(options: &Options, wait: &Wait, start: impl AsyncFn(&Connection) -> Result<String>) -> Result<()> {
    each_within(&options.nodes()?, wait, async |node, progress| {
        let connection = node.connect().await?;
        if !wait.wait {
            return start(&connection).await.map(|_| "rebooting");
        }
        let old_boot = boot_id(&connection).await?;
        let events = subscribe(&connection).await?;
        let mut descent = Descent::new(start(&connection).await?);
        progress.waiting("waiting for the node to go down");
        descent.follow(events, progress).await?;
        node.retry(progress, async |connection| {
            // machined may have restarted on the way down.
            while old_boot.is_some() && boot_id(&connection).await? == old_boot {
                descent.follow(subscribe(&connection).await?, progress).await?;
                tokio::time::sleep(RECHECK_PAUSE).await;
            }
            let mut events = subscribe(&connection).await?;
            while let Some(event) = events.message().await? {
                // An operator cannot read the boot id, and knows the old boot by its events.
                let is_new = old_boot.is_some() || !descent.seen.contains(&event.id);
                if let (true, Some(EventPayload::MachineStatus(status))) = (is_new, payload(&event)) {
                    match not_ready(&status) {
                        Some(reason) => progress.waiting(&reason),
                        None => return Ok("rebooted and ready"),
                    }
                }
            }
            Err(Status::unavailable("the events ended").into())
        })
        .await
    })
    .await
}

pub async fn shutdown(options: &Options, args: ShutdownArgs) -> Result<()> {
    let request = ShutdownRequest { force: args.force };
    endpoints_last(&options.nodes()?, &args.wait, async |node, progress| {
        let connection = node.connect().await?;
        let start = async || only(connection.machine().shutdown(request).await?.into_inner().messages);
        if !args.wait.wait {
            return start().await.map(|_| "shutting down");
        }
        let events = subscribe(&connection).await?;
        let mut descent = Descent::new(start().await?.actor_id);
        progress.waiting("waiting for the node to go down");
        let confirmed = descent.until_stopped(node, events, progress).await?;
        Ok(if confirmed { "shut down" } else { "the node has stopped answering" })
    })
    .await
}

/// [`each_within`], for work after which an endpoint forwards no more. After a failure the endpoints stay up.
pub async fn endpoints_last(
    nodes: &[Node],
    wait: &Wait,
    work: impl AsyncFn(&Node, &Progress) -> Result<&'static str>,
) -> Result<()> {
    if nodes.len() == 1 {
        return each_within(nodes, wait, work).await;
    }
    let is_endpoint = futures_util::future::join_all(nodes.iter().map(Node::is_endpoint)).await;
    let those =
        |wanted| Vec::from_iter(nodes.iter().zip(&is_endpoint).filter(|it| *it.1 == wanted).map(|it| it.0.clone()));
    let (others, endpoints) = (those(false), those(true));
    match each_within(&others, wait, &work).await {
        Err(failure) if !endpoints.is_empty() => {
            let names: Vec<_> = endpoints.iter().map(|node| node.name.as_str()).collect();
            Err(anyhow::anyhow!("{failure}\nnothing was done to {}, so that you can try again", names.join(", ")))
        }
        outcome => outcome.and(each_within(&endpoints, wait, &work).await),
    }
}

/// Runs `work` on every node within the timeout, and prints the words it ends with.
pub async fn each_within(
    nodes: &[Node],
    wait: &Wait,
    work: impl AsyncFn(&Node, &Progress) -> Result<&'static str>,
) -> Result<()> {
    let outcome = on_each(nodes, async |node| {
        let progress = Progress::new(&node.name);
        progress.note(progress.within(wait.timeout, work(node, &progress)).await?);
        Ok(())
    });
    outcome.await.1
}

/// What is known of a node's way down.
pub struct Descent {
    actor_id: String,
    /// The ids of the events of the boot that is ending.
    seen: HashSet<String>,
    stopped_services: bool,
}

impl Descent {
    pub fn new(actor_id: String) -> Descent {
        Descent { actor_id, seen: HashSet::new(), stopped_services: false }
    }

    /// True once the node has said that its work is done, and false if it goes without saying so.
    pub async fn until_stopped(&mut self, node: &Node, events: Streaming<Event>, progress: &Progress) -> Result<bool> {
        self.follow(events, progress).await?;
        while !self.stopped_services {
            tokio::time::sleep(RECHECK_PAUSE).await;
            match async { subscribe(&node.connect().await?).await }.await {
                Ok(events) => self.follow(events, progress).await?,
                Err(failure)
                    if matches!(failure.downcast_ref(), Some(DialError::Unreachable(..) | DialError::Maintenance)) =>
                {
                    return Ok(false);
                }
                Err(failure) if error::may_pass(&failure) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(true)
    }

    /// Returns when the events end, however they do. Fails if the node says that the operation failed.
    async fn follow(&mut self, mut events: Streaming<Event>, progress: &Progress) -> Result<()> {
        while let Ok(Some(event)) = events.message().await {
            match payload(&event).filter(|_| event.actor_id == self.actor_id) {
                Some(EventPayload::Sequence(sequence)) => {
                    if let Some(error) = sequence.error {
                        bail!("the {} failed: {}", sequence.sequence, error.message);
                    }
                }
                Some(EventPayload::Task(task)) => {
                    self.stopped_services |= task.task == STOP_ALL_SERVICES_TASK;
                    if task.action() == task_event::Action::Start {
                        progress.waiting(&format!("going down: {}", task.task));
                    }
                }
                _ => {}
            }
            self.seen.insert(event.id);
        }
        Ok(())
    }
}

/// Every event of this boot, past and future.
pub async fn subscribe(connection: &Connection) -> Result<Streaming<Event>> {
    let request = EventsRequest { tail_events: -1, ..Default::default() };
    let mut events = connection.machine().events(request).await?.into_inner();
    // The first message only says that the subscription stands.
    events.message().await?;
    Ok(events)
}

fn payload(event: &Event) -> Option<EventPayload> {
    EventPayload::from_any(event.data.as_ref()?)
}

/// `None` for a caller who may not read files.
pub async fn boot_id(connection: &Connection) -> Result<Option<Vec<u8>>> {
    match connection.machine().read(ReadRequest { path: BOOT_ID_PATH.into() }).await {
        Err(status) if status.code() == Code::PermissionDenied => Ok(None),
        reply => Ok(Some(reply?.into_inner().map_ok(|data| data.bytes).try_concat().await?)),
    }
}

fn not_ready(event: &MachineStatusEvent) -> Option<String> {
    let status = event.status.clone().unwrap_or_default();
    if event.stage() == MachineStage::Running && status.ready {
        return None;
    }
    let stage = event.stage().as_str_name().to_lowercase().replace('_', " ");
    let unmet = status.unmet_conditions.iter().map(|unmet| format!("{}: {}", unmet.name, unmet.reason));
    Some([stage].into_iter().chain(unmet).collect::<Vec<_>>().join("; "))
}
