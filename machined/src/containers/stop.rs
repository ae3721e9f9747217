//! Ending the pods of a node whose config turns Kubernetes off. Their shims would outlive containerd.

use std::time::Duration;

use k8s_cri::v1 as cri;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;

use super::client::reply;
use super::{Component, Containerd};
use crate::runtime::Pass;
use crate::services::ServiceStatus;

const LONGEST_GRACE: Duration = Duration::from_secs(30);
const KUBELET_POLL: Duration = Duration::from_millis(100);

/// Tells whether containerd may stop now.
pub async fn stop_all_pods(pass: &mut Pass) -> anyhow::Result<bool> {
    let Ok(containerd) = Containerd::connect().await else { return Ok(true) };
    // It would start them again. A machined that has just started knows of no service yet.
    let kubelet = pass.get::<ServiceStatus>(Component::Kubelet.name());
    if kubelet.is_some_and(|status| status.running) || pass.list::<ServiceStatus>().is_empty() {
        pass.waiting("the kubelet to stop");
        pass.recheck_in(KUBELET_POLL);
        return Ok(false);
    }
    containerd.stop_containers(LONGEST_GRACE).await?;
    let mut client = RuntimeServiceClient::new(containerd.channel);
    for pod in reply(client.list_pod_sandbox(cri::ListPodSandboxRequest::default()).await)?.items {
        // Its processes are gone even if its network plugin, which may need Kubernetes, fails.
        if let Err(error) = reply(client.stop_pod_sandbox(cri::StopPodSandboxRequest { pod_sandbox_id: pod.id }).await)
        {
            tracing::warn!("stopping a pod: {error:#}");
        }
    }
    Ok(true)
}
