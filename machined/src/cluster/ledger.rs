//! Where a control plane keeps members and tokens: in etcd, or with Kubernetes off in its own STATE.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::{Refused, stored};
use crate::etcd::{self, Change};
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::Store;
use crate::services::is_ready;

/// Each lost attempt means that another control plane has got its change in.
const ATTEMPTS: usize = 50;

pub trait Entry: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync {
    /// The first part of its keys.
    const TABLE: &'static str;
}

pub enum Ledger {
    Etcd(Box<etcd::Client>),
    Local,
}

fn file<T: Entry>() -> String {
    format!("ledger-{}.json", T::TABLE)
}

impl Ledger {
    /// Whether this node has a ledger that is likely to answer.
    pub fn is_open(store: &Store) -> bool {
        let config = MachineConfig::active(store).filter(|active| active.config.control_plane.is_some());
        config.is_some_and(|active| !active.config.kubernetes_enabled || is_ready(store, etcd::SERVICE))
            && PowerOperation::current(store).is_none()
    }

    pub async fn open(store: &Store) -> Result<Self> {
        let active = MachineConfig::active(store).filter(|active| active.config.control_plane.is_some());
        let active = active.ok_or_else(|| Refused("this node is no control plane: ask one".to_owned()))?;
        ensure!(Self::is_open(store), "etcd is not ready on the control plane: is the cluster bootstrapped?");
        Ok(if active.config.kubernetes_enabled {
            Self::Etcd(etcd::Client::local(store).await?.into())
        } else {
            Self::Local
        })
    }

    pub async fn read<T: Entry>(&self) -> Result<BTreeMap<String, T>> {
        let Self::Etcd(client) = self else { return Ok(stored::read(&file::<T>())?.unwrap_or_default()) };
        let prefix = format!("{}/", T::TABLE);
        let records = client.list::<T>(&prefix).await?.into_iter();
        Ok(records.map(|record| (record.key[prefix.len()..].to_owned(), record.value)).collect())
    }

    /// Changes the table as if nobody else did at the same time. `change` may run more than once.
    pub async fn update<T: Entry, R: Send>(
        &self,
        change: impl Fn(&mut BTreeMap<String, T>) -> Result<R, Refused> + Send + Sync,
    ) -> Result<R> {
        static TURN: Mutex<()> = Mutex::const_new(());
        let _turn = TURN.lock().await;
        for _ in 0..ATTEMPTS {
            if let Some(outcome) = self.try_update(&change).await? {
                return Ok(outcome);
            }
        }
        None.context("other control planes keep changing the same list; try again")
    }

    async fn try_update<T: Entry, R: Send>(
        &self,
        change: &(impl Fn(&mut BTreeMap<String, T>) -> Result<R, Refused> + Sync),
    ) -> Result<Option<R>> {
        // Every change to the table writes this key, since a decision rests on all of its entries.
        let guard = format!("guards/{}", T::TABLE);
        let revision = match self {
            Self::Etcd(client) => client.get::<()>(&guard).await?.map_or(0, |record| record.revision),
            Self::Local => 0,
        };
        let before = self.read::<T>().await?;
        let mut after = before.clone();
        let outcome = change(&mut after)?;
        if after == before {
            return Ok(Some(outcome));
        }
        let Self::Etcd(client) = self else { return stored::write(&file::<T>(), &after).map(|()| Some(outcome)) };
        let mut writes = Change::default().if_unchanged(&guard, revision).put(&guard, &())?;
        for (name, entry) in after.iter().filter(|(name, entry)| before.get(*name) != Some(entry)) {
            writes = writes.put(&format!("{}/{name}", T::TABLE), entry)?;
        }
        for name in before.keys().filter(|name| !after.contains_key(*name)) {
            writes = writes.delete(&format!("{}/{name}", T::TABLE));
        }
        Ok(client.commit(writes).await?.map(|_| outcome))
    }
}
