//! The local facts that an upgrade must not cost the node.
//!
//! One release records them and the next checks them, so their names are a stored format.

use std::collections::BTreeSet;

use crate::facts::ephemeral_is_ready;
use crate::machine_config::MachineConfig;
use crate::network::NodeAddress;
use crate::runtime::Store;
use crate::services::{ServiceSpec, ServiceState, ServiceStatus, is_ready, system};

const SERVICE: &str = "service/";

struct Fact {
    name: &'static str,
    holds: fn(&Store) -> bool,
    otherwise: &'static str,
}

const FACTS: [Fact; 3] = [
    Fact {
        name: "config",
        holds: |store| MachineConfig::active(store).is_some(),
        otherwise: "the config does not load",
    },
    Fact { name: "ephemeral", holds: ephemeral_is_ready, otherwise: "EPHEMERAL is not mounted" },
    Fact { name: "address", holds: has_address, otherwise: "the node has no network address" },
];

fn has_address(store: &Store) -> bool {
    store.get::<NodeAddress>(NodeAddress::ID).is_some_and(|addresses| addresses.primary.is_some())
}

/// What holds now. apid always counts: the request came through it.
pub fn observe(store: &Store) -> BTreeSet<String> {
    let services = store.list::<ServiceStatus>().into_iter().map(|(name, _)| name);
    let services = services.filter(|name| is_ready(store, name)).chain([system::APID.to_owned()]);
    let facts = FACTS.iter().filter(|fact| (fact.holds)(store)).map(|fact| fact.name.to_owned());
    facts.chain(services.map(|name| format!("{SERVICE}{name}"))).collect()
}

/// What held before and does not now, causes before their effects.
pub fn lacking(store: &Store, before: &BTreeSet<String>) -> Vec<String> {
    let facts = FACTS.iter().filter(|fact| before.contains(fact.name) && !(fact.holds)(store));
    let services = before.iter().filter_map(|name| service_fault(store, name.strip_prefix(SERVICE)?));
    facts.map(|fact| fact.otherwise.to_owned()).chain(services).collect()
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
            events: [].into(),
        };
        store.put(name, status);
    }

    #[test]
    fn only_what_was_healthy_and_is_still_wanted_must_come_back() {
        let old = Store::default();
        for (name, healthy) in [("apid", true), ("etcd", true), ("kubelet", false), ("kube-proxy", true)] {
            report(&old, name, healthy);
        }
        let (before, new) = (observe(&old), Store::default());
        new.put("kube-proxy", ServiceSpec::Off);
        report(&new, "kubelet", false);
        report(&new, "etcd", false);
        assert_eq!(lacking(&new, &before), ["apid has not started", "etcd is not healthy (no answer)"]);
        report(&new, "apid", true);
        report(&new, "etcd", true);
        assert!(lacking(&new, &before).is_empty());
    }
}
