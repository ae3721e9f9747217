//! `upgrade-k8s`.

use corten_api::corten::kubernetes_service_server::KubernetesService;
use corten_api::corten::{KubernetesUpgradeProgress, KubernetesUpgradeRequest, KubernetesUpgradeStage as WireStage};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status};

use super::{Node, Replies, Reply, announce, failed};
use crate::kubernetes::{Report, Stage, Upgrade};

/// `talosctl upgrade-k8s` reads these before it changes anything.
const STATIC_POD_TYPES: [&str; 5] = [
    "APIServerConfigs.kubernetes.talos.dev",
    "ControllerManagerConfigs.kubernetes.talos.dev",
    "KubeletSpecs.kubernetes.talos.dev",
    "SchedulerConfigs.kubernetes.talos.dev",
    "StaticPods.kubernetes.talos.dev",
];

pub fn deny_static_pod_types(type_name: &str) -> Result<(), Status> {
    if STATIC_POD_TYPES.contains(&type_name) {
        let reason = "Corten runs Kubernetes as services, not as static pods; to upgrade it, use `osctl upgrade-k8s`";
        return Err(Status::permission_denied(reason));
    }
    Ok(())
}

#[tonic::async_trait]
impl KubernetesService for Node {
    type UpgradeKubernetesStream = Replies<KubernetesUpgradeProgress>;

    async fn upgrade_kubernetes(
        &self,
        request: Request<KubernetesUpgradeRequest>,
    ) -> Reply<Self::UpgradeKubernetesStream> {
        let version = |text: &str| text.parse().map_err(|error| Status::invalid_argument(format!("{error}")));
        let KubernetesUpgradeRequest { to, from, dry_run, stage } = request.get_ref();
        let stage = match WireStage::try_from(*stage).map_err(|_| Status::invalid_argument("unknown stage"))? {
            WireStage::Whole => Stage::Whole,
            WireStage::Fetch => Stage::Fetch,
            WireStage::ApiServer => Stage::ApiServer,
            WireStage::Controllers => Stage::Controllers,
            WireStage::Node => Stage::Node,
        };
        let (to, from, dry_run) = (version(to)?, from.as_deref().map(version).transpose()?, *dry_run);
        announce(&request, &format!("{} Kubernetes to {to}", if dry_run { "plan an upgrade of" } else { "upgrade" }))?;
        let (Node { store, applier, .. }, (lines, replies)) = (self.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            let report = |report| {
                let (message, is_done) = match report {
                    Report::Waiting(message) => (message, false),
                    Report::Done(message) => (message, true),
                };
                let _ = lines.send(Ok(KubernetesUpgradeProgress { metadata: None, message, is_done }));
            };
            let upgrade = Upgrade { store: &store, applier: &applier, from, to, dry_run, stage, report: &report };
            // Cancel safety: an upgrade may stop at any point.
            tokio::select! {
                () = lines.closed() => {}
                outcome = upgrade.run() => if let Err(error) = outcome {
                    let _ = lines.send(Err(failed(error)));
                },
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(replies).boxed()))
    }
}
