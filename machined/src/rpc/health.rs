//! `health`: waits until the node and its cluster are healthy, and says what it is waiting for.

use std::time::{Duration, Instant};

use corten_api::cluster::cluster_service_server::ClusterService;
use corten_api::cluster::{ClusterInfo, HealthCheckProgress, HealthCheckRequest};
use corten_config::MachineType;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status};

use super::{Node, Replies, Reply, cluster_checks as checks};
use crate::facts::{NodeFacts, kubernetes_config, own_names};
use crate::kubernetes::check_cluster_dns;
use crate::lifecycle::MachineStatus;
use crate::runtime::Store;
use crate::services::ServiceStatus;

const DEFAULT_WAIT: Duration = Duration::from_secs(20 * 60);
const SHORTEST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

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

/// Asks again until the check passes, and meanwhile says why it does not.
async fn until_passed<F: Future<Output = anyhow::Result<()>>>(
    progress: &mut Progress,
    awaited: &str,
    passed: &str,
    check: impl Fn() -> F,
) {
    let started = Instant::now();
    while let Err(error) = check().await {
        progress.say(format!("waiting for {awaited}: {error:#}"));
        sleep((started.elapsed() / 16).clamp(SHORTEST_RETRY, LONGEST_RETRY)).await;
    }
    progress.say(format!("{passed}: OK"));
}

async fn check(store: &Store, named: &[(String, MachineType)], progress: &mut Progress) {
    node_is_ready(store, progress).await;
    for (name, _) in store.list::<ServiceStatus>() {
        progress.say(format!("{name} is healthy: OK"));
    }
    let Ok(node) = &NodeFacts::gather(store) else { return };
    if node.config().registers_node() {
        progress.say(format!("node {} is Ready: OK", node.name));
    }
    if !named.is_empty() {
        let check = || std::future::ready(checks::named_nodes(store, named));
        until_passed(progress, "the nodes that were named", "the nodes that were named are members", check).await;
    }
    let nodes_are_ready = async |progress: &mut Progress| {
        until_passed(progress, "Nodes", "every Node is Ready", || checks::kubernetes_nodes(store, node)).await;
    };
    let Some(control_plane) = &node.as_control_plane() else {
        nodes_are_ready(progress).await;
        return progress.say("this is a worker: ask a control plane about etcd, DNS and the other nodes".to_owned());
    };
    let check = || checks::etcd_members(store, control_plane);
    until_passed(progress, "etcd", "etcd's members are healthy, agree, and are the control planes", check).await;
    let check = || checks::node_apis(store, control_plane);
    until_passed(progress, "other nodes", "every node answers and its services are healthy", check).await;
    nodes_are_ready(progress).await;
    if !node.config().traffic.virtual_ips.is_empty() {
        until_passed(progress, "the virtual IP", "a node holds the virtual IP", || checks::virtual_ips(store, node))
            .await;
    }
    if node.config().registers_node() && !node.config().cluster.core_dns.disabled {
        until_passed(progress, "cluster DNS", "cluster DNS answers", || check_cluster_dns(node)).await;
    }
    if let Some(warning) = crate::backup::off_site_warning(store).await {
        progress.say(format!("warning: {warning}"));
    }
}

#[tonic::async_trait]
impl ClusterService for Node {
    type HealthCheckStream = Replies<HealthCheckProgress>;

    async fn health_check(&self, request: Request<HealthCheckRequest>) -> Reply<Self::HealthCheckStream> {
        let request = request.into_inner();
        let ClusterInfo { control_plane_nodes, worker_nodes, .. } = request.cluster_info.unwrap_or_default();
        let with_role = |names: Vec<String>, role| names.into_iter().map(move |name| (name, role));
        let mut named: Vec<_> = with_role(control_plane_nodes, MachineType::ControlPlane).collect();
        named.extend(with_role(worker_nodes, MachineType::Worker));
        // This node is looked at in any case, and under names that the others do not know it by.
        let own = own_names(&self.store);
        named.retain(|(name, _)| !name.parse().is_ok_and(|name| own.contains(&name)));
        // Passing without a look at a node that the caller named would be a false result.
        if let Some((other, _)) = named.first().filter(|_| kubernetes_config(&self.store).is_none()) {
            return Err(Status::failed_precondition(format!(
                "this node is in no cluster, so it cannot check {other:?}"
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
                finished = timeout(wait, check(&store, &named, &mut progress)) => if finished.is_err() {
                    let message = format!("not healthy after {wait:.0?}: {}", progress.last);
                    let _ = lines.send(Err(Status::failed_precondition(message)));
                },
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(replies).boxed()))
    }
}
