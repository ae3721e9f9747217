//! The key that signs upgrade files.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use corten_upgrade::SigningKey;

/// A key that is named must exist: a new one in its place would sign releases that no node accepts.
pub fn load(named: Option<&Path>) -> Result<SigningKey> {
    let path = named.map_or_else(default_key, |path| Ok(path.to_owned()))?;
    let read = || anyhow::Ok(SigningKey::from_pem(fs::read(&path)?)?);
    read().with_context(|| format!("reading the signing key {}", path.display()))
}

/// Makes it the first time.
fn default_key() -> Result<PathBuf> {
    let base = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".config")));
    let folder = base.context("there is no home folder for the signing key; set SIGNING_KEY")?.join("corten");
    // Two first builds at once must end up with one key.
    let lock = || -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let folder = File::open(&folder)?;
        folder.lock().map(|()| folder)
    };
    let _lock = lock().with_context(|| format!("opening {}", folder.display()))?;
    let path = folder.join("signing.key");
    if path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        corten_node::fs::replace(&path, SigningKey::generate_pem()?.as_bytes(), 0o600, None)?;
        eprintln!("Made the signing key {}. Keep it: nodes accept only upgrades signed with it", path.display());
    }
    Ok(path)
}
