//! Elections among the control planes. The winner holds a key under a short lease.

use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::SERVICE;
use super::client::{Client, call, within};
use super::records::Change;
use crate::lifecycle::PowerOperation;
use crate::runtime::{Definition, Resource, Store};
use crate::services::{ServiceStatus, is_ready};

const LEADER_LEASE_SECONDS: u16 = 5;
const RETRY_AFTER: Duration = Duration::from_millis(250);
const RESIGN_WITHIN: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Holder {
    member: u64,
}

enum Renewal {
    Until(Instant),
    Unanswered,
    LeaseIsGone,
}

async fn renew(client: Client, lease: i64, length: Duration) -> Renewal {
    let (mut etcd, asked) = (client.raw(), Instant::now());
    let answer = timeout(length, etcd.lease_keep_alive(lease)).await;
    match answer {
        Ok(Ok(_)) => Renewal::Until(asked + length),
        Ok(Err(etcd_client::Error::LeaseKeepAliveError(_))) => Renewal::LeaseIsGone,
        _ => Renewal::Unanswered,
    }
}

/// An election that this node has won. If it is dropped, the others wait for its lease to end.
pub struct Term {
    client: Client,
    lease: i64,
    length: Duration,
    /// By our clock, and so no later than etcd's.
    ends: Instant,
    revision: i64,
    /// They overlap: one that etcd passed on to a dead leader hangs, and one to a busy member is only late.
    renewals: JoinSet<Renewal>,
    next_renewal: Instant,
}

impl Term {
    /// Returns when this node holds the key, however long that takes. etcd's shortest lease is 2 s.
    pub async fn win(store: &Store, key: &str, lease_seconds: u16) -> Self {
        loop {
            store.wait_for::<ServiceStatus, _>(|store| is_ready(store, SERVICE).then_some(())).await;
            match Self::campaign(store, key, lease_seconds).await {
                Ok(term) => return term,
                // The etcd service and its conditions say what is wrong.
                Err(_) => sleep(RETRY_AFTER * 2).await,
            }
        }
    }

    async fn campaign(store: &Store, key: &str, lease_seconds: u16) -> anyhow::Result<Self> {
        let (client, length) = (Client::local(store).await?, Duration::from_secs(lease_seconds.into()));
        let member = call(client.raw().status()).await?.header().context("etcd sent no header")?.member_id();
        let mut watch = client.watch(key).await?;
        loop {
            let attempt = async {
                let revision = match client.get::<Holder>(key).await? {
                    None => 0,
                    // Left by an earlier boot or an earlier machined, so nobody acts on it.
                    Some(held) if held.value.member == member => held.revision,
                    Some(_) => return Ok(None),
                };
                let ends = Instant::now() + length;
                let lease = call(client.raw().lease_grant(lease_seconds.into(), None)).await?.id();
                let claim = Change::default().if_unchanged(key, revision).put_leased(key, &Holder { member }, lease)?;
                let won = client.commit(claim).await?;
                Ok(won.map(|revision| Self {
                    client: client.clone(),
                    lease,
                    length,
                    ends,
                    revision,
                    renewals: JoinSet::new(),
                    next_renewal: Instant::now(),
                }))
            };
            match within(length, attempt).await? {
                Some(term) => return Ok(term),
                None => watch.changed().await?,
            }
        }
    }

    /// Renews the lease, and returns when it is lost: before another node can win. It is safe to cancel.
    pub async fn hold(&mut self) {
        while Instant::now() < self.ends {
            if Instant::now() >= self.next_renewal {
                self.renewals.spawn(renew(self.client.clone(), self.lease, self.length));
                self.next_renewal = Instant::now() + self.length / 4;
            }
            let due = self.ends.min(self.next_renewal);
            // Cancel safety: the renewals belong to the term, and go on.
            let renewal = tokio::select! {
                biased;
                Some(renewal) = self.renewals.join_next() => renewal.unwrap_or(Renewal::Unanswered),
                () = sleep_until(due) => continue,
            };
            match renewal {
                Renewal::Until(ends) => self.ends = self.ends.max(ends),
                Renewal::Unanswered => self.next_renewal = self.next_renewal.min(Instant::now() + RETRY_AFTER),
                Renewal::LeaseIsGone => return,
            }
        }
    }

    /// Until the lease ends, unless it is renewed.
    pub fn remaining(&self) -> Duration {
        self.ends.saturating_duration_since(Instant::now())
    }

    /// Lets another node win at once.
    pub async fn resign(self) {
        // Failing that, the lease ends by itself.
        let _ = timeout(RESIGN_WITHIN, self.client.raw().lease_revoke(self.lease)).await;
    }
}

/// Exists on the one control plane that does the cluster's chores. [`Change::as_leader`] guards its writes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Leadership {
    /// Of the leader's key. It differs in each term.
    pub revision: i64,
}

impl Resource for Leadership {
    const DEFINITION: Definition =
        Definition::new("etcd", "Leaderships.etcd.corten.dev", "Leadership").columns(&[("Revision", "{.revision}")]);
}

impl Leadership {
    const ID: &str = "local";
    pub(super) const KEY: &str = "leader";

    pub fn held(store: &Store) -> Option<std::sync::Arc<Self>> {
        store.get(Self::ID)
    }

    /// Does the work, but drops it when this term ends.
    pub async fn during<T>(&self, store: &Store, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let ended = store.wait_for::<Self, _>(|store| (Self::held(store).as_deref() != Some(self)).then_some(()));
        tokio::select! {
            biased;
            () = ended => anyhow::bail!("this node is no longer the leader"),
            outcome = work => outcome,
        }
    }
}

/// Stands for leader until the node goes down.
pub(super) async fn stand(store: Store) {
    let going_down = || store.wait_for::<PowerOperation, _>(PowerOperation::current);
    loop {
        // Cancel safety: a key that was claimed just now goes with its lease.
        let mut term = tokio::select! {
            biased;
            _ = going_down() => return,
            term = Term::win(&store, Leadership::KEY, LEADER_LEASE_SECONDS) => term,
        };
        store.put(Leadership::ID, Leadership { revision: term.revision });
        tokio::select! {
            _ = going_down() => {}
            () = term.hold() => tracing::info!("this node is no longer the leader"),
        }
        store.remove::<Leadership>(Leadership::ID);
        term.resign().await;
    }
}
