//! Finding every node of a cluster, for commands that must reach them all.

use std::net::IpAddr;

use anyhow::{Context, Result};
use corten_api::cosi::ListRequest;
use corten_api::cosi::state_client::StateClient;
use serde::Deserialize;

use super::get;
use crate::connection::{Node, Options};

#[derive(Deserialize)]
struct Member {
    hostname: String,
    addresses: Vec<IpAddr>,
}

/// The members that the chosen nodes know. A node in no cluster stands for itself.
pub async fn all(options: &Options) -> Result<Vec<Node>> {
    let mut names = Vec::new();
    for node in options.nodes()? {
        let request = ListRequest { namespace: "cluster".into(), r#type: "Members.cluster.talos.dev".into() };
        let list = async { get::list(&mut StateClient::new(node.connect().await?.transport()), request).await };
        let members = list.await.with_context(|| format!("asking {} for the cluster's members", node.name))?;
        if members.len() < 2 {
            names.push(node.name);
            continue;
        }
        for resource in members {
            let member: Member = serde_saphyr::from_str(&resource.spec.unwrap_or_default().yaml_spec)?;
            names.push(member.addresses.first().map_or(member.hostname, IpAddr::to_string));
        }
    }
    options.nodes_at(&names)
}
