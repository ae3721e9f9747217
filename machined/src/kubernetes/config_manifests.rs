//! Applies the manifests that the config holds or names. Nothing is ever deleted.
//!
//! Each is applied once per API server process, and again when the config changes it. So a finished Job is not
//! started every minute, and two control planes whose configs differ for a while do not fight.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use corten_config::{MAX_CONFIG_BYTES, RemoteManifest, manifest_objects};
use corten_pki::Secret;
use futures_util::future::join_all;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::client::{Client, when_api_is_ready};
use super::manifests::{Foreign, ensure};
use crate::containers::Component;
use crate::facts::NodeFacts;
use crate::http::Refusal;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring, backoff};
use crate::services::ServiceStatus;

/// What other objects need goes first, and what can refuse other objects goes last.
fn rank(object: &Value) -> u8 {
    match object["kind"].as_str().unwrap_or_default() {
        "Namespace" => 0,
        "CustomResourceDefinition" => 1,
        "ServiceAccount" | "ClusterRole" | "Role" | "PriorityClass" | "ConfigMap" | "Secret" => 2,
        "ClusterRoleBinding" | "RoleBinding" => 3,
        "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" | "ValidatingAdmissionPolicyBinding" => 5,
        _ => 4,
    }
}

#[derive(Clone)]
enum Source {
    Inline(String, Secret),
    Remote(RemoteManifest),
}

impl Source {
    /// Without the parts of a URL that tend to hold a token.
    fn name(&self) -> String {
        match self {
            Self::Inline(name, _) => name.clone(),
            Self::Remote(it) => format!("{}{}", it.url.origin().ascii_serialization(), it.url.path()),
        }
    }

    fn id(&self) -> String {
        hex::encode(Sha256::digest(match self {
            Self::Inline(_, text) => text.expose(),
            Self::Remote(remote) => remote.url.as_str(),
        }))
    }

    /// It blocks.
    fn objects(&self, active: &MachineConfig) -> Result<Vec<Value>> {
        Ok(match self {
            Self::Inline(_, text) => manifest_objects(text.expose().as_bytes())?,
            Self::Remote(RemoteManifest { url, headers }) => {
                let headers: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), value.expose())).collect();
                let most = MAX_CONFIG_BYTES as u64;
                manifest_objects(&corten_registry::download(&active.config.registries, url, &headers, most)?)?
            }
        })
    }
}

/// What the API server serves, by `apiVersion`. It lasts one pass, so that a new kind shows at the next.
#[derive(Default)]
struct Discovery(BTreeMap<String, Value>);

impl Discovery {
    async fn path(&mut self, client: &mut Client, object: &Value) -> Result<String> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let version = text("/apiVersion").unwrap_or_default();
        let root = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        if !self.0.contains_key(version) {
            self.0.insert(version.to_owned(), client.get(&root).await?.unwrap_or_default());
        }
        let mut served = self.0[version]["resources"].as_array().into_iter().flatten();
        let is_whole = |resource: &Value| resource["name"].as_str().is_some_and(|name| !name.contains('/'));
        let resource = served.find(|resource| resource["kind"] == object["kind"] && is_whole(resource));
        let resource = resource.with_context(|| format!("the cluster does not know this kind of {version} yet"))?;
        let namespace = match resource["namespaced"] == true {
            true => format!("/namespaces/{}", text("/metadata/namespace").unwrap_or("default")),
            false => String::new(),
        };
        let (plural, name) =
            (resource["name"].as_str().unwrap_or_default(), text("/metadata/name").unwrap_or_default());
        Ok(format!("{root}{namespace}/{plural}/{name}"))
    }
}

struct Pending {
    source_id: String,
    label: String,
    object: Value,
}

#[derive(Default)]
pub struct ConfigManifests {
    /// A new API server may be that of a new cluster.
    api_server_pid: Option<i32>,
    /// The ids of the sources that were read.
    read: BTreeSet<String>,
    pending: Vec<Pending>,
    /// Those of the last attempt, which was with this config. Other wakes must not hurry the next.
    faults: Vec<(String, String)>,
    attempt: Option<(Arc<MachineConfig>, Instant)>,
    failed_attempts: u32,
}

