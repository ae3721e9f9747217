//! Parting with the local member's data.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::spawn_blocking;

use super::binary::EtcdBinary;
use super::membership::{self, Membership, marker_path};
use super::{DATA, SERVICE};
use crate::containers::Component;
use crate::runtime::{Definition, Resource, Store};
use crate::services::ServiceStatus;

const SET_ASIDE: &str = "/var/lib/corten/etcd-superseded";
const STOP_WITHIN: Duration = Duration::from_secs(45);
const CLIENTS: [Component; 3] = [Component::ApiServer, Component::ControllerManager, Component::Scheduler];

/// Held by whoever changes this node's membership.
pub async fn lock() -> MutexGuard<'static, ()> {
    static CHANGES: Mutex<()> = Mutex::const_new(());
    CHANGES.lock().await
}

fn departure_path() -> PathBuf {
    Path::new(DATA).join("corten-departed.json")
}

fn if_present(outcome: std::io::Result<()>) -> std::io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Whether this node left the cluster or was removed, and so does not join by itself.
pub fn has_departed() -> bool {
    departure_path().exists()
}

pub fn set_departed(has_departed: bool) -> anyhow::Result<()> {
    match has_departed {
        true => membership::save(&departure_path(), &serde_json::json!({})),
        false => Ok(if_present(fs::remove_file(departure_path()))?),
    }
}

pub fn folder() -> PathBuf {
    Path::new(DATA).join("member")
}

/// Keeps services off while the data changes. It is only in memory, so they come back if machined dies.
#[derive(PartialEq, Serialize)]
pub struct Interruption {
    services: Vec<&'static str>,
}

impl Resource for Interruption {
    const DEFINITION: Definition = Definition::new("etcd", "EtcdInterruptions.etcd.corten.dev", "EtcdInterruption");
}

impl Interruption {
    const ID: &str = "local";

    pub fn stops(store: &Store, service: &str) -> bool {
        store.get::<Self>(Self::ID).is_some_and(|interruption| interruption.services.contains(&service))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Delete,
    /// For data that no running cluster is known to have. It replaces what was set aside before.
    SetAside,
}

/// An [`Interruption`], which ends when this is dropped.
pub struct Pause<'a>(&'a Store);

impl<'a> Pause<'a> {
    /// Stops those that use etcd. Their caches would not outlive other data.
    pub async fn begin(store: &'a Store) -> anyhow::Result<Self> {
        let pause = Self(store);
        pause.stop(CLIENTS.map(Component::name).into()).await?;
        Ok(pause)
    }

    async fn stop(&self, services: Vec<&'static str>) -> anyhow::Result<()> {
        self.0.put(Interruption::ID, Interruption { services: services.clone() });
        let stopped = self.0.wait_for::<ServiceStatus, _>(|store| {
            let runs = |name: &&str| store.get::<ServiceStatus>(name).is_some_and(|status| status.running);
            (!services.iter().any(runs)).then_some(())
        });
        tokio::time::timeout(STOP_WITHIN, stopped).await.ok().with_context(|| format!("{services:?} did not stop"))
    }

    /// Ends the membership, then etcd, and then its data.
    pub async fn clear(&self, fate: Fate) -> anyhow::Result<()> {
        if_present(fs::remove_file(marker_path()))?;
        self.0.remove::<Membership>(Membership::ID);
        self.stop(CLIENTS.map(Component::name).into_iter().chain([SERVICE]).collect()).await?;
        let clear = move || {
            if fate == Fate::SetAside && folder().exists() {
                if_present(fs::remove_dir_all(SET_ASIDE))?;
                fs::create_dir_all(Path::new(SET_ASIDE).parent().unwrap_or(Path::new("/")))?;
                fs::rename(folder(), SET_ASIDE)?;
                tracing::warn!("etcd's earlier data is now in {SET_ASIDE}");
            }
            if_present(fs::remove_dir_all(folder()))?;
            if_present(fs::remove_file(super::binary::record_path()))
        };
        spawn_blocking(clear).await?.context("clearing etcd's data")?;
        self.0.remove::<EtcdBinary>(EtcdBinary::ID);
        Ok(())
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.remove::<Interruption>(Interruption::ID);
    }
}
