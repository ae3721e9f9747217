//! `bootstrap --recover-from`: gets a snapshot onto the node, and founds a cluster from it.
//!
//! All work is done in folders that nothing else reads, so a refusal or a power cut changes nothing.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::{Context, ensure};
use corten_node::accounts;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::restore::{self, SNAPSHOT};
use super::{Backup, local};
use crate::etcd::{self, BootstrapError};
use crate::facts::{ControlPlaneFacts, ephemeral_is_ready};
use crate::runtime::Store;
use crate::services::private_folder;
use crate::storage::VolumeStatus;

const UPLOAD: &str = "/var/lib/etcd-upload";
const WORK: &str = "/var/lib/etcd-recovery";
/// The snapshot, the database made of it, and as much again for etcd to work in.
const COPIES: u64 = 3;
/// etcd's log takes this much at once.
const LOG_BYTES: u64 = 192 << 20;

static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
const BUSY: &str = "another recovery is under way on this node";

/// Goes with all that is in it, when it is dropped.
struct Scratch(&'static str);

impl Scratch {
    fn new(path: &'static str) -> anyhow::Result<Self> {
        drop(Self(path));
        private_folder(path, accounts::ETCD).map(|()| Self(path))
    }

    fn snapshot(&self) -> PathBuf {
        Path::new(self.0).join(SNAPSHOT)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(error) = std::fs::remove_dir_all(self.0).err().filter(|error| error.kind() != ErrorKind::NotFound) {
            tracing::warn!("removing {}: {error}", self.0);
        }
    }
}

/// Those of a machined that was killed.
pub async fn remove_leftovers(store: Store) {
    let _turn = ONE_AT_A_TIME.lock().await;
    store.wait_for::<VolumeStatus, _>(|store| ephemeral_is_ready(store).then_some(())).await;
    if Path::new(WORK).exists() {
        restore::end_programs().await;
    }
    drop((Scratch(UPLOAD), Scratch(WORK)));
}

fn check_room(snapshot_bytes: u64, free: u64) -> anyhow::Result<()> {
    let needed = snapshot_bytes.saturating_mul(COPIES).saturating_add(LOG_BYTES);
    ensure!(
        needed <= free,
        "EPHEMERAL has {} MiB free, and this recovery needs {} MiB or more",
        free >> 20,
        needed >> 20
    );
    Ok(())
}

/// Keeps a snapshot for the next [`Recovery`]. It is checked there, since only that call says whether it has a hash.
pub async fn keep_upload(chunks: impl Stream<Item = anyhow::Result<Vec<u8>>>) -> anyhow::Result<()> {
    let _turn = ONE_AT_A_TIME.try_lock().context(BUSY)?;
    let (scratch, mut chunks) = (Scratch::new(UPLOAD)?, pin!(chunks));
    let (mut file, mut bytes, free) = (tokio::fs::File::create(scratch.snapshot()).await?, 0, local::disk()?.free);
    while let Some(chunk) = chunks.try_next().await? {
        bytes += chunk.len() as u64;
        check_room(bytes, free)?;
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    std::mem::forget(scratch);
    Ok(())
}

pub enum Recovery {
    FromUpload { skip_hash_check: bool },
    FromBackup(Backup),
}

impl Recovery {
    async fn fetch(&self, upload: &Scratch, to: PathBuf) -> anyhow::Result<()> {
        let Self::FromBackup(backup) = self else {
            return std::fs::rename(upload.snapshot(), to).context("the node holds no uploaded snapshot: try again");
        };
        check_room(backup.bytes, local::disk()?.free)?;
        let source = backup.clone();
        let copy = move || anyhow::Ok(io::copy(&mut source.open()?, &mut std::fs::File::create(to)?)?);
        spawn_blocking(copy).await?.map(drop).with_context(|| format!("reading {}", backup.location))
    }

    pub async fn run(self, store: &Store, node: &ControlPlaneFacts) -> Result<(), BootstrapError> {
        let _turn = ONE_AT_A_TIME.try_lock().context(BUSY)?;
        let (upload, work) = (Scratch(UPLOAD), Scratch::new(WORK)?);
        let skip_hash_check = matches!(self, Self::FromUpload { skip_hash_check: true });
        etcd::found_from(store, node, async |founder: &etcd::Founder| {
            self.fetch(&upload, work.snapshot()).await?;
            restore::restore(Path::new(WORK), founder, &node.control_plane, skip_hash_check).await
        })
        .await
    }
}
