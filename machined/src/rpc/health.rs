//! `health`: waits until the node is ready and the cluster answers, and says what it is waiting for.

use std::time::Duration;

use corten_api::cluster::cluster_service_server::ClusterService;
use corten_api::cluster::{HealthCheckProgress, HealthCheckRequest};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status};

use super::{Node, Replies, Reply};
use crate::facts::{NodeFacts, own_names};
use crate::kubernetes::check_cluster_dns;
use crate::lifecycle::MachineStatus;
use crate::runtime::Store;
use crate::services::ServiceStatus;

const DEFAULT_WAIT: Duration = Duration::from_secs(20 * 60);
const DNS_RETRY: Duration = Duration::from_millis(250);

struct Progress {
    lines: mpsc::UnboundedSender<Result<HealthCheckProgress, Status>>,
    last: String,
}

impl Progress {
    fn say(&mut self, message: String) {
        if message != self.last {
            self.last.clone_from(&message);
            let _ = self.lines.send(Ok(HealthCheckProgress { metadata: None, message }));
        }
    }
}

async fn node_is_ready(store: &Store, progress: &mut Progress) {
    let ready = |store: &Store| {
        let machine = store.get::<MachineStatus>(MachineStatus::ID)?;
        match machine.status.unmet_conditions.first() {
            Some(unmet) => progress.say(format!("waiting for {}: {}", unmet.name, unmet.reason)),
            None if !machine.status.ready => progress.say(format!("waiting for the node: it is {}", machine.stage)),
            None => return Some(()),
        }
        None
    };
    store.wait_for::<MachineStatus, _>(ready).await;
}

async fn check(store: &Store, progress: &mut Progress) {
    let mut passed = Vec::new();
    loop {
        node_is_ready(store, progress).await;
        let Ok(node) = NodeFacts::gather(store) else { break };
        passed = vec![format!("node {} is Ready", node.name)];
        if node.config().cluster.core_dns.disabled {
            break;
        }
        match check_cluster_dns(&node).await {
            Ok(()) => break passed.push("cluster DNS answers".to_owned()),
            Err(error) => progress.say(format!("waiting for cluster DNS: {error:#}")),
        }
        sleep(DNS_RETRY).await;
    }
    let services = store.list::<ServiceStatus>().into_iter().map(|(name, _)| format!("{name} is healthy"));
    services.chain(passed).for_each(|line| progress.say(format!("{line}: OK")));
    if let Some(warning) = crate::backup::off_site_warning(store).await {
        progress.say(format!("warning: {warning}"));
    }
}

#[tonic::async_trait]
impl ClusterService for Node {
    type HealthCheckStream = Replies<HealthCheckProgress>;

    async fn health_check(&self, request: Request<HealthCheckRequest>) -> Reply<Self::HealthCheckStream> {
        let request = request.into_inner();
        // Passing without a look at a node that the caller named would be a false result.
        let (named, own) = (request.cluster_info.unwrap_or_default(), own_names(&self.store));
        let mut named = named.control_plane_nodes.iter().chain(&named.worker_nodes);
        if let Some(other) = named.find(|name| !name.parse().is_ok_and(|name| own.contains(&name))) {
            return Err(Status::failed_precondition(format!(
                "{other:?} is not in this cluster, whose only node is this one"
            )));
        }

        let wait = request.wait_timeout.and_then(|wait| Duration::try_from(wait).ok()).filter(|wait| !wait.is_zero());
        let (store, wait) = (self.store.clone(), wait.unwrap_or(DEFAULT_WAIT));
        let (lines, replies) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut progress = Progress { lines: lines.clone(), last: String::new() };
            // Cancel safety: the checks only read.
            tokio::select! {
                () = lines.closed() => {}
                finished = timeout(wait, check(&store, &mut progress)) => if finished.is_err() {
                    let message = format!("not healthy after {wait:.0?}: {}", progress.last);
                    let _ = lines.send(Err(Status::failed_precondition(message)));
                },
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(replies).boxed()))
    }
}
