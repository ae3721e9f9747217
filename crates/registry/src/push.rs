//! Publishing an upgrade file.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_config::{ImageRef, Registries, RegistryEndpoint};
use corten_upgrade::{MEDIA_TYPE, UpgradeFile};
use http::Method;
use http::header::{CONTENT_TYPE, LOCATION};
use serde_json::json;
use ureq::AsSendBody;

use crate::client::{Client, success};
use crate::{OCI_MANIFEST, digest};

const EMPTY_CONFIG: &[u8] = b"{}";

/// Checks the file, uploads it, and returns the digest by which it can be pulled.
pub fn push(path: &Path, image: &ImageRef, endpoint: &RegistryEndpoint) -> Result<String> {
    ensure!(image.digest.is_none(), "give a tag, not a digest: the push prints the digest");
    let release = UpgradeFile::open(path).with_context(|| format!("checking {}", path.display()))?.manifest;
    let mut client = Client::new(&Registries::default(), endpoint, image, "pull,push")?;
    let config = upload(&mut client, || Ok(EMPTY_CONFIG))?;
    let layer = upload(&mut client, || File::open(path))?;
    let title = format!("corten-{}.upgrade", release.flavour);
    let manifest = serde_json::to_vec(&json!({
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "artifactType": MEDIA_TYPE,
        "config": { "mediaType": "application/vnd.oci.empty.v1+json", "digest": config, "size": EMPTY_CONFIG.len() },
        "layers": [{
            "mediaType": MEDIA_TYPE,
            "digest": layer,
            "size": path.metadata()?.len(),
            "annotations": { "org.opencontainers.image.title": title },
        }],
        "annotations": { "org.opencontainers.image.version": release.version },
    }))?;
    let url = client.url(&format!("manifests/{}", image.tag.as_deref().unwrap_or("latest")))?;
    success(client.send(&Method::PUT, &url, &[(CONTENT_TYPE, OCI_MANIFEST)], || Ok(&manifest))?)?;
    Ok(digest(&manifest[..])?)
}

/// Returns the blob's digest. It sends nothing that the registry already has.
fn upload<B: AsSendBody + io::Read>(client: &mut Client, open: impl Fn() -> io::Result<B>) -> Result<String> {
    let digest = digest(open()?)?;
    if client.send(&Method::HEAD, &client.url(&format!("blobs/{digest}"))?, &[], || Ok(()))?.status().is_success() {
        return Ok(digest);
    }
    let start = client.url("blobs/uploads/")?;
    let reply = success(client.send(&Method::POST, &start, &[], || Ok(""))?)?;
    let mut url =
        start.join(reply.headers().get(LOCATION).context("the registry gave no place to upload")?.to_str()?)?;
    url.query_pairs_mut().append_pair("digest", &digest);
    success(client.send(&Method::PUT, &url, &[(CONTENT_TYPE, "application/octet-stream")], open)?)?;
    Ok(digest)
}
