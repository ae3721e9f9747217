//! The local facts that an upgrade must not cost the node.
//!
//! One release records them and the next checks them, so their names are a stored format.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use corten_api::machine::machine_service_client::MachineServiceClient;
use corten_pki::{LeafRequest, Usage};
use tonic::transport::Endpoint;

use crate::containers::Component;
use crate::facts::ephemeral_is_ready;
use crate::http;
use crate::lifecycle::ApiTrust;
use crate::machine_config::MachineConfig;
use crate::network::{AddressStatus, LinkStatus, NodeAddress};
use crate::runtime::Store;
use crate::services::{ServiceSpec, ServiceState, ServiceStatus, is_ready, system};

const SERVICE: &str = "service/";
const LINK: &str = "link/";
const API: &str = "api";
const API_PATIENCE: Duration = Duration::from_secs(10);

struct Fact {
    name: &'static str,
    holds: fn(&Store) -> bool,
    otherwise: &'static str,
}

const FACTS: [Fact; 4] = [
    Fact {
        name: "config",
        holds: |store| MachineConfig::active(store).is_some(),
        otherwise: "the config does not load",
    },
    Fact { name: "ephemeral", holds: ephemeral_is_ready, otherwise: "EPHEMERAL is not mounted" },
    Fact { name: "address", holds: has_address, otherwise: "the node has no network address" },
    Fact {
        name: "default-route",
        holds: |store| store.get::<NodeAddress>(NodeAddress::ID).is_some_and(|addresses| addresses.has_default_route),
        otherwise: "the node has no default route",
    },
];

fn has_address(store: &Store) -> bool {
    store.get::<NodeAddress>(NodeAddress::ID).is_some_and(|addresses| addresses.primary.is_some())
}

/// The cards that carry one of the node's addresses. Any of them may be the one that the owner uses.
/// They go by their permanent address, since a new kernel may number them differently.
fn addressed_cards(store: &Store) -> BTreeSet<String> {
    let own = store.get::<NodeAddress>(NodeAddress::ID).map(|addresses| addresses.all.clone()).unwrap_or_default();
    let addresses = store.list::<AddressStatus>().into_iter().filter(|(_, it)| own.contains(&it.address.addr()));
    let links = addresses.filter_map(|(_, address)| store.get::<LinkStatus>(&address.link_name));
    links.filter(|link| link.physical).map(|link| link.permanent_addr.clone()).filter(|card| !card.is_empty()).collect()
}

/// A whole call, as a client makes it. The API is the only way in, so an open port is not proof enough.
async fn call_api(store: &Store) -> Result<()> {
    let trust = store.get::<ApiTrust>(ApiTrust::ID).context("the node has no CA")?;
    let request = LeafRequest::new("upgrade-trial", Usage::Client, Duration::from_secs(600)).organization("os:reader");
    let identity = trust.ca.issue(&request, SystemTime::now())?;
    let call = async {
        let (address, ca) =
            ((Ipv4Addr::LOCALHOST, corten_api::PORT).into(), Vec::from_iter(trust.client_cas().cloned()));
        let stream = http::connect_tls(address, b"h2", &ca, &identity).await?;
        MachineServiceClient::new(http::channel(Endpoint::from_static("http://apid"), stream).await?)
            .version(())
            .await?;
        Ok(())
    };
    tokio::time::timeout(API_PATIENCE, call).await?
}

/// What holds now. apid always counts: the request came through it.
pub async fn observe(store: &Store) -> BTreeSet<String> {
    let services = store.list::<ServiceStatus>().into_iter().map(|(name, _)| name);
    let services = services.filter(|name| is_ready(store, name)).chain([system::APID.to_owned()]);
    let facts = FACTS.iter().filter(|fact| (fact.holds)(store)).map(|fact| fact.name.to_owned());
    let mut held: BTreeSet<_> = facts.chain(services.map(|name| format!("{SERVICE}{name}"))).collect();
    held.extend(addressed_cards(store).iter().map(|card| format!("{LINK}{card}")));
    match call_api(store).await {
        Ok(()) => _ = held.insert(API.to_owned()),
        Err(error) => tracing::info!("the trial will check only that apid listens: {error:#}"),
    }
    held
}

/// What held before and does not now, causes before their effects.
pub async fn lacking(store: &Store, before: &BTreeSet<String>) -> Vec<String> {
    let facts = FACTS.iter().filter(|fact| before.contains(fact.name) && !(fact.holds)(store));
    // The old release would fare no better.
    let is_excused = crate::etcd::quorum_is_lost_elsewhere(store).await;
    let expected = before.iter().filter_map(|name| name.strip_prefix(SERVICE));
    let expected: Vec<_> = expected.filter(|name| !(is_excused && needs_quorum(name))).collect();
    let services = expected.iter().filter_map(|name| service_fault(store, name));
    let cards = addressed_cards(store);
    let lost = before.iter().filter_map(|name| name.strip_prefix(LINK)).filter(|card| !cards.contains(*card));
    let lost = lost.map(|card| format!("the network card {card} has no address"));
    let mut lacking: Vec<_> = facts.map(|fact| fact.otherwise.to_owned()).chain(lost).chain(services).collect();
    // The supervisor asks a healthy service seldom, so its word may be older than the steady spell.
    for name in expected {
        if let Some(ServiceSpec::Running(service)) = store.get(name).as_deref()
            && lacking.is_empty()
            && is_ready(store, name)
        {
            lacking.extend(service.probe.answer().await.err().map(|why| format!("{name} is not healthy ({why:.200})")));
        }
    }
    if lacking.is_empty() && before.contains(API) {
        lacking.extend(call_api(store).await.err().map(|error| format!("the API does not answer ({error:#})")));
    }
    lacking
}

fn needs_quorum(service: &str) -> bool {
    service == crate::etcd::SERVICE || Component::ALL.iter().any(|component| component.name() == service)
}

fn service_fault(store: &Store, name: &str) -> Option<String> {
    // A config or an order that has since turned it off is no fault of the release.
    if store.get::<ServiceSpec>(name).is_some_and(|spec| *spec == ServiceSpec::Off) {
        return None;
    }
    match store.get::<ServiceStatus>(name) {
        Some(status) if status.healthy || status.state == ServiceState::Finished => None,
        Some(status) => Some(format!("{name} is not healthy ({:.200})", status.reason())),
        None => Some(format!("{name} has not started")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(store: &Store, name: &str, healthy: bool) {
        let status = ServiceStatus {
            state: ServiceState::Running,
            running: true,
            healthy,
            unknown: false,
            health_message: "no answer".to_owned(),
            health_changed: std::time::UNIX_EPOCH,
            pid: None,
            restarts: 0,
            program: String::new(),
            events: [].into(),
        };
        store.put(name, status);
    }

    #[tokio::test]
    async fn only_what_was_healthy_and_is_still_wanted_must_come_back() {
        let old = Store::default();
        for (name, healthy) in [("apid", true), ("etcd", true), ("kubelet", false), ("kube-proxy", true)] {
            report(&old, name, healthy);
        }
        let (before, new) = (observe(&old).await, Store::default());
        new.put("kube-proxy", ServiceSpec::Off);
        report(&new, "kubelet", false);
        report(&new, "etcd", false);
        assert_eq!(lacking(&new, &before).await, ["apid has not started", "etcd is not healthy (no answer)"]);
        report(&new, "apid", true);
        report(&new, "etcd", true);
        assert!(lacking(&new, &before).await.is_empty());
    }
}
