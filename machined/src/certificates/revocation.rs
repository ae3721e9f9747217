//! The clients that the node API refuses, by the fingerprint of their key.
//!
//! The list only grows, and every node has its own in STATE. So it holds without etcd, any two copies
//! merge by union, and restoring an old snapshot takes nothing back.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::lifecycle::ApiTrust;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{ServiceStatus, is_ready};
use crate::{etcd, state_file};

const FILE: &str = "revoked-clients.json";
const KEYS: &str = "revoked-clients/";
const MOST: usize = 4096;

/// The id is the fingerprint.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Revoked {}

impl Resource for Revoked {
    const DEFINITION: Definition =
        Definition::new("secrets", "RevokedCertificates.secrets.corten.dev", "RevokedCertificate")
            .aliases(&["revoked"]);
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    fingerprints: BTreeSet<String>,
}

fn read() -> Result<BTreeSet<String>> {
    Ok(state_file::load::<Stored>(FILE)?.unwrap_or_default().fingerprints)
}

/// From STATE, so that it is whole from apid's first moment.
pub fn revoked() -> BTreeSet<String> {
    read().unwrap_or_default()
}

/// A damaged list is replaced: the other nodes' copies fill it again.
pub async fn revoke(store: &Store, more: impl IntoIterator<Item = String>) -> Result<()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let mut fingerprints = revoked();
    let before = fingerprints.len();
    fingerprints.extend(more);
    if fingerprints.len() > before {
        ensure!(fingerprints.len() <= MOST, "at most {MOST} certificates can be revoked; use `osctl rotate-ca`");
        state_file::save(FILE, Stored { fingerprints: fingerprints.clone() }).await?;
    }
    store.replace_all(fingerprints.into_iter().map(|fingerprint| (fingerprint, Revoked {})));
    Ok(())
}

/// Brings etcd and this node to the union of their lists.
#[derive(Default)]
pub struct Revocations(etcd::Follower);

impl Revocations {
    async fn share(&mut self, pass: &mut Pass) -> Result<()> {
        let client = self.0.client(pass, KEYS).await?;
        let records = client.list::<Revoked>(KEYS).await?;
        let shared: BTreeSet<_> = records.into_iter().map(|record| record.key[KEYS.len()..].to_owned()).collect();
        for missing in revoked().difference(&shared) {
            client.put(&format!("{KEYS}{missing}"), &Revoked {}).await?;
        }
        revoke(pass, shared).await
    }
}

impl Controller for Revocations {
    const NAME: &'static str = "revoked-certificates";

    fn wire(wiring: &Wiring) {
        wiring.input::<ApiTrust>().input::<ServiceStatus>().input::<Revoked>().output::<Revoked>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        revoke(pass, []).await?;
        if is_ready(pass, etcd::SERVICE) {
            self.share(pass).await?;
        }
        read().map(drop).context("revoke the certificates again")
    }
}
