//! Container images of one layer, as OCI archives.

use anyhow::Result;
use serde_json::{Value, json};

use crate::digest;
use crate::tree::Tree;

pub struct Image {
    blobs: Tree,
    manifest: Value,
}

impl Image {
    /// `config` is the `config` object of the OCI image configuration.
    pub fn new(files: &Tree, config: Value) -> Result<Self> {
        let mut blobs = Tree::default();
        let mut add = |kind: &str, content: Vec<u8>| -> Result<Value> {
            let (sha256, size) = (digest::sha256(&content), content.len());
            blobs.add_file(format!("/blobs/sha256/{sha256}"), content)?;
            let media_type = format!("application/vnd.oci.image.{kind}");
            Ok(json!({ "mediaType": media_type, "digest": format!("sha256:{sha256}"), "size": size }))
        };
        // The root is compressed already, and a plain layer is faster to import.
        let layer = add("layer.v1.tar", files.write_tar(Vec::new())?)?;
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": config,
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": add("config.v1+json", serde_json::to_vec(&config)?)?,
            "layers": [layer],
        });
        let manifest = add("manifest.v1+json", serde_json::to_vec(&manifest)?)?;
        Ok(Self { blobs, manifest })
    }

    /// `sha256:` and the manifest's hash.
    pub fn digest(&self) -> &str {
        self.manifest["digest"].as_str().unwrap_or_default()
    }

    pub fn into_archive(mut self, name: &str) -> Result<Vec<u8>> {
        self.manifest["platform"] = json!({ "architecture": "amd64", "os": "linux" });
        self.manifest["annotations"] =
            json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": name });
        let index = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": [self.manifest],
        });
        self.blobs.add_file("/index.json", index.to_string())?;
        self.blobs.add_file("/oci-layout", json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
        self.blobs.write_tar(Vec::new())
    }
}
