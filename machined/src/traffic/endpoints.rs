//! The endpoints of the `kubernetes` Service.
//!
//! The API server's own reconciler lists a dead server for up to 25 s, so it is off. Each control plane holds a key
//! in etcd while it serves, and all of them copy the keys to the endpoints. No leader is involved, whose loss
//! would delay the very write that matters.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::claim::{Claim, Duty};
use super::serving::{API_SERVER, Serving};
use crate::etcd::{self, Term};
use crate::facts::ControlPlaneFacts;
use crate::http::Refusal;
use crate::kubernetes::Client;
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::services::StopGuard;

/// The rest of a key is the server's address and port.
const KEYS: &str = "api-servers/";
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
const PUBLISH_WITHIN: Duration = Duration::from_secs(15);
/// kube-proxy applies a change within a second.
const PROXY_DELAY: Duration = Duration::from_millis(1200);

struct Listed;

impl Duty for Listed {
    async fn perform(&mut self, term: &mut Term) {
        term.hold().await;
    }
}

/// By path, the objects that list these servers. With no server there is nothing better to say than what stands.
fn objects(servers: &[SocketAddr]) -> Option<[(&'static str, Value); 2]> {
    // A slice has one port and one family.
    let first = servers.first()?;
    let alike = servers.iter().filter(|server| server.port() == first.port() && server.is_ipv4() == first.is_ipv4());
    let addresses: Vec<_> = alike.map(SocketAddr::ip).collect();
    let ports = json!([{ "name": "https", "port": first.port(), "protocol": "TCP" }]);
    let metadata = |labels| json!({ "name": "kubernetes", "namespace": "default", "labels": labels });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata(json!({ "kubernetes.io/service-name": "kubernetes" })),
        "addressType": if first.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": Vec::from_iter(addresses.iter().map(|ip| json!({ "addresses": [ip], "conditions": { "ready": true } }))),
        "ports": ports,
    });
    let endpoints = json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        "metadata": metadata(json!({ "endpointslice.kubernetes.io/skip-mirror": "true" })),
        "subsets": [{ "addresses": Vec::from_iter(addresses.iter().map(|ip| json!({ "ip": ip }))), "ports": ports }],
    });
    Some([(SLICE, slice), (ENDPOINTS, endpoints)])
}

/// Returns how many servers are listed.
async fn publish(store: &Store, node: &ControlPlaneFacts) -> anyhow::Result<usize> {
    let (mut client, etcd) = (Client::connect(node).await?, etcd::Client::local(store).await?);
    'again: loop {
        // Before the keys are read, so that a write of older news than another node's conflicts with it.
        let current = [client.get(SLICE).await?, client.get(ENDPOINTS).await?].map(Option::unwrap_or_default);
        let keys = etcd.list::<serde::de::IgnoredAny>(KEYS).await?;
        let mut servers: Vec<_> =
            keys.iter().filter_map(|record| record.key.strip_prefix(KEYS)?.parse().ok()).collect();
        // A lone node need not wait for its key, which it may be too slow to keep.
        servers.extend(Serving::address(store).filter(|_| keys.is_empty()));
        for ((path, mut wanted), current) in objects(&servers).into_iter().flatten().zip(current) {
            if ["endpoints", "ports", "subsets"].iter().all(|field| wanted[field] == current[field]) {
                continue;
            }
            if let Some(version) = current.pointer("/metadata/resourceVersion") {
                wanted["metadata"]["resourceVersion"] = version.clone();
            }
            match client.apply(path, &wanted).await {
                Err(error) if Refusal::is(&error, StatusCode::CONFLICT) => continue 'again,
                written => written?,
            }
        }
        return Ok(servers.len());
    }
}

#[derive(Default)]
pub struct ApiEndpoints {
    listed: Option<(SocketAddr, Claim)>,
    keys: etcd::Follower,
}

impl Controller for ApiEndpoints {
    const NAME: &'static str = "api-server-endpoints";

    fn wire(wiring: &Wiring) {
        wiring.input::<Serving>().output::<StopGuard>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let node = ControlPlaneFacts::gather(pass).ok().filter(|node| {
            // The config may give the work back to the API server.
            let reconciler = node.control_plane.api_server.extra_args.get("endpoint-reconciler-type");
            reconciler.is_none_or(|reconciler| reconciler == "none")
        });
        let serving = node.as_ref().and(Serving::address(pass));
        if let Some((_, claim)) = self.listed.take_if(|(address, _)| Some(*address) != serving) {
            self.keys = etcd::Follower::default();
            claim.end().await;
            // The others write this too, which is all that happens if this node's server is gone already.
            if let Some(node) = &node
                && let Ok(Ok(1..)) = timeout(PUBLISH_WITHIN, publish(pass, node)).await
            {
                sleep(PROXY_DELAY).await;
            }
        }
        StopGuard::set(pass, Self::NAME, API_SERVER, serving.is_some());
        let (Some(node), Some(address)) = (node, serving) else { return Ok(()) };
        self.listed.get_or_insert_with(|| (address, Claim::start(pass, format!("{KEYS}{address}"), Listed)));
        self.keys.client(pass, KEYS).await?;
        timeout(PUBLISH_WITHIN, publish(pass, &node)).await.context("writing the endpoints")?.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_server_stays_listed_and_none_is_listed_under_the_port_of_another() {
        assert!(objects(&[]).is_none());
        let servers = ["10.0.0.1:6443", "10.0.0.2:443", "10.0.0.3:6443"].map(|server| server.parse().unwrap());
        let [_, (_, endpoints)] = objects(&servers).unwrap();
        assert_eq!(endpoints["subsets"][0]["addresses"], json!([{ "ip": "10.0.0.1" }, { "ip": "10.0.0.3" }]));
    }
}