impl ConfigManifests {
    async fn read(&mut self, active: &Arc<MachineConfig>, sources: Vec<Source>) -> Result<()> {
        let unread = sources.into_iter().filter(|source| !self.read.contains(&source.id())).map(|source| {
            let active = active.clone();
            tokio::task::spawn_blocking(move || (source.objects(&active), source))
        });
        for outcome in join_all(unread).await {
            match outcome? {
                (Err(error), source) => self.faults.push((source.name(), format!("{error:#}"))),
                (Ok(objects), source) => {
                    let (id, name) = (source.id(), source.name());
                    self.pending.extend(objects.into_iter().map(|object| {
                        let label =
                            format!("{name}: {} {}", object["kind"], object["metadata"]["name"]).replace('"', "");
                        Pending { source_id: id.clone(), label, object }
                    }));
                    self.read.insert(id);
                }
            }
        }
        Ok(())
    }

    /// Returns the faults of the objects that stay pending.
    async fn apply(&mut self, node: &NodeFacts) -> Result<Vec<(String, String)>> {
        let mut faults = Vec::new();
        if self.pending.is_empty() {
            return Ok(faults);
        }
        let (mut client, mut discovery) = (Client::connect(node).await?, Discovery::default());
        self.pending.sort_by_key(|item| rank(&item.object));
        for item in std::mem::take(&mut self.pending) {
            let applied = async {
                let path = discovery.path(&mut client, &item.object).await?;
                ensure(&mut client, &path, item.object.clone(), Foreign::Leave).await
            };
            let Err(mut error) = applied.await else { continue };
            match error.downcast_ref::<Refusal>() {
                // The API server quotes the value that it refuses.
                Some(refusal) if item.object["kind"] == "Secret" => error = anyhow!("{}", refusal.status),
                Some(_) => {}
                // A call that timed out takes the connection with it.
                None => client = Client::connect(node).await.unwrap_or(client),
            }
            faults.push((item.label.clone(), format!("{error:#}")));
            self.pending.push(item);
        }
        Ok(faults)
    }

    async fn attempt(&mut self, node: &NodeFacts, active: &Arc<MachineConfig>) -> Result<()> {
        let manifests = &active.config.control_plane.as_ref().context("the node is no control plane")?.manifests;
        let inline: Vec<_> = manifests.inline.iter().cloned().map(|(name, text)| Source::Inline(name, text)).collect();
        let remote: Vec<_> = manifests.remote.iter().cloned().map(Source::Remote).collect();
        let ids: BTreeSet<_> = inline.iter().chain(&remote).map(Source::id).collect();
        self.read.retain(|id| ids.contains(id));
        self.pending.retain(|item| ids.contains(&item.source_id));
        self.faults.clear();
        // A slow server must not hold up what is at hand, which may be the pod network.
        self.read(active, inline).await?;
        self.apply(node).await?;
        self.read(active, remote).await?;
        let faults = self.apply(node).await?;
        self.faults.extend(faults);
        Ok(())
    }
}

impl Controller for ConfigManifests {
    const NAME: &'static str = "config-manifests";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let Some(active) = MachineConfig::active(pass).filter(|it| it.config.control_plane.is_some()) else {
            return Ok(());
        };
        let Some(node) = when_api_is_ready(pass) else { return Ok(()) };
        let api_server_pid = pass.get::<ServiceStatus>(Component::ApiServer.name()).and_then(|status| status.pid);
        if self.api_server_pid != api_server_pid {
            *self = Self { api_server_pid, ..Self::default() };
        }
        let is_due = |(config, next): &(Arc<MachineConfig>, Instant)| {
            !Arc::ptr_eq(config, &active) || (!self.faults.is_empty() && *next <= Instant::now())
        };
        if self.attempt.as_ref().is_none_or(is_due) {
            if self.attempt.take().is_none_or(|(config, _)| !Arc::ptr_eq(&config, &active)) {
                self.failed_attempts = 0;
            }
            self.attempt(&node, &active).await?;
            self.failed_attempts = self.failed_attempts.saturating_add(1);
            self.attempt = Some((active, Instant::now() + backoff(self.failed_attempts, fastrand::f64())));
        }
        // The node itself is well, so these do not count against its health.
        for (label, fault) in self.faults.iter().take(10) {
            pass.waiting(format!("{label} to apply ({fault})"));
        }
        if let Some((_, next)) = self.attempt.as_ref().filter(|_| !self.faults.is_empty()) {
            pass.recheck_in(next.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }
}
