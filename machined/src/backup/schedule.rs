//! Every control plane saves a snapshot at each interval, and the leader sends its own to S3.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use corten_config::policy::{self as settings, S3};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::bucket::Bucket;
use super::retention::{Name, next_in};
use super::{Backup, local};
use crate::etcd::{self, Change, Client, Leadership};
use crate::lifecycle::PowerOperation;
use crate::policy::{self, Policy};
use crate::runtime::{Condition, Controller, Pass, Store, Wiring};
use crate::services::{ServiceStatus, is_ready};

/// How long a node has after it starts, and after a failure, unless the interval is shorter.
const GRACE: Duration = Duration::from_mins(5);
/// A recovery deletes it, so that a copy of a cluster never prunes the backups of the original.
pub(super) const LINEAGE_KEY: &str = "backup/lineage";
const UPLOAD_KEY: &str = "backup/last-upload";

#[derive(Serialize, Deserialize)]
struct LastUpload {
    seconds: i64,
    destination: String,
}

fn destination(s3: &S3) -> String {
    format!("{} {}/{}", s3.endpoint, s3.bucket, s3.prefix)
}

async fn last_upload(client: &Client, s3: &S3) -> anyhow::Result<Option<Name>> {
    let last = client.get::<LastUpload>(UPLOAD_KEY).await?.map(|record| record.value);
    Ok(last.filter(|last| last.destination == destination(s3)).map(|last| Name(last.seconds)))
}

async fn lineage(client: &Client) -> anyhow::Result<String> {
    let fresh = hex::encode(corten_pki::random_bytes::<4>()?);
    client.commit(Change::default().if_unchanged(LINEAGE_KEY, 0).put(LINEAGE_KEY, &fresh)?).await?;
    Ok(client.get(LINEAGE_KEY).await?.context("the cluster's lineage is missing")?.value)
}

async fn upload(store: &Store, client: &Client, s3: &S3, name: Name) -> anyhow::Result<Backup> {
    let (lineage, store, settings) = (lineage(client).await?, store.clone(), s3.clone());
    let send = move || {
        let bucket = Arc::new(Bucket::open(&store, &settings)?);
        // A refusal is easier to read here, since a server that refuses an upload may just hang up.
        let listed = bucket.list()?;
        let object = bucket.upload(name, &lineage, File::open(local::path(name))?)?;
        anyhow::Ok((bucket.prune(&listed, &object), Backup::in_s3(&bucket, object)))
    };
    let (pruned, backup) = spawn_blocking(send).await??;
    tracing::info!("sent a backup to {}", backup.location);
    // Credentials that cannot delete are a sound choice, so this fails no backup.
    if let Err(error) = pruned {
        tracing::warn!("old backups stay in S3: {error:#}");
    }
    client.put(UPLOAD_KEY, &LastUpload { seconds: name.0, destination: destination(s3) }).await?;
    Ok(backup)
}

/// The copies that it made.
pub async fn take_now(store: &Store) -> anyhow::Result<Vec<Backup>> {
    let settings = policy::parse(&policy::read(store).await?.text)?.backup;
    let name = local::take(store, settings.keep).await?;
    let mut copies = vec![Backup::on_node(name, local::path(name).metadata()?.len())];
    if let Some(s3) = &settings.s3 {
        let sent = async { upload(store, &Client::local(store).await?, s3, name).await }.await;
        copies.push(sent.with_context(|| format!("the backup {name} is on the node, but not in S3"))?);
    }
    Ok(copies)
}

