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
mod upgrade;
mod upgrade_plan;

pub use client::Client;
pub use credentials::{admin_kubeconfig, kubelet_request};
pub use dns::check_cluster_dns;
pub use drain::drain;
pub use extras::environment;
pub use kubelet::missing_credential_providers;
pub use node::KubernetesNode;
pub use upgrade::{Report, Upgrade};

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
}
