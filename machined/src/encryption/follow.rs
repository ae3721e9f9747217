//! Gives this node's API server the keys that etcd names, and tells etcd when it has loaded them.

use std::path::Path;
use std::time::{Duration, Instant};

use corten_config::ControlPlane;
use corten_node::accounts;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::agreement::agrees;
use super::ring::{Keys, Known, Ring, can_mix};
use super::{FILE_FLAG, LOADED_PREFIX, RELOAD_FLAG, RING_KEY, overriding_flag};
use crate::containers::Component;
use crate::etcd::{self, Client, Follower, Membership};
use crate::facts::ControlPlaneFacts;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::seal::Sealer;
use crate::services::{Flags, Order, Service, ServiceFolder, ServiceSpec, ServiceStatus, SupervisorHandle, is_ready};
use crate::{kubernetes, state_file};

const STATE_FILE: &str = "encryption-keys.json";
const CONFIGURATION: &str = "encryption.json";
/// Has the SHA-256 of the file that is loaded, from Kubernetes 1.34 on.
const LOADED_METRIC: &str = "apiserver_encryption_config_controller_last_config_info{";
/// An earlier API server does not say, and reads the file each minute.
const SURELY_LOADED_AFTER: Duration = Duration::from_secs(130);
const ASK_EVERY: Duration = Duration::from_secs(3);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Kept {
    /// The keys last given to the API server.
    in_use: Vec<String>,
    /// Retired ones too: the node cannot know which snapshots are still out there.
    keys: Known,
}

fn kept() -> anyhow::Result<Kept> {
    Ok(state_file::load(STATE_FILE)?.unwrap_or_else(|| Kept { in_use: Ring::default().names, keys: Known::new() }))
}

/// Also while the first rotation is under way.
pub fn was_rotated() -> anyhow::Result<bool> {
    Ok(kept()?.in_use != Ring::default().names)
}

pub(super) async fn ring(client: &Client) -> anyhow::Result<(Ring, i64)> {
    Ok(client.get::<Ring>(RING_KEY).await?.map_or_else(Default::default, |ring| (ring.value, ring.revision)))
}

/// Also what the node must keep once it uses them.
fn resolve(ring: &Ring, control_plane: &ControlPlane, mut keys: Known) -> anyhow::Result<(Keys, Kept)> {
    ring.unseal(&Sealer::of(control_plane), &mut keys)?;
    Ok((ring.keys(control_plane, &keys)?, Kept { in_use: ring.names.clone(), keys }))
}

pub(super) fn keys_of(ring: &Ring, control_plane: &ControlPlane) -> anyhow::Result<Keys> {
    Ok(resolve(ring, control_plane, kept()?.keys)?.0)
}

/// Exists while etcd is up and the API server's file has the keys that it names.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionKeys {
    primary: String,
    in_use: Vec<String>,
    retired: Vec<String>,
    rotating_to: Option<String>,
}

impl EncryptionKeys {
    const ID: &str = "secrets";
}

impl Resource for EncryptionKeys {
    const DEFINITION: Definition = Definition::new("cluster", "EncryptionKeys.cluster.corten.dev", "EncryptionKey")
        .columns(&[("Primary", "{.primary}"), ("Rotating to", "{.rotatingTo}"), ("Retired", "{.retired}")]);
}

pub fn set_flags(flags: &mut Flags, folder: &ServiceFolder, control_plane: &ControlPlane) {
    flags.set(FILE_FLAG, folder.path(CONFIGURATION));
    if !control_plane.api_server.extra_args.contains_key(FILE_FLAG) {
        flags.set(RELOAD_FLAG, true);
    }
}

/// An API server that started with outdated keys would write Secrets that no other can read.
pub fn once_keys_are_known(store: &Store, api_server: Service) -> ServiceSpec {
    match store.get::<EncryptionKeys>(EncryptionKeys::ID) {
        Some(_) => api_server.into(),
        None if is_ready(store, etcd::SERVICE) => {
            ServiceSpec::waiting("its keys (`osctl get conditions encryption-keys`)")
        }
        None => ServiceSpec::waiting("etcd to be ready"),
    }
}

pub struct KeyFollower {
    etcd: Follower,
    supervisor: SupervisorHandle,
    /// The digest of the API server's file, and since when it has had it.
    written: Option<(String, Instant)>,
}

