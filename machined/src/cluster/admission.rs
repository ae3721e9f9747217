//! A control plane's answers to the nodes that call it.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use corten_config::Config;
use corten_pki::{Certificate, CertificateAuthority, LeafRequest, PrivateKey, San, Secret, Usage};

use super::binding::{Claim, Reserved, bind, everyones};
use super::control_plane::known_members;
use super::ledger::Ledger;
use super::member::{self, Member, Members};
use super::{Refused, stored};
use crate::containers::Component;
use crate::kubernetes::{Server, kubelet_request, proxy_request};
use crate::machine_config::MachineConfig;
use crate::runtime::Store;
use crate::services::{LEAF_LIFETIME, is_ready};

pub struct Application {
    pub claim: Claim,
    pub token: Secret,
    /// The fingerprints of those that the worker trusts. Empty if it runs no Kubernetes.
    pub kubernetes_cas: Vec<String>,
    pub held: Vec<Certificate>,
}

/// Without a key, it is one that the worker holds already.
pub type Issued = (Certificate, Option<PrivateKey>);

pub struct Grant {
    /// Empty if the worker could not be bound yet.
    pub members: Members,
    pub api: Option<Issued>,
    pub kubernetes: Vec<Issued>,
    pub waiting_for: String,
}

fn reserved(config: &Config) -> Reserved {
    let cluster = &config.cluster;
    let subnets = cluster.pod_subnets.iter().chain(&cluster.service_subnets).copied().collect();
    let shared = config.traffic.virtual_ips.iter().map(|shared| San::Ip(shared.address));
    Reserved { names: Server::at_endpoint(cluster).host.parse().into_iter().chain(shared).collect(), subnets }
}

/// The time to judge `held` at. If that was issued later than `now`, only a time server can say whose clock was wrong.
fn time_for(held: &Certificate, now: SystemTime, follows_a_server: bool) -> SystemTime {
    let issued_at = held.not_after().checked_sub(LEAF_LIFETIME).unwrap_or(now);
    if follows_a_server { now } else { now.max(issued_at) }
}

fn is_good(store: &Store, ca: &CertificateAuthority, request: &LeafRequest, held: &Certificate) -> bool {
    ca.still_issues(held, request, time_for(held, SystemTime::now(), crate::time::follows_a_server(store)))
}

fn current(store: &Store, ca: &CertificateAuthority, request: &LeafRequest, held: &[Certificate]) -> Result<Issued> {
    if let Some(good) = held.iter().find(|certificate| is_good(store, ca, request, certificate)) {
        return Ok((good.clone(), None));
    }
    let issued = ca.issue(request, SystemTime::now())?;
    Ok((issued.certificate, Some(issued.key)))
}

fn api_request(names: impl IntoIterator<Item = San>) -> LeafRequest {
    LeafRequest::new("apid", Usage::Server, LEAF_LIFETIME).sans(everyones()).sans(names)
}

/// Without the ledger nobody can say whose a name is. The address that the call comes from is proved all the same,
/// and lets the owner reach the worker before the cluster is bootstrapped.
fn provisional(
    store: &Store,
    ca: &CertificateAuthority,
    member: &Member,
    application: &Application,
) -> Result<Option<Issued>> {
    let source = San::Ip(application.claim.source);
    let serves =
        |held: &Certificate| held.sans().contains(&source) && is_good(store, ca, &api_request(held.sans()), held);
    if application.held.iter().any(serves) {
        return Ok(None);
    }
    let proved = member.sans().filter(|name| *name == source || matches!(name, San::Ip(own) if own.is_loopback()));
    current(store, ca, &api_request(proved), &application.held).map(Some)
}

async fn change_members<R: Send>(
    store: &Store,
    change: impl Fn(&mut Members) -> Result<R, Refused> + Send + Sync,
) -> Result<R> {
    let ledger = Ledger::open(store).await?;
    let (outcome, members) = ledger.update(|members| Ok((change(members)?, members.clone()))).await?;
    // Before the reply, so that the worker's next call finds itself. With etcd the watch corrects any race.
    stored::keep_members(store, members).map(|()| outcome)
}

