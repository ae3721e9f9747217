//! A JSON file in STATE, with a format version. It outlives EPHEMERAL, and only root reads it.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use corten_node::paths;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub fn load<T: DeserializeOwned>(name: &str) -> anyhow::Result<Option<T>> {
    let bytes = match std::fs::read(Path::new(paths::STATE).join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("reading {name} in STATE"))?,
    };
    // serde's own message could quote a key.
    let damaged = || format!("{name} in STATE is damaged");
    let file: Versioned<serde_json::Value> = serde_json::from_slice(&bytes).ok().with_context(damaged)?;
    ensure!(file.format == FORMAT, "{name} in STATE has format {}, from a later release", file.format);
    serde_json::from_value(file.content).ok().with_context(damaged).map(Some)
}

pub async fn save(name: &str, content: impl Serialize) -> anyhow::Result<()> {
    let (path, bytes) =
        (Path::new(paths::STATE).join(name), serde_json::to_vec(&Versioned { format: FORMAT, content })?);
    tokio::task::spawn_blocking(move || corten_node::fs::ensure(&path, &bytes, 0o600, None)).await??;
    Ok(())
}