/// For `health`, which passes all the same.
pub async fn off_site_warning(store: &Store) -> Option<String> {
    const NONE: &str = "no backup of etcd is off the control planes";
    let policy = store.get::<Policy>(Policy::ID)?;
    if let Some(condition) = store.get::<Condition>(Scheduler::NAME).filter(|condition| !condition.reason.is_empty()) {
        return Some(format!("this node waits for {}", condition.reason));
    }
    let settings = &policy.0.backup;
    let Some(s3) = &settings.s3 else {
        return Some(format!("{NONE}: give the policy a bucket (`osctl policy --help`)"));
    };
    let hint = if settings.enabled { "`osctl etcd backup now` tries one" } else { "the policy turns backups off" };
    match async { last_upload(&Client::local(store).await?, s3).await }.await {
        Err(error) => Some(format!("it is not known whether a backup of etcd is off the control planes: {error:#}")),
        Ok(None) => Some(format!("{NONE} yet: {hint}")),
        Ok(Some(name)) if name.age(Name::now()).is_some_and(|age| age < settings.interval * 2 + GRACE) => None,
        Ok(Some(name)) => Some(format!("{NONE} since {name}: {hint}")),
    }
}

struct Failure {
    at: Instant,
    under: Arc<Policy>,
    reason: String,
}

#[derive(Default)]
pub struct Scheduler {
    etcd_first_ready: Option<Instant>,
    /// So that not every pass tries work of this size again.
    failed_upload: Option<Failure>,
}

impl Scheduler {
    async fn send(&mut self, pass: &mut Pass, policy: &Arc<Policy>, s3: &S3) -> anyhow::Result<()> {
        let now = Name::now();
        let Some(newest) = local::list()?.into_iter().map(|(name, _)| name).max_by_key(|name| name.freshness(now))
        else {
            return Ok(());
        };
        let client = Client::local(pass).await?;
        if last_upload(&client, s3).await?.is_some_and(|last| last.freshness(now) >= newest.freshness(now)) {
            return Ok(());
        }
        let pause = GRACE.min(policy.0.backup.interval);
        if let Some(failure) = self.failed_upload.as_ref().filter(|it| it.under == *policy && it.at.elapsed() < pause) {
            return Err(anyhow!("{}", failure.reason));
        }
        upload(pass, &client, s3, newest).await.map(drop).inspect_err(|error| {
            self.failed_upload =
                Some(Failure { at: Instant::now(), under: policy.clone(), reason: format!("{error:#}") });
        })
    }
}

async fn take_if_due(pass: &mut Pass, settings: &settings::Backup) -> anyhow::Result<()> {
    let due_in = next_in(local::list()?.into_iter().map(|(name, _)| name), settings.interval, Name::now());
    if due_in.is_zero() {
        // A member that is cut off would pass its old data for new.
        etcd::call(Client::local(pass).await?.raw().get("health", None)).await?;
        local::take(pass, settings.keep).await?;
    }
    pass.recheck_in(if due_in.is_zero() { settings.interval } else { due_in });
    Ok(())
}

impl Controller for Scheduler {
    const NAME: &'static str = "etcd-backup";

    fn wire(wiring: &Wiring) {
        wiring.input::<Policy>().input::<ServiceStatus>().input::<Leadership>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if !is_ready(pass, etcd::SERVICE) || PowerOperation::current(pass).is_some() {
            return Ok(());
        }
        let up_for = self.etcd_first_ready.get_or_insert_with(Instant::now).elapsed();
        let Some(policy) = pass.get::<Policy>(Policy::ID).filter(|policy| policy.0.backup.enabled) else {
            return Ok(());
        };
        let settings = &policy.0.backup;
        if let Some(left) = GRACE.min(settings.interval).checked_sub(up_for) {
            pass.recheck_in(left);
            return Ok(());
        }
        let work = async {
            take_if_due(pass, settings).await?;
            match &settings.s3 {
                Some(s3) if Leadership::held(pass).is_some() => self.send(pass, &policy, s3).await,
                _ => Ok(()),
            }
        };
        // A failing condition would make the node unhealthy, and a bucket's outage must not hold up an upgrade.
        if let Err(error) = work.await {
            let reason = format!("another try at a backup: {error:#}");
            if pass.get::<Condition>(Self::NAME).is_none_or(|last| last.reason != reason) {
                tracing::warn!("waiting for {reason}");
            }
            pass.waiting(reason);
            pass.recheck_in(settings.interval);
        }
        Ok(())
    }
}