impl KeyFollower {
    pub fn new(supervisor: SupervisorHandle) -> Self {
        Self { etcd: Follower::default(), supervisor, written: None }
    }

    async fn install(&mut self, store: &Store, ring: &Ring, control_plane: &ControlPlane) -> anyhow::Result<()> {
        let (before, api_server) = (kept()?, Component::ApiServer.name());
        let (keys, after) = resolve(ring, control_plane, before.keys.clone())?;
        if after != before {
            state_file::save(STATE_FILE, &after).await?;
        }
        let (path, content) = (
            ServiceFolder::open(api_server, accounts::API_SERVER)?.path(CONFIGURATION),
            keys.configuration().to_string(),
        );
        corten_node::fs::ensure(Path::new(&path), content.as_bytes(), 0o400, Some(accounts::API_SERVER.id))?;
        let digest = hex::encode(Sha256::digest(content));
        if self.written.as_ref().is_none_or(|(last, _)| *last != digest) {
            self.written = Some((digest, Instant::now()));
        }
        // This node was out of the cluster during a rotation, and cannot wait for the reload.
        let is_running = store.get::<ServiceStatus>(api_server).is_some_and(|status| status.running);
        if is_running && !can_mix(&before.in_use, &after.in_use) {
            self.supervisor.order(api_server, Order::Restart);
        }
        let retired = after.keys.into_keys().filter(|name| !ring.names.contains(name)).collect();
        let (primary, rotating_to) = (ring.primary().to_owned(), ring.rotating_to.clone());
        store.put(EncryptionKeys::ID, EncryptionKeys { primary, in_use: after.in_use, retired, rotating_to });
        Ok(())
    }

    async fn is_loaded(&self, node: &ControlPlaneFacts) -> anyhow::Result<bool> {
        let Some((digest, since)) = &self.written else { return Ok(false) };
        Ok(match kubernetes::Client::connect(node).await?.metric(LOADED_METRIC).await? {
            Some(line) => line.contains(digest),
            None => since.elapsed() > SURELY_LOADED_AFTER,
        })
    }
}

impl Controller for KeyFollower {
    const NAME: &'static str = "encryption-keys";

    fn wire(wiring: &Wiring) {
        ControlPlaneFacts::wire(wiring).input::<ServiceStatus>().output::<EncryptionKeys>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (Ok(node), true) = (ControlPlaneFacts::gather(pass), is_ready(pass, etcd::SERVICE)) else {
            // etcd may come back with other data.
            pass.remove::<EncryptionKeys>(EncryptionKeys::ID);
            return Ok(());
        };
        let read = async {
            let client = self.etcd.client(pass, RING_KEY).await?;
            let (ring, _) = ring(&client).await?;
            anyhow::Ok((agrees(&client, &ring, &node.control_plane).await?, ring))
        };
        let read = read.await;
        // The API server waits for this, so a long back-off would delay it.
        let (is_agreed, ring) = read.inspect_err(|_| pass.recheck_in(Duration::from_millis(250)))?;
        if !is_agreed {
            pass.remove::<EncryptionKeys>(EncryptionKeys::ID);
            anyhow::bail!(
                "cluster.secretboxEncryptionSecret or aescbcEncryptionSecret is not the cluster's. Run `osctl etcd leave`, \
                 apply a config with the keys of the other control planes, and run `osctl etcd join`"
            );
        }
        self.install(pass, &ring, &node.control_plane).await?;

        let Some(membership) = pass.get::<Membership>(Membership::ID).filter(|_| ring.rotating_to.is_some()) else {
            return Ok(());
        };
        if let Some(flag) = overriding_flag(&node.control_plane) {
            anyhow::bail!("the rotation cannot go on while cluster.apiServer.extraArgs has {flag}");
        }
        let (client, key) = (self.etcd.client(pass, RING_KEY).await?, format!("{LOADED_PREFIX}{}", membership.name));
        if client.get::<Vec<String>>(&key).await?.is_some_and(|loaded| loaded.value == ring.names) {
            return Ok(());
        }
        pass.recheck_in(ASK_EVERY);
        if is_ready(pass, Component::ApiServer.name()) && self.is_loaded(&node).await? {
            return client.put(&key, &ring.names).await;
        }
        pass.waiting("the API server to load the keys");
        Ok(())
    }
}
