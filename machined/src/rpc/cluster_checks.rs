//! What `health` asks of the other nodes. Each check names every node that fails it, with the cause.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use corten_api::cosi::GetRequest;
use corten_api::cosi::state_client::StateClient;
use corten_config::{Cni, MachineType};
use corten_pki::{Certificate, Identity, LeafRequest, Usage};
use futures_util::future::{FutureExt, select_ok};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tonic::transport::Endpoint;

use crate::cluster::Member;
use crate::facts::{ControlPlaneFacts, NodeFacts};
use crate::kubernetes::{Client, NODES};
use crate::lifecycle::MachineStatus;
use crate::runtime::{Resource, Store};
use crate::{etcd, http, traffic};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 32;
/// More than this many failures are counted, not told.
const TOLD: usize = 5;

fn verdict(mut failures: Vec<String>) -> anyhow::Result<()> {
    failures.sort();
    let untold = failures.len().saturating_sub(TOLD);
    failures.truncate(TOLD);
    failures.extend((untold > 0).then(|| format!("and {untold} more")));
    if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("; "))) }
}

async fn on_each(checks: Vec<(String, impl Future<Output = anyhow::Result<()>>)>) -> anyhow::Result<()> {
    let mut limited = Vec::new();
    for (name, check) in checks {
        limited.push(async move {
            let outcome = tokio::time::timeout(ANSWER_WITHIN, check).await;
            outcome.unwrap_or_else(|_| Err(anyhow!("no answer"))).err().map(|error| format!("{name}: {error:#}"))
        });
    }
    let outcomes: Vec<_> = stream::iter(limited).buffer_unordered(AT_ONCE).collect().await;
    verdict(outcomes.into_iter().flatten().collect())
}

/// The nodes that the caller expects are members, in the roles that it gives them.
pub fn named_nodes(store: &Store, named: &[(String, MachineType)]) -> anyhow::Result<()> {
    let members = store.list::<Member>();
    let objection = |(name, role): &(String, MachineType)| {
        let san = name.parse().ok();
        match members.iter().find(|(_, member)| san.as_ref().is_some_and(|san| member.owns(san))) {
            None => Some(format!("{name:?} is not in this cluster (see `osctl get members`)")),
            Some((_, member)) => (member.role != *role).then(|| format!("{name:?} is a {}", member.role.as_str())),
        }
    };
    verdict(named.iter().filter_map(objection).collect())
}

pub async fn etcd_members(store: &Store, node: &ControlPlaneFacts) -> anyhow::Result<()> {
    verdict(etcd::faults(store, node).await?)
}

async fn is_ready(member: &Member, trusted: &[Certificate], reader: &Identity) -> anyhow::Result<()> {
    ensure!(!member.addresses.is_empty(), "it has no address");
    let dial = |address| http::connect_tls(SocketAddr::new(address, corten_api::PORT), b"h2", trusted, reader).boxed();
    let stream = select_ok(member.addresses.iter().copied().map(dial)).await.context("its API")?.0;
    let mut state = StateClient::new(http::channel(Endpoint::from_static("http://node"), stream).await?);
    let (namespace, r#type) = (MachineStatus::DEFINITION.namespace.into(), MachineStatus::DEFINITION.type_name.into());
    let reply = state.get(GetRequest { namespace, r#type, id: MachineStatus::ID.into() }).await;
    let resource = reply.map_err(|status| anyhow!("its API: {}", status.message()))?.into_inner().resource;
    let machine: Value = serde_saphyr::from_str(&resource.and_then(|it| it.spec).unwrap_or_default().yaml_spec)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    match machine["status"]["unmetConditions"].get(0) {
        _ if machine["status"]["ready"] == true => Ok(()),
        Some(unmet) => bail!("{}: {}", text(&unmet["name"]), text(&unmet["reason"])),
        None => bail!("it is {}", text(&machine["stage"])),
    }
}

/// Every other node answers on its API, with its services healthy and no controller failing.
pub async fn node_apis(store: &Store, node: &ControlPlaneFacts) -> anyhow::Result<()> {
    let ca = &node.control_plane.os_ca;
    let request = LeafRequest::new("health", Usage::Client, Duration::from_secs(600)).organization("os:reader");
    let reader = ca.issue(&request, SystemTime::now())?;
    let trusted = [std::slice::from_ref(ca.certificate()), &node.config().machine.accepted_cas].concat();
    let members = store.list::<Member>();
    let others = members.iter().filter(|(name, _)| *name != node.name);
    let checks = others.map(|(name, member)| (name.clone(), is_ready(member, &trusted, &reader))).collect();
    on_each(checks).await
}

/// Every Node is Ready. Whether a member should have one is for its own status to say.
pub async fn kubernetes_nodes(store: &Store, node: &NodeFacts) -> anyhow::Result<()> {
    let members: BTreeSet<_> = store.list::<Member>().into_iter().map(|(name, _)| name).collect();
    let mut failures = Vec::new();
    let look = |object: &Value| {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let is_member = members.contains(name);
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
        if ready["status"] != "True" {
            let hint = match node.config().cluster.cni {
                _ if !is_member => " (it is no member; if it is gone, `kubectl delete node` removes it)",
                Cni::BuiltIn => "",
                _ => " (the config leaves the CNI for you to install)",
            };
            failures.push(format!("{name}: {}{hint}", ready["message"].as_str().unwrap_or("it has not reported")));
        }
    };
    Client::observer(node).await?.list_in_pages(NODES, look).await?;
    verdict(failures)
}

pub async fn virtual_ips(store: &Store, node: &NodeFacts) -> anyhow::Result<()> {
    let etcd = etcd::Client::local(store).await?;
    for address in node.config().traffic.virtual_ips.iter().map(|it| it.address) {
        let is_held = traffic::is_virtual_ip_held(&etcd, address).await?;
        ensure!(is_held, "no node holds {address} (see `osctl get conditions virtual-ip`)");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_failure_is_named_up_to_a_limit() {
        let check = |n: u8| (format!("n{n}"), async move { (n == 0).then_some(()).context("down") });
        assert!(on_each(vec![check(0)]).await.is_ok());
        let told = on_each((0..8).map(check).collect()).await.unwrap_err().to_string();
        assert_eq!(told, "n1: down; n2: down; n3: down; n4: down; n5: down; and 2 more");
    }
}
