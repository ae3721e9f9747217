//! A worker's call to a control plane: it joins, renews its certificates and learns the members.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use corten_api::corten::{IssuedCertificate, SyncRequest, SyncResponse};
use corten_config::Config;
use corten_pki::{Certificate, Identity};

use super::member::{self, Member};
use super::reach::{Caller, Client, other_control_planes, resolve, through_endpoint};
use super::{Refused, WorkerCertificates, stored};
use crate::kubernetes::Server;
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Store, Wiring};

const INTERVAL: Duration = Duration::from_secs(10);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
const WHILE_WAITING: Duration = Duration::from_secs(1);

fn request(config: &Config, own: &Member, held: &WorkerCertificates) -> SyncRequest {
    let cas = [&config.cluster.ca].into_iter().chain(&config.cluster.accepted_cas);
    SyncRequest {
        token: config.machine.token.expose().to_owned(),
        hostname: own.hostname.clone(),
        addresses: own.addresses.iter().map(ToString::to_string).collect(),
        aliases: own.aliases.clone(),
        operating_system: own.operating_system.clone(),
        kubernetes_cas: cas.filter(|_| config.kubernetes_enabled).map(Certificate::fingerprint).collect(),
        certificates: held.all().map(|identity| identity.certificate.pem()).collect(),
    }
}

/// What the reply leaves out stays as it is.
fn merge(held: &WorkerCertificates, reply: &SyncResponse) -> Result<WorkerCertificates> {
    let take = |issued: &IssuedCertificate| {
        if !issued.key.is_empty() {
            return Ok(Identity::from_pem(&issued.certificate, &issued.key)?);
        }
        let kept = held.all().find(|identity| identity.certificate.pem() == issued.certificate);
        kept.cloned().context("the control plane sent a certificate without its key")
    };
    let kubernetes = reply.kubernetes.iter().map(take).collect::<Result<Vec<_>>>()?;
    Ok(WorkerCertificates {
        withheld: Vec::new(),
        api: reply.api.as_ref().map(take).transpose()?.or_else(|| held.api.clone()),
        kubernetes: if kubernetes.is_empty() { held.kubernetes.clone() } else { kubernetes },
    })
}

#[derive(Default)]
pub struct WorkerSync {
    /// The control plane that last answered. Two that differ, as while a CA is rotated, must not take turns.
    usual: Option<IpAddr>,
}

impl WorkerSync {
    async fn call(&mut self, store: &Store, config: &Config, request: &SyncRequest) -> Result<SyncResponse> {
        let caller = Caller::of_node(config)?;
        let call = |mut client: Client| async move { client.sync(request.clone()).await };
        let is_whole: fn(&SyncResponse) -> bool = |reply| reply.waiting_for.is_empty();
        let mut known = other_control_planes(store);
        known.sort_by_key(|address| Some(*address) != self.usual);
        if known.is_empty() {
            known = match self.usual {
                Some(usual) => vec![usual],
                None => resolve(&Server::at_endpoint(&config.cluster).host).await?,
            };
        }
        let mut outcome = caller.ask(known.clone(), call, is_whole).await;
        if !outcome.as_ref().is_ok_and(|(_, reply)| !reply.members.is_empty()) {
            let mut others = through_endpoint(store, &config.cluster).await.unwrap_or_default();
            others.retain(|address| !known.contains(address));
            let second = caller.ask(others, call, is_whole).await;
            if second.is_ok() || (outcome.is_err() && second.as_ref().is_err_and(|error| error.is::<Refused>())) {
                outcome = second;
            }
        }
        self.usual = outcome.as_ref().ok().map(|(address, _)| *address);
        Ok(outcome?.1)
    }
}

impl Controller for WorkerSync {
    const NAME: &'static str = "cluster-join";

    fn wire(wiring: &Wiring) {
        Member::wire_own(wiring).output::<Member>().output::<WorkerCertificates>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let active = MachineConfig::active(pass).filter(|active| active.config.control_plane.is_none());
        let Some(active) = active.filter(|_| PowerOperation::current(pass).is_none()) else { return Ok(()) };
        let Some(own) = Member::own(pass, &active.config)? else {
            pass.waiting("the node's name and address");
            return Ok(());
        };
        let held = pass.get::<WorkerCertificates>(WorkerCertificates::ID).unwrap_or_default();
        let reply = self.call(pass, &active.config, &request(&active.config, &own, &held)).await;
        pass.recheck_in(if reply.is_ok() { INTERVAL } else { AFTER_FAILURE });
        let reply = match reply {
            Ok(_) if PowerOperation::current(pass).is_some() => return Ok(()),
            Ok(reply) => reply,
            // A worker that has its certificates is not at fault when the control planes are down.
            Err(error) if held.api.is_some() && !error.is::<Refused>() => {
                pass.waiting(format!("a control plane ({error:#})"));
                return Ok(());
            }
            Err(error) => {
                return Err(error.context(format!("joining the cluster at {}", active.config.cluster.endpoint)));
            }
        };

        if let Err(error) = crate::certificates::revoke(pass, reply.revoked.clone()).await {
            pass.failed("revoked certificates", error);
        }
        let members = member::decode(&reply.members)?;
        let bound = members.get(&own.hostname).cloned();
        let withheld = own.sans().filter(|name| bound.as_ref().is_some_and(|bound| !bound.owns(name)));
        let withheld: Vec<_> = withheld.map(|name| name.to_string()).collect();
        let issued = WorkerCertificates { withheld, ..merge(&held, &reply)? };
        if issued.withheld != held.withheld && !issued.withheld.is_empty() {
            tracing::warn!(
                "not in this node's certificates, since they are not its own: {}",
                issued.withheld.join(", ")
            );
        }
        let kept = stored::keep_certificates(pass, issued);
        if !members.is_empty() {
            stored::keep_members(pass, members)?;
        }
        if !reply.waiting_for.is_empty() {
            pass.waiting(reply.waiting_for);
            pass.recheck_in(WHILE_WAITING);
        }
        kept
    }
}
