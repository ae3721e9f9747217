//! Frees the leader leases that this node held before it booted.
//!
//! Their holders ended with that boot. Left alone, the leases would keep new pods waiting until they expire.

use std::path::Path;

use serde::Serialize;
use serde_json::json;

use super::client::{Client, when_api_is_ready};
use crate::containers::Component;
use crate::facts::NodeFacts;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::services::ServiceStatus;

/// Later in the boot, a lease in this node's name has a live holder.
const DONE: &str = "/run/corten/stale-leases-freed";

pub const ELECTED: [Component; 2] = [Component::ControllerManager, Component::Scheduler];

/// Exists once the elected components may start.
#[derive(PartialEq, Serialize)]
pub struct LeasesFreed {}

impl LeasesFreed {
    pub const ID: &str = "boot";
}

impl Resource for LeasesFreed {
    const DEFINITION: Definition = Definition::new("k8s", "FreedLeases.kubernetes.corten.dev", "FreedLease");
}

async fn free(node: &NodeFacts) -> anyhow::Result<()> {
    let mut client = Client::connect(node).await?;
    for component in ELECTED {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{}", component.name());
        let Some(lease) = client.get(&path).await? else { continue };
        // A holder is named after its host, with an underscore and a random id.
        let holder = lease["spec"]["holderIdentity"].as_str().and_then(|holder| holder.rsplit_once('_'));
        if holder.is_some_and(|(host, _)| host == node.name) {
            let metadata = json!({ "resourceVersion": lease["metadata"]["resourceVersion"] });
            client.merge(&path, &json!({ "metadata": metadata, "spec": { "holderIdentity": "" } })).await?;
        }
    }
    Ok(())
}

pub struct StaleLeases;

impl Controller for StaleLeases {
    const NAME: &'static str = "kubernetes-leases";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>().output::<LeasesFreed>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if !Path::new(DONE).exists() {
            let Some(node) = when_api_is_ready(pass) else { return Ok(()) };
            if let Err(error) = free(&node).await {
                tracing::info!("the leases of the last boot are left to expire: {error:#}");
            }
            std::fs::write(DONE, "")?;
        }
        pass.put(LeasesFreed::ID, LeasesFreed {});
        Ok(())
    }
}
