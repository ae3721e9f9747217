//! Working on the slots, so that the store always shows what the disk holds.

use std::fs::File;

use anyhow::{Context, Result};
use corten_disk::Root;
use corten_disk::slots::{Installed, Slots};
use corten_node::cmdline;

use super::status;
use crate::runtime::Store;
use crate::{facts, storage};

/// It blocks.
pub fn with_slots<T>(store: &Store, work: impl FnOnce(&mut Slots<File>) -> Result<T>) -> Result<T> {
    let mut slots = storage::open_slots()?;
    let result = work(&mut slots)?;
    let (ledger, entries) = (slots.ledger()?, slots.entries()?);
    status::publish(store, slots.running(), &ledger, &entries);
    Ok(result)
}

pub async fn on_slots<T: Send + 'static>(
    store: &Store,
    work: impl FnOnce(&mut Slots<File>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let store = store.clone();
    tokio::task::spawn_blocking(move || with_slots(&store, work)).await?
}

/// An install leaves META empty, so the first system is entered before the node leaves it.
pub fn enter_running_system(slots: &mut Slots<File>) -> Result<()> {
    let running = slots.running();
    if !slots.ledger()?.slots.contains_key(&running) {
        let system = Installed {
            version: facts::version().to_owned(),
            etcd_version: facts::bundle()?.etcd.clone(),
            root: running_root()?.to_string(),
            uki_sha256: slots.uki_sha256(running)?,
        };
        slots.record(|ledger| ledger.slots.insert(running, system))?;
    }
    Ok(())
}

pub fn running_root() -> Result<Root> {
    let arguments = cmdline::read()?;
    Ok(cmdline::values(&arguments, Root::ARGUMENT).next().context("the kernel arguments name no root")?.parse()?)
}

pub fn boot_id() -> Result<String> {
    Ok(std::fs::read_to_string(corten_api::BOOT_ID_PATH).context("reading the boot id")?.trim().to_owned())
}

pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
