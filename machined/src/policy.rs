//! The cluster's policy. etcd holds it sealed, since it has credentials. Each control plane keeps a copy in STATE,
//! so that it can find the backups when etcd is gone.

use anyhow::{Context, anyhow, ensure};
use corten_config::policy::ClusterPolicy;
use serde::{Deserialize, Serialize, Serializer};

use crate::etcd::{self, Change, Client, Follower};
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::seal::Sealer;
use crate::services::{ServiceStatus, is_ready};
use crate::state_file;

const KEY: &str = "policy";
const FILE: &str = "cluster-policy.json";

#[derive(Serialize, Deserialize)]
struct Copy {
    text: String,
}

pub struct PolicyText {
    pub text: String,
    /// etcd could not be asked.
    pub is_copy: bool,
}

pub fn parse(text: &str) -> anyhow::Result<ClusterPolicy> {
    ClusterPolicy::parse(text.as_bytes()).map_err(|errors| anyhow!("the policy is not valid:\n{errors}"))
}

async fn stored(client: &Client, sealer: &Sealer) -> anyhow::Result<Option<String>> {
    let Some(record) = client.get::<String>(KEY).await? else { return Ok(None) };
    let text = sealer.open(&hex::decode(record.value)?);
    text.map(Some).context("the policy in etcd needs an `osctl policy apply`")
}

async fn put(client: &Client, sealer: &Sealer, text: &str) -> anyhow::Result<()> {
    client.put(KEY, &hex::encode(sealer.seal(text)?)).await
}

pub async fn read(store: &Store) -> anyhow::Result<PolicyText> {
    let (sealer, is_copy) = (Sealer::of_node(store)?, !is_ready(store, etcd::SERVICE));
    let text = match is_copy {
        true => state_file::load::<Copy>(FILE)?.map(|copy| copy.text),
        false => stored(&Client::local(store).await?, &sealer).await?,
    };
    Ok(PolicyText { text: text.unwrap_or_else(|| ClusterPolicy::DEFAULT_TEXT.to_owned()), is_copy })
}

/// `text` must be valid.
pub async fn apply(store: &Store, text: &str, for_recovery: bool) -> anyhow::Result<()> {
    let (sealer, is_up) = (Sealer::of_node(store)?, is_ready(store, etcd::SERVICE));
    if for_recovery {
        ensure!(!is_up, "this node's cluster is running: apply the policy without --for-recovery");
    } else {
        ensure!(is_up, "etcd is not ready on this node. To find backups without it, add --for-recovery");
        put(&Client::local(store).await?, &sealer, text).await?;
    }
    state_file::save(FILE, Copy { text: text.to_owned() }).await
}

/// The node's copy is later than a snapshot's policy, whose credentials may have been replaced.
pub async fn carry_into(restored: &Client, sealer: &Sealer) -> anyhow::Result<()> {
    match state_file::load::<Copy>(FILE)? {
        Some(copy) => put(restored, sealer, &copy.text).await,
        None if stored(restored, sealer).await.is_ok() => Ok(()),
        None => restored.commit(Change::default().delete(KEY)).await.map(drop),
    }
}

/// The policy that this node acts on.
#[derive(PartialEq)]
pub struct Policy(pub ClusterPolicy);

impl Policy {
    pub const ID: &str = "cluster";
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let backup = &self.0.backup;
        let bucket = backup.s3.as_ref().map(|s3| &s3.bucket);
        let seconds = backup.interval.as_secs();
        serde_json::json!({
            "backup": { "enabled": backup.enabled, "intervalSeconds": seconds, "keep": backup.keep, "bucket": bucket },
        })
        .serialize(serializer)
    }
}

impl Resource for Policy {
    const DEFINITION: Definition = Definition::new("cluster", "ClusterPolicies.cluster.corten.dev", "ClusterPolicy")
        .columns(&[("Backups", "{.backup.enabled}"), ("Bucket", "{.backup.bucket}")]);
}

#[derive(Default)]
pub struct PolicyFollower(Follower);

impl Controller for PolicyFollower {
    const NAME: &'static str = "cluster-policy";

    fn wire(wiring: &Wiring) {
        wiring.input::<ServiceStatus>().output::<Policy>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if !is_ready(pass, etcd::SERVICE) {
            return Ok(());
        }
        let (client, sealer) = (self.0.client(pass, KEY).await?, Sealer::of_node(pass)?);
        // The copy stays when etcd has no policy: the cluster may have been bootstrapped in place of a recovery.
        let Some(text) = stored(&client, &sealer).await? else {
            pass.put(Policy::ID, Policy(ClusterPolicy::default()));
            return Ok(());
        };
        pass.put(Policy::ID, Policy(parse(&text)?));
        state_file::save(FILE, Copy { text }).await
    }
}
