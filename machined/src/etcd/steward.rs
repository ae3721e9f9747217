//! The controller that takes the steps which [`super::plan`] decides on.

use std::time::{Duration, Instant};

use etcd_client::MemberAddOptions;
use futures_util::future::join_all;

use super::SERVICE;
use super::client::{Client, call, within};
use super::data::{self, Fate, Interruption, Pause};
use super::membership::{Acquaintances, Membership, has_log};
use super::plan::{self, Own, Step};
use super::service::{advertisable, peer_url};
use super::survey::{Misses, Sighting, Silence, Survey};
use super::view::{Announcement, Id, View};
use crate::containers::Component;
use crate::facts::ControlPlaneFacts;
use crate::lifecycle::PowerOperation;
use crate::runtime::{Controller, Pass, Store, Waker, Wiring};
use crate::services::{ServiceSpec, ServiceStatus, is_ready};
use crate::task::OwnedTask;

const WATCHED: &str = "etcd/";
/// Raft drops a change that meets another, and etcd never answers that call.
const CHANGE_WITHIN: Duration = Duration::from_secs(3);
const SHORTEST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

/// etcd has no watch for its members, so whoever changes them tells the others.
pub(super) async fn tell_members(client: &Client) {
    // Otherwise they see it at their next resync.
    let _ = client.put(&format!("{WATCHED}changed"), &()).await;
}

