//! JSON files with a format version, which only root reads.
//!
//! Release 0.1.0 has two layouts, and must still read its files after a fallback: `{"format": 1, ...}` is flat, and
//! `{"version": 1, "data": ...}` is nested. Both are read here.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_node::paths;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Versioned<T> {
    Flat {
        format: u32,
        #[serde(flatten)]
        data: T,
    },
    Nested {
        version: u32,
        data: T,
    },
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // serde's own message could quote a key.
    const DAMAGED: &str = "it is damaged";
    let file: Versioned<Value> = serde_json::from_slice(bytes).ok().context(DAMAGED)?;
    let (Versioned::Flat { format, data } | Versioned::Nested { version: format, data }) = file;
    ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
    serde_json::from_value(data).ok().context(DAMAGED)
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let content = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(anyhow::Error::from).and_then(|bytes| decode(&bytes)),
    };
    content.map(Some).with_context(|| format!("reading {}", path.display()))
}

/// For files in `/run`, without which machined can still carry on.
pub fn read_or_default<T: DeserializeOwned + Default>(path: &Path) -> T {
    read(path).inspect_err(|error| tracing::warn!("starting afresh: {error:#}")).ok().flatten().unwrap_or_default()
}

fn replace(path: &Path, file: &impl Serialize) -> Result<()> {
    corten_node::fs::ensure(path, &serde_json::to_vec(file)?, 0o600, None)?;
    Ok(())
}

pub fn write_nested(path: &Path, data: &impl Serialize) -> Result<()> {
    replace(path, &Versioned::Nested { version: FORMAT, data })
}

pub fn write_flat(path: &Path, data: &impl Serialize) -> Result<()> {
    replace(path, &Versioned::Flat { format: FORMAT, data })
}

/// From STATE, which outlives EPHEMERAL.
pub fn load<T: DeserializeOwned>(name: &str) -> Result<Option<T>> {
    read(&Path::new(paths::STATE).join(name))
}

/// To STATE.
pub async fn save(name: &str, content: impl Serialize) -> Result<()> {
    let (path, data) = (Path::new(paths::STATE).join(name), serde_json::to_value(content)?);
    tokio::task::spawn_blocking(move || write_flat(&path, &data)).await?
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_layouts_keep_their_bytes_and_a_later_format_is_refused() {
        let (folder, data) = (tempfile::tempdir().unwrap(), json!({ "version": "3.6" }));
        let (flat, nested) = (folder.path().join("flat"), folder.path().join("nested"));
        write_flat(&flat, &data).unwrap();
        write_nested(&nested, &data).unwrap();
        for (path, text) in
            [(flat, r#"{"format":1,"version":"3.6"}"#), (nested, r#"{"version":1,"data":{"version":"3.6"}}"#)]
        {
            assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
            assert_eq!(read::<Value>(&path).unwrap().unwrap(), data);
            let later = decode::<Value>(text.replace(":1,", ":2,").as_bytes());
            assert!(later.unwrap_err().to_string().contains("has format 2"));
        }
    }
}
