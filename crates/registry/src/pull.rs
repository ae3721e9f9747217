//! Reading parts of an upgrade file from a registry.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corten_config::{ImageRef, Registries};
use corten_upgrade::{Header, MEDIA_TYPE, Stored};
use http::header::{ACCEPT, CONTENT_RANGE, RANGE};
use http::{Method, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::client::{Client, read_document, success};
use crate::{OCI_MANIFEST, digest};

/// Asking for these too gets a container image named as one, and not reported as missing.
const OTHER_MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";
/// How many times in a row a transfer may break off without gaining a chunk.
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Artifact {
    #[serde(default)]
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
}

/// An upgrade file at the first endpoint that has it.
pub struct Remote {
    pub header: Header,
    pub size: u64,
    blob: Blob,
}

fn is_talos_installer(image: &ImageRef) -> bool {
    let path = image.path();
    let in_project = ["siderolabs/installer", "talos-systems/installer"].iter().any(|name| path.starts_with(name));
    image.registry().eq_ignore_ascii_case("factory.talos.dev") || in_project
}

impl Remote {
    pub fn open(registries: &Registries, image: &ImageRef) -> Result<Self> {
        ensure!(
            !is_talos_installer(image),
            "{image} is Talos's installer, which would replace Corten; give an image from `image-build push`"
        );
        let mut failures = Vec::new();
        for endpoint in registries.endpoints(image.registry()) {
            match Client::new(registries, &endpoint, image, "pull").and_then(|client| Self::find(client, image)) {
                Ok(remote) => return Ok(remote),
                Err(error) => failures.push(format!("from {}: {error:#}", endpoint.api)),
            }
        }
        ensure!(!failures.is_empty(), "{image} does not start with a registry's host");
        bail!("fetching {image} {}", failures.join("; and "))
    }

    fn find(mut client: Client, image: &ImageRef) -> Result<Self> {
        let pinned = image.digest.as_deref().map(str::to_ascii_lowercase);
        let url =
            client.url(&format!("manifests/{}", pinned.as_deref().or(image.tag.as_deref()).unwrap_or("latest")))?;
        let accept = [(ACCEPT, &*format!("{OCI_MANIFEST}, {OTHER_MANIFESTS}"))];
        let json = read_document(success(client.send(&Method::GET, &url, &accept, || Ok(()))?)?)?;
        let found = digest(&json[..])?;
        ensure!(pinned.is_none_or(|pinned| pinned == found), "the registry sent {found}, and not the digest asked for");
        let artifact: Artifact = serde_json::from_slice(&json).context("the reply is not an OCI manifest")?;
        let layer = artifact.layers.into_iter().find(|layer| layer.media_type == MEDIA_TYPE);
        let layer = layer.context("it is not a Corten upgrade; give an image from `image-build push`")?;
        let is_digest = layer.digest.chars().all(|c| c.is_ascii_alphanumeric() || c == ':');
        ensure!(is_digest, "the digest of its layer is malformed");

        let mut blob = Blob { url: client.url(&format!("blobs/{}", layer.digest))?, client };
        let mut prefix = Vec::new();
        blob.read(0..Header::PREFIX_BYTES as u64)?.read_to_end(&mut prefix)?;
        let header = Header::read(blob.read(0..Header::size(&prefix)? as u64)?)?;
        Ok(Self { header, size: layer.size, blob })
    }

    /// Calls `take` with each of `wanted`, in order. Neighbours share a request, and a broken transfer is resumed.
    pub fn fetch(&mut self, wanted: &[Stored], mut take: impl FnMut(Stored, &[u8]) -> Result<()>) -> Result<()> {
        for mut run in wanted.chunk_by(|left, right| left.end() == right.offset) {
            let (mut open, mut failures) = (None, 0);
            while let ([next, rest @ ..], Some(last)) = (run, run.last()) {
                let mut bytes = vec![0; next.chunk.size()];
                let reader = open.take().map_or_else(|| self.blob.read(next.offset..last.end()), Ok);
                match reader.and_then(|mut reader| Ok(reader.read_exact(&mut bytes).map(|()| reader)?)) {
                    Ok(reader) => {
                        take(*next, &bytes)?;
                        (open, failures, run) = (Some(reader), 0, rest);
                    }
                    Err(error) => {
                        failures += 1;
                        if failures == ATTEMPTS {
                            return Err(error.context("fetching chunks from the registry"));
                        }
                        std::thread::sleep(RETRY_PAUSE);
                    }
                }
            }
        }
        Ok(())
    }
}

struct Blob {
    client: Client,
    url: Url,
}

impl Blob {
    fn read(&mut self, range: Range<u64>) -> Result<io::Take<ureq::BodyReader<'static>>> {
        let bytes = [(RANGE, &*format!("bytes={}-{}", range.start, range.end - 1))];
        let reply = success(self.client.send(&Method::GET, &self.url, &bytes, || Ok(()))?)?;
        let sent = reply.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        ensure!(
            reply.status() == StatusCode::PARTIAL_CONTENT && sent.starts_with(&format!("bytes {}-", range.start)),
            "the registry does not serve byte ranges; use another, or `osctl upgrade --file`"
        );
        Ok(reply.into_body().into_reader().take(range.end - range.start))
    }
}
