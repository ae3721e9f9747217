//! Whether the cluster can do without this member for a while.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join_all;

use super::admin::{Cluster, has_peers};
use super::client::{Client, call};
use super::membership::{Acquaintances, Membership};
use super::records::Change;
use super::survey::{Silence, Survey};
use super::view::Health;
use crate::facts::ControlPlaneFacts;
use crate::runtime::Store;
use crate::services::Program;

/// The fingerprint of the program that etcd was last told to be.
const STARTED: &str = "/run/corten/etcd-program";
const TURN: &str = "etcd-restart";
/// Long enough for the others to see this member go down.
const TURN_SECONDS: i64 = 3;

/// Passes if every member is healthy and they are not two, and on a node that is no member.
pub async fn check_quorum(store: &Store) -> anyhow::Result<()> {
    if !Membership::is_active(store)? {
        return Ok(());
    }
    let status = call(Client::local(store).await?.raw().status()).await?;
    ensure!(status.errors().is_empty(), "this node's etcd is not healthy: {}", status.errors().join(", "));
    let view = Cluster::examine(store).await?.view;
    check_count(view.voters().count())?;
    let ailing = view.voters().find(|voter| voter.health != Health::InSync);
    ailing.map_or(Ok(()), |member| Err(anyhow::anyhow!("the etcd member {member} is not healthy")))
}

fn check_count(voters: usize) -> anyhow::Result<()> {
    ensure!(voters != 2, "etcd has two members and loses its quorum without either: add a third, or remove one");
    Ok(())
}

/// It never returns.
async fn keep_turn(client: Client, lease: i64) {
    let mut etcd = client.raw();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        // The last renewal tells whether the turn has held.
        let _ = etcd.lease_keep_alive(lease).await;
    }
}

async fn take_turn(node: &ControlPlaneFacts) -> anyhow::Result<bool> {
    let survey = Survey::new(node)?;
    // A member that is out of sync adds nothing to the quorum, and the new settings may be its cure.
    let Ok(mut local) = survey.ask_local().await else { return Ok(true) };
    let lease = call(local.client.raw().lease_grant(TURN_SECONDS, None)).await?.id();
    if local.client.commit(Change::default().if_unchanged(TURN, 0).put_leased(TURN, &(), lease)?).await?.is_none() {
        return Ok(false);
    }
    // A member that is silent takes longer to examine than a turn lasts.
    let keeping = keep_turn(local.client.clone(), lease);
    tokio::select! {
        () = survey.examine(&mut local.view) => {}
        () = keeping => {}
    }
    Ok(local.view.can_spare(local.view.seen_by) && call(local.client.raw().lease_keep_alive(lease)).await.is_ok())
}

/// Has the members take up new settings one at a time, and only while the others keep the quorum.
pub async fn may_run(store: &Store, node: &ControlPlaneFacts, program: &Program) -> anyhow::Result<bool> {
    let wanted = program.fingerprint();
    let is_restart = std::fs::read_to_string(STARTED).is_ok_and(|started| started != wanted);
    if is_restart && has_peers(store)? {
        match take_turn(node).await {
            // A full database takes no lease, and a larger quota is a new setting.
            Err(error) if error.to_string().contains("database space exceeded") => {}
            Ok(true) => {}
            refused => return refused.context("taking a turn to restart"),
        }
    }
    corten_node::fs::ensure(Path::new(STARTED), wanted.as_bytes(), 0o600, None)?;
    Ok(true)
}

/// Whether this node's etcd runs, and has no quorum because too many of the others do not.
pub async fn quorum_is_lost_elsewhere(store: &Store) -> bool {
    let (Ok(node), Ok(known)) = (ControlPlaneFacts::gather(store), Acquaintances::load()) else { return false };
    let Some(survey) = Survey::new(&node).ok().filter(|_| !known.peers.is_empty()) else { return false };
    let (own, others) = tokio::join!(survey.ask_local(), join_all(known.peers.iter().map(|peer| survey.ask(*peer))));
    is_lost_elsewhere(own.err(), &others.into_iter().map(Result::err).collect::<Vec<_>>())
}

fn is_lost_elsewhere(own: Option<Silence>, others: &[Option<Silence>]) -> bool {
    let (running, members) = (others.iter().filter(|it| **it == Some(Silence::NoQuorum)).count() + 1, others.len() + 1);
    own == Some(Silence::NoQuorum) && !others.contains(&None) && running <= members / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_two_voters_are_refused() {
        assert!(check_count(1).is_ok() && check_count(2).is_err() && check_count(3).is_ok());
    }

    #[tokio::test]
    async fn a_node_without_kubernetes_passes() {
        check_quorum(&Store::default()).await.unwrap();
    }

    #[test]
    fn only_the_absence_of_others_excuses_a_running_member() {
        let [lonely, closed, gone] = [Silence::NoQuorum, Silence::Closed, Silence::Unreachable].map(Some);
        assert!(is_lost_elsewhere(lonely, &[gone, closed]));
        assert!(is_lost_elsewhere(lonely, &[lonely, gone, gone, gone]));
        assert!(!is_lost_elsewhere(closed, &[gone, gone]), "our etcd does not run");
        assert!(!is_lost_elsewhere(lonely, &[lonely, gone]), "the two could make a quorum");
        assert!(!is_lost_elsewhere(lonely, &[None, gone, gone, gone]), "the others have one");
        assert!(!is_lost_elsewhere(lonely, &[]));
    }
}
