//! Giving back the space that compaction frees. A member serves nothing meanwhile, so they go one at a time.

use std::time::Duration;

use anyhow::{Context, ensure};
use etcd_client::{CompactionOptions, StatusResponse};

use super::admin::Cluster;
use super::client::{Client, call, etcd_says, within};
use super::view::Health;
use super::{Leadership, SERVICE};
use crate::facts::ControlPlaneFacts;
use crate::lifecycle::PowerOperation;
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::is_ready;

const DEFAULT_QUOTA: i64 = 2 << 30;
const FINISH_WITHIN: Duration = Duration::from_mins(10);
const BETWEEN_MEMBERS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Space {
    size: i64,
    in_use: i64,
    leads: bool,
}

impl Space {
    fn of(status: &StatusResponse) -> Self {
        let leads = status.header().is_some_and(|header| header.member_id() == status.leader());
        Self { size: status.db_size(), in_use: status.raft_used_db_size(), leads }
    }

    fn is_nearly_full(self, quota: i64) -> bool {
        self.size >= quota / 5 * 4
    }

    /// etcd reuses free pages, so a little slack is not worth a pause.
    fn is_worth_it(self, quota: i64) -> bool {
        let free = self.size - self.in_use;
        free >= quota / 16 && (free >= self.size / 2 || self.is_nearly_full(quota))
    }
}

/// The leader goes last.
fn choose(members: &[Space], quota: i64) -> Option<usize> {
    (0..members.len()).filter(|index| members[*index].is_worth_it(quota)).min_by_key(|index| members[*index].leads)
}

pub async fn defragment(client: &Client) -> anyhow::Result<()> {
    let status = call(client.raw().status()).await?;
    // The API server is the one compactor, but it begins with a write, which a full database refuses.
    if let Some(header) = status.header().filter(|_| status.errors().iter().any(|error| error.contains("NOSPACE"))) {
        let options = Some(CompactionOptions::new().with_physical());
        // It fails if there is nothing left to compact.
        let _ = tokio::time::timeout(FINISH_WITHIN, client.raw().compact(header.revision(), options)).await;
    }
    within(FINISH_WITHIN, async { client.raw().defragment().await.map(drop).map_err(etcd_says) }).await
}

/// Tells whether there was a member to defragment.
async fn defragment_one(cluster: &Cluster, quota: i64) -> anyhow::Result<bool> {
    if cluster.view.members.iter().any(|member| member.health != Health::InSync) {
        return Ok(false);
    }
    let (mut clients, mut spaces) = (Vec::new(), Vec::new());
    for member in &cluster.view.members {
        let client = cluster.survey.ask_member(member).await?.client;
        spaces.push(Space::of(&call(client.raw().status()).await?));
        clients.push(client);
    }
    let Some(index) = choose(&spaces, quota) else { return Ok(false) };
    let member = &cluster.view.members[index];
    if clients.len() > 1 {
        cluster.unseat(member).await?;
    }
    defragment(&clients[index]).await.with_context(|| format!("defragmenting {member}"))?;
    tracing::info!("defragmented the etcd member {member}");
    Ok(true)
}

/// It has no inputs: once a minute is often enough, and keeps it out of the boot.
pub struct Defragmenter;

impl Controller for Defragmenter {
    const NAME: &'static str = "etcd-space";

    fn wire(_: &Wiring) {}

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let is_up = is_ready(pass, SERVICE) && PowerOperation::current(pass).is_none();
        let Some(node) = ControlPlaneFacts::gather(pass).ok().filter(|_| is_up) else { return Ok(()) };
        let quota = node.control_plane.etcd.extra_args.get("quota-backend-bytes").and_then(|it| it.parse().ok());
        let quota = quota.filter(|quota| *quota > 0).unwrap_or(DEFAULT_QUOTA);
        // Not cancelled when the term ends, as etcd would go on regardless. The next leader finds that member busy.
        if Leadership::held(pass).is_some() && defragment_one(&Cluster::examine(pass).await?, quota).await? {
            pass.recheck_in(BETWEEN_MEMBERS);
            return Ok(());
        }
        let status = call(Client::local(pass).await?.raw().status()).await?;
        let alarms: Vec<_> = status.errors().iter().filter(|error| error.contains("alarm:")).cloned().collect();
        ensure!(alarms.is_empty(), "etcd takes no writes ({}): see `osctl etcd alarm --help`", alarms.join(", "));
        ensure!(
            !Space::of(&status).is_nearly_full(quota),
            "etcd has used over 80% of its {} MiB: delete objects, or raise quota-backend-bytes in \
             cluster.etcd.extraArgs",
            quota >> 20
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_much_free_space_is_worth_it_and_the_leader_goes_last() {
        let space = |size: i64, in_use: i64, leads| Space { size: size << 20, in_use: in_use << 20, leads };
        let chosen = |members: &[Space]| choose(members, DEFAULT_QUOTA);
        assert_eq!(chosen(&[space(100, 1, false), space(1000, 600, false), space(1900, 1850, false)]), None);
        assert_eq!(chosen(&[space(1900, 1700, false)]), Some(0));
        assert_eq!(chosen(&[space(400, 100, true), space(110, 100, false), space(400, 100, false)]), Some(2));
        assert_eq!(chosen(&[space(400, 100, true), space(110, 100, false)]), Some(0));
    }
}
