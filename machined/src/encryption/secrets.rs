//! Secrets as etcd stores them.

use anyhow::{Context, ensure};
use corten_config::ControlPlane;
use etcd_client::GetOptions;
use http::StatusCode;
use serde_json::json;

use super::follow::{keys_of, ring};
use super::overriding_flag;
use super::ring::Keys;
use crate::etcd::{Client, call};
use crate::facts::ControlPlaneFacts;
use crate::http::Refusal;
use crate::kubernetes;

const FIRST: &str = "/registry/secrets/";
const END: &str = "/registry/secrets0";
const PAGE_KEYS: i64 = 500;
/// A Secret that an API server was writing as it changed its key needs another round.
const MOST_ROUNDS: usize = 5;

/// Goes through every Secret, with one in memory at a time.
struct Scan<'a> {
    client: &'a Client,
    page: std::vec::IntoIter<Vec<u8>>,
    next_page: Option<Vec<u8>>,
}

impl<'a> Scan<'a> {
    fn new(client: &'a Client) -> Self {
        Self { client, page: Vec::new().into_iter(), next_page: Some(FIRST.into()) }
    }

    /// `NAMESPACE/NAME` and the stored value.
    async fn next(&mut self) -> anyhow::Result<Option<(String, Vec<u8>)>> {
        loop {
            if let Some(key) = self.page.next() {
                let name = String::from_utf8_lossy(&key[FIRST.len()..]).into_owned();
                if let Some(secret) = call(self.client.raw().get(key, None)).await?.kvs().first() {
                    return Ok(Some((name, secret.value().to_vec())));
                }
                continue;
            }
            let Some(start) = self.next_page.take() else { return Ok(None) };
            let options = GetOptions::new().with_range(END).with_keys_only().with_limit(PAGE_KEYS);
            let page = call(self.client.raw().get(start, Some(options))).await?;
            self.next_page = page.kvs().last().filter(|_| page.more()).map(|last| [last.key(), &[0]].concat());
            self.page = page.kvs().iter().map(|secret| secret.key().to_vec()).collect::<Vec<_>>().into_iter();
        }
    }
}

/// Refuses restored data that this node has no keys for. A few damaged Secrets do not stand in the way of a recovery.
pub async fn check_readable(restored: &Client, control_plane: &ControlPlane) -> anyhow::Result<()> {
    const WAY_OUT: &str = "it is from another cluster: give this node that cluster's machine config";
    let keys = keys_of(&ring(restored).await?.0, control_plane);
    let keys = keys.with_context(|| format!("the snapshot's Secrets cannot be read; {WAY_OUT}"))?;
    if overriding_flag(control_plane).is_some() {
        return Ok(());
    }
    let (mut scan, mut readable, mut unreadable) = (Scan::new(restored), 0, 0);
    while let Some((name, stored)) = scan.next().await? {
        if keys.can_read(&stored) {
            readable += 1;
        } else {
            unreadable += 1;
            if unreadable <= 10 {
                tracing::warn!("no key of this node reads the snapshot's Secret {name:?}");
            }
        }
    }
    ensure!(
        unreadable <= readable / 2,
        "{unreadable} of the snapshot's {} Secrets cannot be read with cluster.secretboxEncryptionSecret; {WAY_OUT}",
        readable + unreadable
    );
    Ok(())
}

/// Returns once a whole round finds every Secret under the primary key.
pub(super) async fn rewrite(client: &Client, node: &ControlPlaneFacts, keys: &Keys) -> anyhow::Result<()> {
    for _ in 0..MOST_ROUNDS {
        let (mut scan, mut api, mut outdated) = (Scan::new(client), kubernetes::Client::connect(node).await?, 0);
        let mut refusal = Ok(());
        while let Some((path, stored)) = scan.next().await? {
            if keys.is_under_primary(&stored) {
                continue;
            }
            outdated += 1;
            let (namespace, name) = path.split_once('/').unwrap_or_default();
            // The API server stores an unchanged object again if it was under another key.
            match api.merge(&format!("/api/v1/namespaces/{namespace}/secrets/{name}"), &json!({})).await {
                Err(error) if Refusal::is(&error, StatusCode::NOT_FOUND) => {}
                Err(error) if error.is::<Refusal>() => {
                    refusal = Err(error.context(format!("rewriting the Secret {path}")))
                }
                outcome => outcome?,
            }
        }
        refusal?;
        if outdated == 0 {
            return Ok(());
        }
    }
    anyhow::bail!("Secrets are still being stored under the old key")
}
