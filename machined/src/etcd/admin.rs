//! Changes to the members that a person asks for.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};

use super::client::{Client, call};
use super::data::{self, Fate, Pause};
use super::membership::{Acquaintances, Membership};
use super::steward::tell_members;
use super::survey::{Sighting, Survey};
use super::view::{Health, Id, Member, View};
use crate::facts::ControlPlaneFacts;
use crate::runtime::Store;

/// etcd refuses a removal until the members have been connected for five seconds.
const REFUSALS_LAST: Duration = Duration::from_secs(15);

/// The cluster that this node is a member of, with the health of each member.
pub(super) struct Cluster {
    pub survey: Survey,
    pub client: Client,
    pub view: View,
    pub own_id: Id,
}

impl Cluster {
    pub async fn examine(store: &Store) -> anyhow::Result<Self> {
        let node = ControlPlaneFacts::gather(store).ok().context("this node runs no etcd: ask a control plane")?;
        let membership = Membership::load()?.context("this node is no member of etcd: ask one that is")?;
        let survey = Survey::new(&node)?;
        let found = survey.find(store, &Acquaintances::load()?).await;
        let Sighting { client, mut view } = found.map_err(|misses| anyhow!("etcd has no quorum ({misses})"))?;
        ensure!(membership.ids.is_none_or(|ids| ids.cluster == view.cluster), "this node's cluster has no quorum");
        survey.examine(&mut view).await;
        Ok(Self { survey, client, own_id: membership.ids.map_or(view.seen_by, |ids| ids.member), view })
    }

    fn removable(&self, id: Id) -> anyhow::Result<&Member> {
        let member = self.view.member(id);
        let member = member.with_context(|| format!("etcd has no member {id}: `osctl etcd members` lists them"))?;
        self.view.check_removal(member).map_err(anyhow::Error::msg)?;
        Ok(member)
    }

    fn other_than(&self, id: Id) -> Option<&Member> {
        self.view.voters().find(|voter| voter.id != id && voter.health == Health::InSync)
    }

    /// Returns the new leader, if the member was the old one.
    pub async fn unseat(&self, member: &Member) -> anyhow::Result<Option<&Member>> {
        if call(self.client.raw().status()).await?.leader() != member.id.0 {
            return Ok(None);
        }
        let heir = self.other_than(member.id).context("no other healthy member could lead")?;
        call(self.survey.ask_member(member).await?.client.raw().move_leader(heir.id.0)).await?;
        Ok(Some(heir))
    }

    async fn remove(&self, id: Id) -> anyhow::Result<()> {
        let member = self.removable(id)?;
        self.unseat(member).await?;
        // A member that removes itself stops before it can answer.
        let client = self.survey.ask_member(self.other_than(id).context("no other member answers")?).await?.client;
        call(client.raw().member_remove(id.0)).await?;
        tracing::info!("removed the member {member} from etcd");
        tell_members(&client).await;
        Ok(())
    }

    async fn remove_patiently(mut self, store: &Store, id: Id) -> anyhow::Result<()> {
        let started = Instant::now();
        while let Err(refusal) = self.remove(id).await {
            if started.elapsed() > REFUSALS_LAST {
                return Err(refusal);
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
            self = Self::examine(store).await?;
            // It was only the answer that got lost.
            if self.view.member(id).is_none() {
                break;
            }
            self.removable(id)?;
        }
        Ok(())
    }
}

async fn depart(store: &Store, stay_out: bool) -> anyhow::Result<()> {
    let _turn = data::lock().await;
    let cluster = Cluster::examine(store).await?;
    let id = cluster.removable(cluster.own_id)?.id;
    let pause = Pause::begin(store).await?;
    // The others may have changed while the API server stopped.
    Cluster::examine(store).await?.remove_patiently(store, id).await?;
    data::set_departed(stay_out)?;
    pause.clear(Fate::Delete).await
}

/// Removes this node's member and its data. The node then stays out until [`rejoin`].
pub async fn leave(store: &Store) -> anyhow::Result<()> {
    depart(store, true).await
}

pub async fn rejoin(store: &Store) -> anyhow::Result<()> {
    let _turn = data::lock().await;
    ensure!(ControlPlaneFacts::gather(store).is_ok(), "this node runs no etcd");
    if data::has_departed() {
        Pause::begin(store).await?.clear(Fate::Delete).await?;
    }
    data::set_departed(false)
}

pub async fn remove_member(store: &Store, id: u64) -> anyhow::Result<()> {
    let cluster = Cluster::examine(store).await?;
    let member = cluster.removable(Id(id))?.clone();
    if member.id == cluster.own_id {
        return leave(store).await;
    }
    cluster.remove_patiently(store, member.id).await?;
    // A learner that never started has no name, and `osctl member remove` does the same.
    let _ = crate::cluster::forget(store, &member.name).await;
    Ok(())
}

/// Returns the name of the new leader, if this node's member was the old one.
pub async fn forfeit_leadership(store: &Store) -> anyhow::Result<Option<String>> {
    let status = call(Client::local(store).await?.raw().status()).await?;
    if status.header().is_none_or(|header| header.member_id() != status.leader()) {
        return Ok(None);
    }
    let cluster = Cluster::examine(store).await?;
    let own = cluster.view.member(cluster.own_id).context("this node is no member of etcd")?;
    Ok(cluster.unseat(own).await?.map(|heir| heir.name.clone()))
}

pub fn has_peers(store: &Store) -> anyhow::Result<bool> {
    Ok(Membership::is_active(store)? && !Acquaintances::load()?.peers.is_empty())
}

/// Spares the others an election when this node goes down.
pub async fn hand_over(store: &Store) -> anyhow::Result<()> {
    if has_peers(store)? { forfeit_leadership(store).await.map(drop) } else { Ok(()) }
}

/// Whether a reset has a cluster to leave. It fails if leaving would cost the others their quorum.
pub async fn must_leave(store: &Store) -> anyhow::Result<bool> {
    if !has_peers(store)? {
        return Ok(false);
    }
    let cluster = Cluster::examine(store).await?;
    let has_others = cluster.view.voters().any(|voter| voter.id != cluster.own_id);
    if has_others { cluster.removable(cluster.own_id).map(|_| true) } else { Ok(false) }
}

/// The node joins again if it comes back with its config.
pub async fn leave_for_reset(store: &Store) -> anyhow::Result<()> {
    if must_leave(store).await? { depart(store, false).await } else { Ok(()) }
}