async fn wake_on_news(store: Store, waker: Waker) {
    loop {
        store.wait_for::<ServiceStatus, _>(|store| is_ready(store, SERVICE).then_some(())).await;
        if let Ok(mut watch) = async { Client::local(&store).await?.watch(WATCHED).await }.await {
            waker.wake();
            while watch.changed().await.is_ok() {
                waker.wake();
            }
        }
        waker.wake();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Whether a controller runs, or is about to, with other arguments than its spec has now.
fn controllers_lag(store: &Store) -> bool {
    [Component::ControllerManager, Component::Scheduler].map(Component::name).iter().any(|name| {
        let Some(pid) = store.get::<ServiceStatus>(name).and_then(|status| status.pid) else { return false };
        let running = procfs::process::Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default();
        match store.get::<ServiceSpec>(name).as_deref() {
            Some(ServiceSpec::Running(service)) => !running.ends_with(&service.program.args),
            _ => true,
        }
    })
}

#[derive(Default)]
pub struct Steward {
    watch: Option<OwnedTask>,
    waiting_since: Option<Instant>,
    learner: Option<(Id, Instant)>,
    /// Whether the last pass already had elections on record. The components' specs follow within that time.
    elected_before: bool,
}

impl Steward {
    fn retry_soon(&mut self, pass: &mut Pass) {
        let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        pass.recheck_in((waited / 16).clamp(SHORTEST_RETRY, LONGEST_RETRY));
    }

    fn learner_seen_for(&mut self, view: &View) -> Duration {
        let since = |id| self.learner.filter(|(seen, _)| *seen == id).map_or_else(Instant::now, |(_, since)| since);
        self.learner = view.members.iter().find(|member| member.is_learner).map(|it| (it.id, since(it.id)));
        self.learner.map(|(_, since)| since.elapsed()).unwrap_or_default()
    }

    fn report_misses(&mut self, pass: &mut Pass, is_member: bool, misses: &Misses) {
        match misses.0.iter().find(|(_, silence)| *silence == Silence::Foreign) {
            Some((address, silence)) if !is_member => pass.failed(address, *silence),
            _ if is_member => pass.waiting(format!("etcd to have a quorum ({misses})")),
            _ => pass.waiting(format!("a cluster to join, or `osctl bootstrap` ({misses})")),
        }
        self.retry_soon(pass);
    }
}

async fn sight(
    store: &Store,
    survey: &Survey,
    membership: Option<&Membership>,
    known: &Acquaintances,
) -> Result<Sighting, Misses> {
    let is_alone = membership.is_some_and(|it| it.ids.is_none() || (known.peers.is_empty() && !it.elects));
    match membership {
        Some(_) if is_alone && !is_ready(store, SERVICE) => Err(Misses::default()),
        Some(_) if is_alone => survey.ask_local().await.map_err(|_| Misses::default()),
        Some(member) if !member.is_learner && is_ready(store, SERVICE) => survey.find(store, known).await,
        _ => survey.find_elsewhere(store, known).await,
    }
}

fn remember(known: &Acquaintances, own_id: Option<Id>, view: &View) -> anyhow::Result<()> {
    let others = view.members.iter().filter(|member| Some(member.id) != own_id);
    let current = Acquaintances { peers: others.filter_map(|member| member.address()).collect(), own_id };
    if current == *known { Ok(()) } else { current.save() }
}

async fn change_cluster(client: &Client, step: &Step) -> anyhow::Result<()> {
    let mut raw = client.raw();
    match step {
        Step::Remove(id) => drop(call(raw.member_remove(id.0)).await?),
        Step::Promote(id) => drop(call(raw.member_promote(id.0)).await?),
        Step::Move(id, address) => drop(call(raw.member_update(id.0, [peer_url(*address)])).await?),
        Step::AddLearner(address) => {
            call(raw.member_add([peer_url(*address)], Some(MemberAddOptions::new().with_is_learner()))).await?;
        }
        Step::Announce(announcement) => return client.put(Announcement::KEY, announcement).await,
        _ => return Ok(()),
    }
    tell_members(client).await;
    Ok(())
}

/// Two clusters with one set of keys would each take writes, and nothing else would show it.
async fn report_rivals(pass: &mut Pass, survey: &Survey, view: &View) {
    let others = view.members.iter().filter(|member| member.id != view.seen_by).filter_map(|member| member.address());
    for (address, answer) in join_all(others.map(async |address| (address, survey.ask(address).await))).await {
        if answer.is_ok_and(|other| other.view.cluster != view.cluster) {
            let fault = "it runs a cluster of its own. Erase EPHEMERAL on the nodes whose data you do not want";
            pass.failed(address, anyhow::anyhow!(fault));
        }
    }
}

impl Controller for Steward {
    const NAME: &'static str = "etcd-membership";

    fn wire(wiring: &Wiring) {
        ControlPlaneFacts::wire(wiring).input::<Interruption>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Ok(node) = ControlPlaneFacts::gather(pass) else { return Ok(()) };
        let store = Store::clone(pass);
        self.watch.get_or_insert_with(|| OwnedTask::spawn(wake_on_news(store.clone(), pass.waker())));
        if data::has_departed() {
            let _turn = data::lock().await;
            if data::has_departed() && data::folder().exists() {
                Pause::begin(&store).await?.clear(Fate::Delete).await?;
            }
            pass.waiting("`osctl etcd join`: this node has left the cluster, or was removed");
            self.retry_soon(pass);
            return Ok(());
        }

        let (membership, known, survey) = (Membership::load()?, Acquaintances::load()?, Survey::new(&node)?);
        let Sighting { client, mut view } = match sight(&store, &survey, membership.as_ref(), &known).await {
            Ok(sighting) => sighting,
            Err(misses) => {
                self.report_misses(pass, membership.is_some(), &misses);
                return Ok(());
            }
        };
        if membership.is_none() {
            survey.examine(&mut view).await;
        }
        let turn = data::lock().await;
        if PowerOperation::current(pass).is_some() {
            return Ok(());
        }
        if Membership::load()? != membership || data::has_departed() {
            pass.waker().wake();
            return Ok(());
        }

        let elects = membership.as_ref().is_some_and(|membership| membership.elects);
        let own = Own {
            name: &node.name,
            addresses: &advertisable(&node),
            membership: membership.as_ref(),
            former_id: known.own_id,
            has_log: has_log(),
            acts_alone: !std::mem::replace(&mut self.elected_before, elects) || controllers_lag(pass),
            learner_seen_for: self.learner_seen_for(&view),
        };
        let step = plan::next(&own, &view);
        match &step {
            Step::Record(recorded) => remember(&known, recorded.ids.map(|ids| ids.member), &view)?,
            Step::Report(_) => {}
            _ => remember(&known, known.own_id, &view)?,
        }
        match step {
            // Its own member is down, so no watch would tell this node that it has been removed.
            Step::Nothing
                if membership.as_ref().and_then(|it| it.ids).is_some_and(|ids| ids.member != view.seen_by) =>
            {
                pass.waiting("this node's etcd to be in sync with the others");
                self.retry_soon(pass);
                return Ok(());
            }
            Step::Nothing => {
                drop(turn);
                self.waiting_since = None;
                report_rivals(pass, &survey, &view).await;
                return Ok(());
            }
            Step::Wait(reason) => {
                pass.waiting(reason);
                self.retry_soon(pass);
                return Ok(());
            }
            Step::Report(fault) => anyhow::bail!(fault),
            Step::Record(recorded) => {
                if membership.is_none() {
                    Pause::begin(&store).await?.clear(Fate::SetAside).await?;
                }
                recorded.save(&store)?;
            }
            Step::StartOver => {
                // A learner's copy of this very cluster must not replace what was set aside before it joined.
                let is_copy = membership.as_ref().and_then(|it| it.ids).is_some_and(|ids| ids.cluster == view.cluster);
                let fate = if is_copy { Fate::Delete } else { Fate::SetAside };
                Pause::begin(&store).await?.clear(fate).await?;
            }
            Step::StayOut => {
                tracing::warn!("this node was removed from etcd");
                data::set_departed(true)?;
            }
            // etcd refuses changes for a few seconds after each one, and a promotion until the learner has caught up.
            change => match within(CHANGE_WITHIN, change_cluster(&client, &change)).await {
                Ok(()) => tracing::info!("changed etcd's cluster: {change:?}"),
                Err(refusal) => {
                    pass.waiting(format!("the cluster to take a change ({refusal:#})"));
                    self.retry_soon(pass);
                    return Ok(());
                }
            },
        }
        self.waiting_since = None;
        pass.waker().wake();
        Ok(())
    }
}
