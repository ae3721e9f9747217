//! Moves a rotation on, on the leader. Its whole state is in etcd, so any leader can go on with it.

use anyhow::{Context, bail, ensure};

use super::follow::{keys_of, ring};
use super::ring::{Ring, Step};
use super::{LOADED_PREFIX, PREFIX, RING_KEY, overriding_flag, secrets};
use crate::etcd::{Change, Client, Follower, Leadership, call};
use crate::facts::ControlPlaneFacts;
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::seal::Sealer;
use crate::upgrade::is_on_trial;

/// Why the leader's last try failed. It is outside [`PREFIX`], so that writing it starts no other try.
const PROBLEM_KEY: &str = "encryption-problem";

/// The members whose API server has not loaded the ring. No step is taken without them, so none is ever two behind.
async fn behind(client: &Client, ring: &Ring) -> anyhow::Result<Vec<String>> {
    let loaded = client.list::<Vec<String>>(LOADED_PREFIX).await?;
    let has_loaded = |name: &str| {
        loaded.iter().any(|record| record.key.strip_prefix(LOADED_PREFIX) == Some(name) && record.value == ring.names)
    };
    let members = call(client.raw().member_list()).await?;
    let names = members.members().iter().map(|member| member.name()).filter(|name| !has_loaded(name));
    Ok(names.map(|name| if name.is_empty() { "a joining member" } else { name }.to_owned()).collect())
}

/// Whether it started a rotation. If not, one is under way.
pub async fn begin(store: &Store) -> anyhow::Result<bool> {
    let client = Client::local(store).await?;
    let node = ControlPlaneFacts::gather(store).ok().context("the node is still starting")?;
    if let Some(flag) = overriding_flag(&node.control_plane) {
        bail!("cluster.apiServer.extraArgs has {flag}, so the Secrets are not in Corten's hands: remove it first");
    }
    ensure!(!is_on_trial(store), "an upgrade is on trial, and its fallback may not know the new key: wait for its end");
    let (ring, revision) = ring(&client).await?;
    if ring.rotating_to.is_some() {
        return Ok(false);
    }
    let ring = ring.with_new_key(&Sealer::of(&node.control_plane))?;
    Ok(client.commit(Change::default().if_unchanged(RING_KEY, revision).put(RING_KEY, &ring)?).await?.is_some())
}

/// The new key's name and what is happening, if a rotation is under way.
pub async fn progress(store: &Store) -> anyhow::Result<Option<(String, String)>> {
    let client = Client::local(store).await?;
    let (ring, _) = ring(&client).await?;
    let Some((step, _)) = ring.next() else { return Ok(None) };
    let behind = behind(&client, &ring).await?.join(", ");
    let text = match step {
        Step::RewriteAndRetire if behind.is_empty() => match client.get::<String>(PROBLEM_KEY).await? {
            Some(problem) => format!("rewriting Secrets; the last try failed: {}", problem.value),
            None => "rewriting Secrets".to_owned(),
        },
        _ if behind.is_empty() => "waiting for the leader".to_owned(),
        Step::MakePrimary => format!("adding the new key: waiting for the API server of {behind}"),
        Step::RewriteAndRetire => format!("switching to the new key: waiting for the API server of {behind}"),
        Step::Finish => format!("retiring the old key: waiting for the API server of {behind}"),
    };
    Ok(ring.rotating_to.map(|key| (key, text)))
}

#[derive(Default)]
pub struct Rotator(Follower);

impl Controller for Rotator {
    const NAME: &'static str = "encryption-key-rotation";

    fn wire(wiring: &Wiring) {
        wiring.input::<Leadership>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (Some(leadership), Ok(node)) = (Leadership::held(pass), ControlPlaneFacts::gather(pass)) else {
            self.0 = Follower::default();
            return Ok(());
        };
        let client = self.0.client(pass, PREFIX).await?;
        let (ring, revision) = ring(&client).await?;
        let Some((step, next)) = ring.next() else { return Ok(()) };
        let behind = behind(&client, &ring).await?;
        if !behind.is_empty() {
            pass.waiting(format!("the API server of {} to load the keys", behind.join(", ")));
            return Ok(());
        }
        if step == Step::RewriteAndRetire {
            let keys = keys_of(&ring, &node.control_plane)?;
            if let Err(error) = leadership.during(pass, secrets::rewrite(&client, &node, &keys)).await {
                client.commit(Change::as_leader(&leadership).put(PROBLEM_KEY, &format!("{error:#}"))?).await?;
                return Err(error);
            }
        }
        let change = Change::as_leader(&leadership).if_unchanged(RING_KEY, revision).delete(PROBLEM_KEY);
        if client.commit(change.put(RING_KEY, &next)?).await?.is_some() {
            tracing::info!("key rotation, {step:?}: Secrets are now read with {}", next.names.join(", "));
        }
        Ok(())
    }
}
