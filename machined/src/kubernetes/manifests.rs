//! The objects that a cluster needs from us.
//!
//! One is written when it is absent or when our version of it has changed, so a user's edits stay
//! through reboots.

use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::api_server::KUBELET_CLIENT;
use super::client::{Client, when_api_is_ready};
use super::dns;
use crate::containers::{BundledImageStatus, DefaultVersions};
use crate::facts::{NodeFacts, bundle};
use crate::network::ResolverStatus;
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::ServiceStatus;

/// Under the runtime's resync, which thus restores what was deleted.
const RECHECK_AFTER: Duration = Duration::from_secs(50);
const DIGEST: &str = "corten.dev/digest";

pub fn binding(name: &str, role: &str, subject: Value) -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": { "name": name },
        "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role },
        "subjects": [subject],
    })
}

/// Every kind that we write has a regular plural.
fn path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap_or_default();
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = text("/metadata/namespace").map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let (kind, name) = (text("/kind").unwrap_or_default().to_lowercase(), text("/metadata/name").unwrap_or_default());
    format!("/{root}/{version}{namespace}/{kind}s/{name}")
}

/// What to do with an object that exists and that no node wrote.
#[derive(PartialEq)]
pub enum Foreign {
    TakeOver,
    /// It may be newer than the config's copy.
    Leave,
}

fn written_digest(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][DIGEST].as_str()
}

pub async fn ensure(client: &mut Client, path: &str, mut object: Value, foreign: Foreign) -> anyhow::Result<()> {
    let digest = hex::encode(Sha256::digest(object.to_string()));
    match client.get(path).await?.as_ref().map(written_digest) {
        Some(Some(written)) if written == digest => {}
        Some(None) if foreign == Foreign::Leave => tracing::info!("{path} is not from a config, and stays as it is"),
        _ => {
            object["metadata"]["annotations"][DIGEST] = json!(digest);
            client.apply(path, &object).await?;
        }
    }
    Ok(())
}

async fn remove(client: &mut Client, path: &str) -> anyhow::Result<()> {
    let is_ours = client.get(path).await?.as_ref().and_then(written_digest).is_some();
    if is_ours { client.delete(path).await } else { Ok(()) }
}

#[derive(Clone, PartialEq)]
struct Work {
    /// Each with whether it should exist.
    objects: Vec<(Value, bool)>,
    /// A new API server may be that of a new cluster.
    api_server_pid: Option<i32>,
}

#[derive(Default)]
pub struct Manifests {
    done: Option<(Work, Instant)>,
}

impl Controller for Manifests {
    const NAME: &'static str = "kubernetes-manifests";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>().input::<ResolverStatus>().input::<BundledImageStatus>();
        wiring.input::<DefaultVersions>().input::<crate::cluster::Member>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(node) = when_api_is_ready(pass).filter(NodeFacts::is_control_plane) else { return Ok(()) };
        let subject = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": KUBELET_CLIENT });
        let mut objects = vec![(binding("corten:apiserver-to-kubelet", "system:kubelet-api-admin", subject), true)];

        let (cluster, bundled) = (&node.config().cluster, &bundle()?.coredns.name);
        let defaults = DefaultVersions::current(pass).context("no default versions")?;
        let image = cluster.core_dns.image.as_ref().map_or(defaults.core_dns_image.clone(), ToString::to_string);
        match pass.get::<ResolverStatus>(ResolverStatus::ID) {
            _ if image == *bundled && pass.get::<BundledImageStatus>(bundled).is_none() => {
                pass.waiting("the CoreDNS image")
            }
            None => pass.waiting("the node's resolvers"),
            Some(resolvers) => {
                let mut core_dns =
                    dns::objects(cluster, &image, &crate::dns::for_pods(node.config(), &resolvers).servers);
                if pass.list::<crate::cluster::Member>().len() > 1 {
                    dns::spread(&mut core_dns);
                }
                objects.extend(core_dns.into_iter().map(|object| (object, !cluster.core_dns.disabled)));
            }
        }

        let api_server = pass.get::<ServiceStatus>(crate::containers::Component::ApiServer.name());
        let work = Work { objects, api_server_pid: api_server.and_then(|status| status.pid) };
        if self.done.as_ref().is_some_and(|(done, at)| *done == work && at.elapsed() < RECHECK_AFTER) {
            return Ok(());
        }
        let mut client = Client::connect(&node).await?;
        self.done = Some((work.clone(), Instant::now()));
        for (object, is_wanted) in work.objects {
            let path = path(&object);
            let outcome = match is_wanted {
                true => ensure(&mut client, &path, object, Foreign::TakeOver).await,
                false => remove(&mut client, &path).await,
            };
            if let Err(error) = outcome {
                self.done = None;
                pass.failed(path, error);
            }
        }
        Ok(())
    }
}
