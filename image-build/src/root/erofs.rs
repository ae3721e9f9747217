//! The root file system, in two layers so that a change to our programs compresses only them.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::digest;
use crate::tools::{Tools, run};
use crate::tree::Tree;

/// lz4 is the cheapest to read. Large clusters compress better, so dm-verity has less to hash.
const OPTIONS: [&str; 7] =
    ["--tar=f", "-b4096", "-zlz4hc,9", "-C65536", "-T0", "-Uc0a7e4f5-5d1c-4b6e-9f53-7a2e8c41d0b9", "--quiet"];

/// Writes a file system that holds both trees. `base` is compressed once and cached.
pub fn write(image: &Path, base: &Tree, top: &Tree, tools: &Tools, cache: &Cache) -> Result<()> {
    let key = digest::sha256(format!("{} {} {OPTIONS:?}", base.fingerprint(), tools.fingerprint()));
    let entry = cache.folder(&format!("base-{key}"), |entry| {
        eprintln!("Compressing the packages");
        add_layer(&entry.join("base.erofs"), base, "--clean=data", tools)
    })?;
    fs::copy(entry.join("base.erofs"), image).with_context(|| format!("writing {}", image.display()))?;
    add_layer(image, top, "--incremental=data", tools)
}

fn add_layer(image: &Path, tree: &Tree, mode: &str, tools: &Tools) -> Result<()> {
    let archive = image.with_extension("tar");
    tree.write_tar(BufWriter::with_capacity(1 << 20, File::create(&archive)?))?.into_inner()?;
    let mut mkfs = tools.command("mkfs.erofs", "mkfs.erofs")?;
    // It spools the files once more, and /tmp may be a small tmpfs.
    mkfs.env("TMPDIR", image.with_file_name(""));
    run("mkfs.erofs", mkfs.args(OPTIONS).arg(mode).args([image, &archive]))?;
    Ok(fs::remove_file(archive)?)
}
