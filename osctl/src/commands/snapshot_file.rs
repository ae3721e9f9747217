//! Saving a snapshot of etcd that a node sends.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use corten_api::common::Data;
use corten_node::etcd_snapshot::SnapshotFile;
use tokio::signal::unix::{SignalKind, signal};
use tonic::{Response, Status, Streaming};

/// Returns the snapshot's size.
pub async fn download(
    call: impl Future<Output = Result<Response<Streaming<Data>>, Status>>,
    path: &Path,
) -> Result<u64> {
    ensure!(path != "-", "a snapshot is checked before it is handed over, so it needs a file");
    // Replace what a link points to, not the link.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    ensure!(fs::metadata(&path).ok().is_none_or(|it| it.is_file()), "{} is not a regular file", path.display());
    let writing = || format!("writing {}", path.display());
    let staged = SnapshotFile::create(&path).with_context(writing)?;
    let mut chunks = call.await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        staged.file().write_all(&chunk.bytes).with_context(writing)?;
    }
    staged.commit().with_context(writing)
}

pub async fn until_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Cancel safety: dropping a download is what removes its unfinished file.
    tokio::select! {
        outcome = work => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("interrupted"),
    }
}
