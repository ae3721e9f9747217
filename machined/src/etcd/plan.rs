//! The next step that brings this node into the cluster, or keeps it there. No I/O.
//!
//! Each node plans only for itself, makes one change, and looks again.

use std::net::IpAddr;
use std::time::Duration;

use super::membership::{Ids, Membership};
use super::service::peer_url;
use super::view::{Announcement, Health, Id, Member, View};

/// etcd takes one learner at a time, so one that gets nowhere must yield.
const PATIENCE_WITH_DEAD_LEARNER: Duration = Duration::from_secs(60);
const PATIENCE_WITH_RUNNING_LEARNER: Duration = Duration::from_mins(15);

pub struct Own<'a> {
    pub name: &'a str,
    /// Those that it may advertise, best first.
    pub addresses: &'a [IpAddr],
    pub membership: Option<&'a Membership>,
    /// The member that it was before it lost its data.
    pub former_id: Option<Id>,
    pub has_log: bool,
    /// Whether Kubernetes' controllers may still be running here without an election.
    pub acts_alone: bool,
    /// For how long it has seen the same learner.
    pub learner_seen_for: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Nothing,
    Wait(String),
    /// Only a person can sort it out.
    Report(String),
    Remove(Id),
    AddLearner(IpAddr),
    Promote(Id),
    Move(Id, IpAddr),
    Record(Membership),
    Announce(Announcement),
    /// Its data is of no use any more, and it joins anew.
    StartOver,
    /// Somebody removed it, and that stands.
    StayOut,
}

pub fn next(own: &Own, view: &View) -> Step {
    let Some(&best) = own.addresses.first() else {
        return Step::Wait("an address that cluster.etcd.advertisedSubnets and listenSubnets allow".to_owned());
    };
    match own.membership {
        None => join(own, best, view),
        Some(membership) => stay(own, membership, best, view),
    }
}

fn as_learner(own: &Own, address: IpAddr, id: Id, view: &View) -> Membership {
    // etcd matches the others by URL. Their names can be empty, or the same.
    let label = |member: &Member| if member.id == id { own.name.to_owned() } else { member.id.to_string() };
    let members: Vec<_> = view.members.iter().map(|member| format!("{}={}", label(member), member.peer_url)).collect();
    Membership {
        ids: Some(Ids { cluster: view.cluster, member: id }),
        initial_cluster: Some(members.join(",")),
        is_learner: true,
        elects: true,
        restored_at: view.announcement.restored_at,
        ..Membership::new(own.name, address)
    }
}

fn join(own: &Own, address: IpAddr, view: &View) -> Step {
    let is_former = |member: &Member| Some(member.id) == own.former_id;
    let is_here = |member: &Member| member.peer_url == peer_url(address);
    // One that was ours may have taken some of the log before it had a name.
    if let Some(added) = view.members.iter().find(|it| is_here(it) && it.name.is_empty() && !is_former(it)) {
        return Step::Record(as_learner(own, address, added.id, view));
    }
    if let Some(stale) = view.members.iter().find(|it| is_here(it) || is_former(it) || it.name == own.name) {
        if stale.health != Health::Down {
            return Step::Report(format!(
                "the running member {stale} has this node's name or address: give this node a hostname and an \
                 address of its own"
            ));
        }
        return view
            .check_removal(stale)
            .map_or_else(|why| Step::Wait(format!("etcd: {why}")), |()| Step::Remove(stale.id));
    }
    if let Some(learner) = view.members.iter().find(|member| member.is_learner) {
        let patience =
            if learner.health == Health::Down { PATIENCE_WITH_DEAD_LEARNER } else { PATIENCE_WITH_RUNNING_LEARNER };
        return if own.learner_seen_for < patience {
            Step::Wait(format!("{learner} to finish joining"))
        } else {
            Step::Remove(learner.id)
        };
    }
    match view.members.iter().find(|member| member.health != Health::InSync) {
        Some(ailing) => Step::Wait(format!("{ailing} to be healthy, or removed with `osctl etcd remove-member`")),
        None => Step::AddLearner(address),
    }
}

fn stay(own: &Own, membership: &Membership, best: IpAddr, view: &View) -> Step {
    // Without ids, a node asks only its own member.
    let ids = membership.ids.unwrap_or(Ids { cluster: view.cluster, member: view.seen_by });
    let announced = &view.announcement;
    if ids.cluster != view.cluster {
        // A cluster that was bootstrapped by mistake must not cost this node its data.
        return if membership.is_learner || announced.restored_at > membership.restored_at {
            Step::StartOver
        } else {
            Step::Report(
                "another control plane was bootstrapped anew, and this node has the data of an earlier cluster. \
                 Erase EPHEMERAL on whichever holds the data that you do not want"
                    .to_owned(),
            )
        };
    }
    let Some(member) = view.member(ids.member) else {
        return if membership.is_learner { Step::StartOver } else { Step::StayOut };
    };

    // An address that others rely on is kept for as long as the node has it.
    let is_kept = view.members.len() > 1 && own.addresses.contains(&membership.peer_address);
    let address = if is_kept { membership.peer_address } else { best };
    if address != membership.peer_address && member.peer_url != peer_url(address) {
        return Step::Move(member.id, address);
    }
    let current = Membership {
        peer_address: address,
        ids: Some(ids),
        is_learner: member.is_learner || (membership.is_learner && !own.has_log),
        elects: membership.elects || view.members.len() > 1,
        restored_at: membership.restored_at.max(announced.restored_at),
        ..membership.clone()
    };
    let current = if current.is_learner && !own.has_log { as_learner(own, address, member.id, view) } else { current };
    if current != *membership {
        return Step::Record(current);
    }

    let has_elections = announced.elections_in == Some(view.cluster);
    match (member.is_learner, has_elections) {
        (true, _) if member.name.is_empty() => Step::Wait("etcd to start as a learner".to_owned()),
        // As a voter it would serve an API server, and so start a second set of controllers.
        (true, false) => {
            Step::Wait("the first control plane to turn on elections; it must run this release".to_owned())
        }
        (true, true) => Step::Promote(member.id),
        _ if membership.restored_at != announced.restored_at => {
            Step::Announce(Announcement { restored_at: membership.restored_at, ..announced.clone() })
        }
        (false, false) if membership.elects && own.acts_alone => {
            Step::Wait("Kubernetes' controllers to restart with elections".to_owned())
        }
        (false, false) if membership.elects => {
            Step::Announce(Announcement { elections_in: Some(view.cluster), ..announced.clone() })
        }
        (false, _) => Step::Nothing,
    }
}
