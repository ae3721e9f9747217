//! A control plane enters itself among the members, and follows the list.

use std::time::Duration;

use anyhow::Result;
use corten_api::corten::ListMembersRequest;
use corten_config::Config;

use super::ledger::{Entry, Ledger};
use super::member::{self, Member, Members};
use super::reach::{Caller, control_plane_addresses};
use super::{Refused, stored};
use crate::etcd::Follower;
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::services::ServiceStatus;

const RETRY: Duration = Duration::from_secs(3);

/// It holds every key of the cluster, so it may take its name from another key, as after a reinstall. But it does so
/// only once, or two nodes with one name would take turns for ever.
fn enter(members: &mut Members, own: &Member, may_take_name: bool) -> Result<(), Refused> {
    if !may_take_name && members.get(&own.hostname).is_some_and(|other| other.node_id != own.node_id) {
        return Err(Refused(format!("another control plane is called {} too; rename one", own.hostname)));
    }
    members.retain(|_, member| member.node_id != own.node_id);
    for worker in members.values_mut().filter(|member| !member.is_control_plane()) {
        worker.addresses.retain(|address| !own.addresses.contains(address));
    }
    members.insert(own.hostname.clone(), own.clone());
    Ok(())
}

/// The members as this node knows them, and itself as it is now.
pub fn known_members(store: &Store, config: &Config) -> Result<Members> {
    let mut members = member::all(store);
    if let Some(own) = Member::own(store, config)? {
        enter(&mut members, &own, true)?;
    }
    Ok(members)
}

async fn ask_others(store: &Store, config: &Config) -> Result<Members> {
    let request = &ListMembersRequest { token: config.machine.token.expose().to_owned() };
    let call = |mut client: super::reach::Client| async move { client.list_members(request.clone()).await };
    let (_, reply) = Caller::of_node(config)?.ask(control_plane_addresses(store).await, call, |_| true).await?;
    member::decode(&reply.members)
}

#[derive(Default)]
pub struct ControlPlaneMembers {
    follower: Follower,
    has_entered: bool,
}

impl ControlPlaneMembers {
    async fn follow(&mut self, pass: &mut Pass, config: &Config, own: &Member) -> Result<Members> {
        let ledger = match config.kubernetes_enabled {
            true => Ledger::Etcd(self.follower.client(pass, &format!("{}/", Member::TABLE)).await?.into()),
            false => Ledger::Local,
        };
        let may_take_name = !self.has_entered;
        let members = ledger.update(|members| enter(members, own, may_take_name).map(|()| members.clone())).await;
        self.has_entered |= members.is_ok();
        members
    }
}

impl Controller for ControlPlaneMembers {
    const NAME: &'static str = "cluster-members";

    fn wire(wiring: &Wiring) {
        Member::wire_own(wiring).input::<ServiceStatus>().output::<Member>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let active = MachineConfig::active(pass).filter(|active| active.config.control_plane.is_some());
        let stays_up = |store: &Store| PowerOperation::current(store).is_none();
        let Some(active) = active.filter(|_| stays_up(pass)) else { return Ok(()) };
        let Some(own) = Member::own(pass, &active.config)? else {
            pass.waiting("the node's name and address");
            return Ok(());
        };
        stored::keep_members(pass, known_members(pass, &active.config)?)?;

        pass.recheck_in(if Ledger::is_open(pass) { Duration::MAX } else { RETRY });
        let members = if Ledger::is_open(pass) {
            self.follow(pass, &active.config, &own).await
        } else {
            self.follower = Follower::default();
            // Cancel safety: both only read.
            tokio::select! {
                members = ask_others(pass, &active.config) => members.map_err(|error| anyhow::anyhow!("{error:#}")),
                () = pass.wait_for::<ServiceStatus, _>(|store| Ledger::is_open(store).then_some(())) => return Ok(()),
            }
        };
        match members {
            Ok(mut members) if stays_up(pass) => {
                enter(&mut members, &own, true)?;
                stored::keep_members(pass, members)?;
            }
            Ok(_) => {}
            Err(error) if error.is::<Refused>() => return Err(error),
            Err(error) => {
                pass.waiting(format!("etcd, or another control plane ({error:#})"));
                pass.recheck_in(RETRY);
            }
        }
        Ok(())
    }
}
