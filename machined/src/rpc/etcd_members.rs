//! The members of etcd, and their upkeep.

use corten_api::machine::*;
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use tonic::{Response, Status};

use super::{Reply, failed};
use crate::etcd::{self, Client, call};
use crate::runtime::Store;

pub fn refused(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

/// Runs a change to its end, even if the caller hangs up.
pub async fn change<F>(store: &Store, work: impl FnOnce(Store) -> F) -> Reply<EtcdDoneResponse>
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    tokio::spawn(work(store.clone())).await.map_err(failed)?.map_err(refused)?;
    Ok(Response::new(EtcdDoneResponse { messages: vec![EtcdDone::default()] }))
}

pub async fn list(store: &Store) -> anyhow::Result<EtcdMembers> {
    let list = call(Client::local(store).await?.raw().member_list()).await?;
    let members = list.members().iter().map(|member| EtcdMember {
        id: member.id(),
        hostname: member.name().to_owned(),
        peer_urls: member.peer_urls().to_vec(),
        client_urls: member.client_urls().to_vec(),
        is_learner: member.is_learner(),
    });
    let legacy_members = list.members().iter().map(|member| member.name().to_owned()).collect();
    Ok(EtcdMembers { metadata: None, legacy_members, members: members.collect() })
}

pub async fn status(store: &Store) -> anyhow::Result<EtcdStatus> {
    let status = call(Client::local(store).await?.raw().status()).await?;
    let member_status = EtcdMemberStatus {
        member_id: status.header().map_or(0, |header| header.member_id()),
        protocol_version: status.version().to_owned(),
        storage_version: status.storage_version().to_owned(),
        db_size: status.db_size(),
        db_size_in_use: status.raft_used_db_size(),
        leader: status.leader(),
        raft_index: status.raft_index(),
        raft_term: status.raft_term(),
        raft_applied_index: status.raft_applied_index(),
        errors: status.errors().to_vec(),
        is_learner: status.is_learner(),
    };
    Ok(EtcdStatus { metadata: None, member_status: Some(member_status) })
}

pub async fn defragment(store: &Store) -> anyhow::Result<()> {
    etcd::defragment(&Client::local(store).await?).await
}

/// The cluster's alarms, as they were before any disarming.
pub async fn alarms(store: &Store, disarm: bool) -> anyhow::Result<EtcdAlarmsResponse> {
    let mut raw = Client::local(store).await?.raw();
    let raised = call(raw.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    for alarm in raised.alarms().iter().filter(|_| disarm) {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id());
        call(raw.alarm(AlarmAction::Deactivate, alarm.alarm(), Some(options))).await?;
    }
    let alarms =
        raised.alarms().iter().map(|it| EtcdMemberAlarm { member_id: it.member_id(), alarm: it.alarm().into() });
    Ok(EtcdAlarmsResponse { messages: vec![EtcdAlarms { metadata: None, member_alarms: alarms.collect() }] })
}
