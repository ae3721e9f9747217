//! Follows every Node, for where its pods are.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::Value;

use super::client::Client;
use super::node::NODES;
use crate::facts::NodeFacts;
use crate::runtime::{Definition, Resource, Store};
use crate::task::OwnedTask;

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A Node with a pod subnet, this one included. The id is its name.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodPeer {
    pub addresses: Vec<IpAddr>,
    pub pod_subnets: Vec<IpNet>,
    /// Set by the API server, in a form that sorts by time.
    pub created: String,
}

impl Resource for PodPeer {
    const DEFINITION: Definition = Definition::new("k8s", "PodPeers.k8s.corten.dev", "PodPeer")
        .columns(&[("Addresses", "{.addresses}"), ("Pod Subnets", "{.podSubnets}")]);
}

impl PodPeer {
    fn from_object(object: &Value) -> Option<Self> {
        let internal = object["status"]["addresses"].as_array()?.iter().filter(|it| it["type"] == "InternalIP");
        Some(Self {
            addresses: internal.filter_map(|it| it["address"].as_str()?.parse().ok()).collect(),
            pod_subnets: serde_json::from_value(object["spec"]["podCIDRs"].clone()).ok()?,
            created: object["metadata"]["creationTimestamp"].as_str()?.to_owned(),
        })
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Lists the Nodes, and then handles only what changes.
async fn follow(store: &Store, version: &mut Option<String>) -> anyhow::Result<()> {
    let Ok(node) = NodeFacts::gather(store) else { return Ok(()) };
    let mut client = Client::observer(&node).await?;
    let from = match version.clone() {
        Some(version) => version,
        None => {
            let mut peers = BTreeMap::new();
            let add =
                |object: &Value| peers.extend(PodPeer::from_object(object).map(|it| (name_of(object).to_owned(), it)));
            let listed = client.list_in_pages(NODES, add).await?;
            store.replace_all(peers);
            version.insert(listed).clone()
        }
    };
    let watch = format!("{NODES}?watch=true&allowWatchBookmarks=true&timeoutSeconds=300&resourceVersion={from}");
    let events = client.events(&watch, |kind, object| {
        // An error, such as a version that is too old, has none.
        *version = object["metadata"]["resourceVersion"].as_str().filter(|_| kind != "ERROR").map(str::to_owned);
        match (kind, PodPeer::from_object(object)) {
            ("BOOKMARK" | "ERROR", _) => {}
            ("ADDED" | "MODIFIED", Some(peer)) => store.put(name_of(object), peer),
            _ => store.remove::<PodPeer>(name_of(object)),
        }
    });
    // A server that vanishes does not end the watch.
    tokio::time::timeout(Duration::from_secs(330), events).await?
}

/// Keeps the [`PodPeer`]s for as long as the task lives. They appear all at once, so if one is known, all are.
pub fn watch(store: &Store) -> OwnedTask {
    let store = store.clone();
    OwnedTask::spawn(async move {
        let mut version = None;
        loop {
            // The next server may be that of a restored cluster, whose versions mean something else.
            if let Err(error) = follow(&store, &mut version).await
                && version.take().is_some()
            {
                tracing::info!("the watch on the Nodes ended: {error:#}");
            }
            tokio::time::sleep(RETRY_AFTER.mul_f64(1.0 + fastrand::f64())).await;
        }
    })
}
