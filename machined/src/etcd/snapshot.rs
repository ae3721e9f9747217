//! Snapshots: streamed to a client, or kept on the node before a step that cannot be undone.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::{Context, ensure};
use corten_node::accounts;
use corten_node::etcd_snapshot::SnapshotFile;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::client::Client;
use crate::runtime::Store;
use crate::services::private_folder;

const FOLDER: &str = "/var/lib/corten/etcd-snapshots";
const EXTENSION: &str = "db";
const KEPT: usize = 3;
const LONGEST_LABEL: usize = 64;

/// The database and then its SHA-256.
pub async fn snapshot(store: &Store) -> anyhow::Result<impl Stream<Item = anyhow::Result<Vec<u8>>> + Send + use<>> {
    Client::local(store).await?.snapshot().await
}

/// Saves a verified snapshot with the label in its name, and removes all but the last few.
pub async fn snapshot_to_disk(store: &Store, label: &str) -> anyhow::Result<PathBuf> {
    // Pruning would take the unfinished file of another call for a leftover.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    check_label(label)?;
    let _turn = ONE_AT_A_TIME.lock().await;
    private_folder(FOLDER, accounts::ROOT)?;
    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    let path = Path::new(FOLDER).join(format!("{time}-{label}.{EXTENSION}"));
    save_snapshot(store, &path).await?;
    let newest = path.clone();
    spawn_blocking(move || prune(FOLDER.as_ref(), &newest)).await?.with_context(|| format!("pruning {FOLDER}"))?;
    Ok(path)
}

/// The file appears only once it is whole and verified.
pub async fn save_snapshot(store: &Store, path: &Path) -> anyhow::Result<()> {
    let mut chunks = pin!(snapshot(store).await?);
    let save = async {
        let staged = SnapshotFile::create(path)?;
        let mut file = tokio::fs::File::from_std(staged.file().try_clone()?);
        while let Some(chunk) = chunks.try_next().await? {
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        anyhow::Ok(spawn_blocking(move || staged.commit()).await??)
    };
    save.await.with_context(|| format!("saving a snapshot of etcd as {}", path.display()))?;
    tracing::info!("saved a snapshot of etcd as {}", path.display());
    Ok(())
}

fn check_label(label: &str) -> anyhow::Result<()> {
    let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte));
    ensure!(
        is_plain && (1..=LONGEST_LABEL).contains(&label.len()),
        "a snapshot's label is 1 to {LONGEST_LABEL} letters, digits and any of - _ . +"
    );
    Ok(())
}

/// The newest is named, since a clock that was set back makes it sort first.
fn prune(folder: &Path, newest: &Path) -> std::io::Result<()> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    let others = paths.into_iter().filter(|path| path != newest);
    let (mut older, leftovers): (Vec<_>, Vec<_>) =
        others.partition(|path| path.extension() == Some(EXTENSION.as_ref()));
    older.sort();
    older.into_iter().rev().skip(KEPT - 1).chain(leftovers).try_for_each(fs::remove_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_few_stay_even_after_the_clock_was_set_back() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["1970-new.db", "2024-a.db", "2025-b.db", "2026-c.db", ".partial-snapshot-x"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        prune(folder.path(), &folder.path().join("1970-new.db")).unwrap();
        let mut left: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, ["1970-new.db", "2025-b.db", "2026-c.db"]);
    }

    #[test]
    fn a_label_cannot_leave_the_folder() {
        check_label("kubernetes-1.33.4").unwrap();
        for bad in ["", "../x", "a b", "a\n", &"x".repeat(65)] {
            assert!(check_label(bad).is_err(), "{bad:?}");
        }
    }
}
