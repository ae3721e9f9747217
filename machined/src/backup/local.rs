//! The backups on this node.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use corten_node::{accounts, paths};
use tokio::task::spawn_blocking;

use super::retention::{Disk, Name, make_room, surplus};
use crate::etcd::{self, Client, call};
use crate::runtime::Store;
use crate::services::private_folder;

const FOLDER: &str = "/var/lib/corten/etcd-backups";

pub fn path(name: Name) -> PathBuf {
    Path::new(FOLDER).join(format!("{name}.db"))
}

fn files() -> io::Result<Vec<fs::DirEntry>> {
    match fs::read_dir(FOLDER) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.collect(),
    }
}

fn name_of(file: &fs::DirEntry) -> Option<Name> {
    file.file_name().to_str()?.strip_suffix(".db")?.parse().ok()
}

/// With the size of each.
pub fn list() -> anyhow::Result<Vec<(Name, u64)>> {
    let files = files().with_context(|| format!("listing {FOLDER}"))?;
    Ok(files.iter().filter_map(|file| Some((name_of(file)?, file.metadata().ok()?.len()))).collect())
}

pub fn disk() -> anyhow::Result<Disk> {
    let space = rustix::fs::statvfs(paths::EPHEMERAL).context("measuring EPHEMERAL")?;
    Ok(Disk { capacity: space.f_blocks * space.f_frsize, free: space.f_bavail * space.f_frsize })
}

async fn remove(paths: impl IntoIterator<Item = PathBuf>) -> anyhow::Result<()> {
    let paths: Vec<_> = paths.into_iter().collect();
    spawn_blocking(move || paths.iter().try_for_each(fs::remove_file)).await?.context("removing an old backup")
}

/// Saves a verified snapshot, and leaves `keep` in all.
pub async fn take(store: &Store, keep: usize) -> anyhow::Result<Name> {
    // The unfinished file of another call would pass for a leftover.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let size = call(Client::local(store).await?.raw().status()).await?.db_size().try_into()?;
    private_folder(FOLDER, accounts::ROOT)?;
    let leftovers: Vec<_> = files()?.iter().filter(|file| name_of(file).is_none()).map(fs::DirEntry::path).collect();
    remove(leftovers).await?;
    let name = Name::now();
    remove(make_room(list()?, size, disk()?, name)?.into_iter().map(path)).await?;
    etcd::save_snapshot(store, &path(name)).await?;
    let taken = list()?.into_iter().map(|(name, _)| name).collect();
    remove(surplus(taken, name, keep, name).into_iter().map(path)).await?;
    Ok(name)
}
