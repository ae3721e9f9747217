//! Kubernetes: its components as services, this node's Node object, the pod network and cluster DNS.

mod api_server;
mod client;
mod components;
mod config_manifests;
mod controllers;
mod credentials;
mod dns;
mod drain;
mod extras;
mod kubelet;
mod manifests;
mod node;
mod node_metadata;
mod pod_network;
mod pod_peers;
mod tunnel;
mod tunnel_plan;
mod upgrade;
mod upgrade_plan;

pub use api_server::advertised_address;
pub use client::{Client, when_api_is_ready};
pub use controllers::{CONTROLLER_MANAGER_PORT, SCHEDULER_PORT};
pub use credentials::{Server, admin_kubeconfig, kubelet_request, proxy_request, readiness_files};
pub use credentials::{User, user_kubeconfig};
pub use dns::check_cluster_dns;
pub use drain::drain;
pub use extras::environment;
pub use kubelet::missing_credential_providers;
pub use node::{KubernetesNode, NODES};
pub use upgrade::{Report, Upgrade};
pub use upgrade_plan::Stage;

use crate::runtime::Runtime;
use crate::services::SupervisorHandle;

pub fn spawn(runtime: &Runtime, supervisor: SupervisorHandle) {
    runtime.spawn(components::Components);
    runtime.spawn(node::NodeWatch::new(supervisor));
    runtime.spawn(node_metadata::NodeMetadata);
    runtime.spawn(drain::Uncordon);
    runtime.spawn(manifests::Manifests::default());
    runtime.spawn(config_manifests::ConfigManifests::default());
    runtime.spawn(pod_network::PodNetwork::default());
    runtime.spawn(pod_network::PodTunnel::default());
}