pub async fn admit(store: &Store, application: Application) -> Result<Grant> {
    let active = MachineConfig::active(store).context("the control plane has no config")?;
    let (config, Application { claim, held, .. }) = (&active.config, &application);
    let control_plane = config.control_plane.as_ref().context("this node is no control plane")?;
    let wants_kubernetes = !application.kubernetes_cas.is_empty();
    ensure!(
        !wants_kubernetes || application.kubernetes_cas.contains(&config.cluster.ca.fingerprint()),
        Refused("cluster.ca is not this cluster's, and cluster.acceptedCAs lacks that one too".to_owned())
    );
    let (has_token, reserved) = (application.token == config.machine.token, reserved(config));
    let known = known_members(store, config)?;
    let own: Members =
        known.iter().filter(|(_, it)| it.is_control_plane()).map(|(k, v)| (k.clone(), v.clone())).collect();

    // What is bound already is renewed without etcd, and what is refused does not trouble it.
    let mut planned = known.clone();
    let mut member = bind(&mut planned, claim, has_token, &reserved)?;
    if planned != known {
        // This control plane may not have entered itself yet.
        let names = own.values().flat_map(|it| it.addresses.iter().chain(&it.virtual_addresses)).copied().map(San::Ip);
        let reserved = Reserved { names: reserved.names.into_iter().chain(names).collect(), ..reserved };
        match change_members(store, |members| bind(members, claim, has_token, &reserved)).await {
            Ok(bound) => member = bound,
            Err(error) if error.is::<Refused>() => return Err(error),
            Err(error) => {
                let api = provisional(store, &control_plane.os_ca, &member, &application)?;
                let waiting_for = format!("its name to be bound ({error:#})");
                return Ok(Grant { members: Members::new(), api, kubernetes: Vec::new(), waiting_for });
            }
        }
    }

    let api = current(store, &control_plane.os_ca, &api_request(member.sans()), held)?;
    let mut grant = Grant {
        members: known_members(store, config)?,
        api: Some(api),
        kubernetes: Vec::new(),
        waiting_for: String::new(),
    };
    if !Ledger::is_open(store) {
        // So that the worker prefers one that is not cut off.
        grant.waiting_for = "a control plane whose etcd is ready".to_owned();
    }
    let is_first = !held.iter().any(|certificate| certificate.usage() == Some(Usage::Client));
    if wants_kubernetes && is_first && !is_ready(store, Component::ApiServer.name()) {
        // A kubelet that starts sooner is deep in back-off by then.
        grant.waiting_for = "an API server to be ready".to_owned();
    } else if wants_kubernetes {
        let client = kubelet_request(&member.hostname);
        let names = member.sans().filter(|name| !matches!(name, San::Ip(address) if address.is_loopback()));
        let server = LeafRequest::new(&client.common_name, Usage::Server, LEAF_LIFETIME).sans(names);
        for request in [client, server, proxy_request()] {
            grant.kubernetes.push(current(store, &control_plane.kubernetes_ca, &request, held)?);
        }
    }
    if grant.kubernetes.iter().chain(&grant.api).any(|(_, key)| key.is_some()) {
        tracing::info!("issued certificates to {} at {}", member.hostname, claim.source);
    }
    Ok(grant)
}

pub fn list_members(store: &Store, token: &Secret) -> Result<Members> {
    let is_right = MachineConfig::active(store).is_some_and(|active| active.config.machine.token == *token);
    ensure!(is_right, Refused("machine.token is not this cluster's".to_owned()));
    ensure!(Ledger::is_open(store), "etcd is not ready there either");
    Ok(member::all(store))
}

/// Frees whatever is bound to the key.
pub async fn release(store: &Store, key: &str) -> Result<()> {
    // A stranger's call must not reach etcd.
    let Some(member) = member::all(store).into_values().find(|member| member.node_id == key) else { return Ok(()) };
    change_members(store, |members| Ok(members.extract_if(.., |_, member| member.node_id == key).count())).await?;
    tracing::info!("{} has left the cluster", member.hostname);
    Ok(())
}

/// Frees the name. A node that still runs enters itself again.
pub async fn forget(store: &Store, name: &str) -> Result<()> {
    let unknown = || Refused(format!("no member is called {name:?}; see `osctl get members`"));
    change_members(store, |members| members.remove(&name.to_ascii_lowercase()).map(drop).ok_or_else(unknown)).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn a_clock_that_may_be_behind_keeps_a_certificate_from_its_future() {
        let (ca, request, now) = (new_config().control_plane.unwrap().os_ca, api_request([]), SystemTime::now());
        let held = ca.issue(&request, now + 3 * LEAF_LIFETIME).unwrap().certificate;
        let is_kept = |now, follows_a_server| ca.still_issues(&held, &request, time_for(&held, now, follows_a_server));
        assert!(is_kept(now, false));
        assert!(!is_kept(now, true) && !is_kept(now + 4 * LEAF_LIFETIME, false));
    }
}
