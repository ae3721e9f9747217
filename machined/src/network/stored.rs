//! JSON files that carry a format version.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let Versioned::<serde_json::Value> { version, data } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "it has format {version}, and this release reads format {VERSION}");
        Ok(Some(serde_json::from_value(data)?))
    };
    read().with_context(|| format!("reading {}", path.display()))
}

/// For files in `/run`, without which machined can still carry on.
pub fn load_or_default<T: DeserializeOwned + Default>(path: &Path) -> T {
    load(path).inspect_err(|error| tracing::warn!("starting afresh: {error:#}")).ok().flatten().unwrap_or_default()
}

pub fn save(path: &Path, data: &impl Serialize) -> Result<()> {
    corten_node::fs::ensure(path, &serde_json::to_vec(&Versioned { version: VERSION, data })?, 0o600, None)?;
    Ok(())
}
