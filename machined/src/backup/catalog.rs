//! Every backup that this node can reach. It needs no etcd.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use tokio::task::spawn_blocking;

use super::bucket::{Bucket, Object};
use super::local;
use super::retention::Name;
use crate::policy;
use crate::runtime::Store;
use crate::seal::Sealer;

const LATEST: &str = "latest";

#[derive(Clone)]
pub struct Backup {
    pub name: Name,
    pub bytes: u64,
    pub location: String,
    in_s3: Option<(Arc<Bucket>, Object)>,
}

impl Backup {
    pub(super) fn on_node(name: Name, bytes: u64) -> Self {
        Self { name, bytes, location: local::path(name).display().to_string(), in_s3: None }
    }

    pub(super) fn in_s3(bucket: &Arc<Bucket>, object: Object) -> Self {
        let (name, bytes, location) = (object.name, object.bytes, bucket.location(&object));
        Self { name, bytes, location, in_s3: Some((bucket.clone(), object)) }
    }

    /// The snapshot. Opening and reading both block.
    pub fn open(&self) -> anyhow::Result<Box<dyn Read + Send>> {
        Ok(match &self.in_s3 {
            Some((bucket, object)) => Box::new(bucket.download(object)?),
            None => Box::new(File::open(&self.location)?),
        })
    }
}

pub struct Catalog {
    /// Oldest first. Of two copies, the one on the node is the later.
    pub backups: Vec<Backup>,
    pub s3_error: Option<anyhow::Error>,
}

async fn in_s3(store: &Store) -> anyhow::Result<Vec<Backup>> {
    let Some(s3) = policy::parse(&policy::read(store).await?.text)?.backup.s3 else { return Ok(Vec::new()) };
    let store = store.clone();
    let list = move || {
        let bucket = Arc::new(Bucket::open(&store, &s3)?);
        Ok(bucket.list()?.into_iter().map(|object| Backup::in_s3(&bucket, object)).collect())
    };
    spawn_blocking(list).await?
}

impl Catalog {
    pub async fn read(store: &Store) -> anyhow::Result<Self> {
        // A worker says that it is one, in place of an empty list.
        Sealer::of_node(store)?;
        let (mut backups, s3_error) = match in_s3(store).await {
            Ok(backups) => (backups, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        backups.extend(local::list()?.into_iter().map(|(name, bytes)| Backup::on_node(name, bytes)));
        backups.sort_by_key(|backup| backup.name);
        Ok(Self { backups, s3_error })
    }

    pub fn find(self, name: &str) -> anyhow::Result<Backup> {
        let found = self.backups.into_iter().rfind(|backup| name == LATEST || backup.name.to_string() == name);
        match (found, self.s3_error) {
            (Some(backup), Some(_)) if name != LATEST => Ok(backup),
            (_, Some(error)) => Err(error.context("the backups in S3 cannot be seen; name one that is on the node")),
            (None, None) if name == LATEST => Err(anyhow!(
                "this node knows of no backup. If the cluster has some in S3, give the node their place with \
                 `osctl policy apply --for-recovery`, and that cluster's machine config"
            )),
            (found, None) => {
                found.with_context(|| format!("no backup is called {name:.64?}: see `osctl etcd backup list`"))
            }
        }
    }
}
