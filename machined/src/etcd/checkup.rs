//! What `health` asks of etcd.

use std::collections::BTreeSet;

use anyhow::{anyhow, ensure};
use futures_util::future::join_all;

use super::client::call;
use super::survey::Survey;
use super::view::{Member, View};
use crate::facts::ControlPlaneFacts;
use crate::runtime::Store;

async fn check(survey: &Survey, view: &View, member: &Member) -> anyhow::Result<()> {
    ensure!(!member.is_learner, "it is a learner that has not caught up yet");
    let sighting = survey.ask_member(member).await.map_err(|silence| anyhow!("its node {silence}"))?;
    let ids = |view: &View| BTreeSet::from_iter(view.members.iter().map(|member| member.id.0));
    ensure!(ids(&sighting.view) == ids(view), "it knows other members than this node's etcd does");
    let status = call(sighting.client.raw().status()).await?;
    ensure!(status.errors().is_empty(), "{}", status.errors().join(", "));
    Ok(())
}

/// Empty if the members are the control planes, all vote, all are healthy, and all know the same members.
pub async fn faults(store: &Store, node: &ControlPlaneFacts) -> anyhow::Result<Vec<String>> {
    let survey = Survey::new(node)?;
    let view = survey.ask_local().await.map_err(|silence| anyhow!("this node {silence}"))?.view;
    let mut control_planes = store.list::<crate::cluster::Member>();
    control_planes.retain(|(name, other)| other.is_control_plane() && *name != node.name);
    let mut faults = Vec::new();
    let outcomes = join_all(view.members.iter().map(|member| check(&survey, &view, member))).await;
    for (member, outcome) in view.members.iter().zip(outcomes) {
        // A member keeps the name that it joined under, which its node may since have changed.
        let owner = control_planes.iter().position(|(name, other)| {
            *name == member.name || member.address().is_some_and(|address| other.addresses.contains(&address))
        });
        if owner.map(|index| control_planes.swap_remove(index)).is_none() && member.id != view.seen_by {
            faults.push(format!("{member}: no control plane is known to run it; if its node is gone, `osctl etcd remove-member` removes it"));
        }
        faults.extend(outcome.err().map(|error| format!("{member}: {error:#}")));
    }
    faults.extend(control_planes.iter().map(|(name, _)| format!("{name}: it is no member of etcd yet")));
    Ok(faults)
}
