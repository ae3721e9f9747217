//! Building the OS image, and importing container images.

use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, Result};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Samples;
use crate::harness::{Cluster, Env, Program};

const RUNS: usize = 3;

pub fn rebuild(env: &Env) -> Result<()> {
    let program = std::env::current_exe()?;
    let (built, binaries) = (program.parent().context("this program has no folder")?, env.home());
    for name in ["init", "machined", "apid", "pause"] {
        fs::copy(built.join(name), binaries.join(name))
            .with_context(|| format!("{name} is not beside this program"))?;
    }
    let build = || {
        // Bytes after the end of a program change its hash and nothing else.
        File::options().append(true).open(binaries.join("machined"))?.write_all(&fastrand::u64(..).to_le_bytes())?;
        let build = Program::new(built.join("image-build")).words("build --binaries").arg(&binaries);
        Ok(build.arg("--out").arg(binaries.join("out")).succeed()?.took)
    };
    build()?;
    Samples::take(RUNS, build)?.print("image rebuild after a change to machined, without compiling");
    Ok(())
}

pub fn import(cluster: &Cluster) -> Result<()> {
    for mebibytes in [2, 256] {
        let samples = Samples::take(RUNS, || {
            cluster.env.write("image.tar", random_image(mebibytes << 20)?)?;
            Ok(cluster.osctl("image import image.tar").succeed()?.took)
        });
        samples?.print(&format!("{}: `osctl image import`, {mebibytes} MiB", cluster.provisioner));
    }
    Ok(())
}

/// A docker archive whose one layer no node has seen.
fn random_image(size: usize) -> Result<Vec<u8>> {
    let mut content = vec![0; size];
    fastrand::fill(&mut content);
    let layer = archive(&[("content", &content)])?;
    let digest = hex::encode(Sha256::digest(&layer));
    let rootfs = json!({ "type": "layers", "diff_ids": [format!("sha256:{digest}")] });
    let config = json!({ "architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs }).to_string();
    let name = format!("corten.test/random:{digest}");
    let manifest = json!([{ "Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"] }]).to_string();
    archive(&[("layer.tar", &layer), ("config.json", config.as_bytes()), ("manifest.json", manifest.as_bytes())])
}

fn archive(files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        builder.append_data(&mut header, name, *content)?;
    }
    Ok(builder.into_inner()?)
}
