//! A registry of releases on the host's loopback, for virtual machines.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::registry_server::RegistryServer;
use super::releases::built;
use super::{Env, PATIENCE, Program, Release, retry};

/// What nodes call it. No name server knows this name: their config has a mirror for it.
const NAME: &str = "registry.test";
/// Where a virtual machine finds a `--host-port`.
const HOST_FROM_VM: &str = "10.0.2.100";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Registry {
    _server: RegistryServer,
    address: SocketAddr,
    agent: ureq::Agent,
}

impl Registry {
    pub fn start(env: &Env) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let settings = json!({ "http": { "addr": address } });
        let server = RegistryServer::start(env, Program::new(env.tools.join("docker-registry")), settings)?;
        let registry =
            Self { _server: server, address, agent: ureq::Agent::config_builder().proxy(None).build().into() };
        retry(PATIENCE / 15, || Ok(registry.agent.get(format!("http://{address}/v2/")).call()?))?;
        Ok(registry)
    }

    /// The flags of `cluster create` with which a virtual machine reaches it, and nothing else.
    pub fn cluster_flags(&self) -> String {
        let port = self.address.port();
        let mirror = json!({ "endpoints": [format!("http://{HOST_FROM_VM}:{port}")], "skipFallback": true });
        let patch = json!({ "machine": { "registries": { "mirrors": { NAME: mirror } } } });
        format!("--host-port {port} --config-patch {patch}")
    }

    /// Gives the name by which a node pulls it.
    pub fn push_release(&self, release: &Release) -> Result<String> {
        let push = Program::new(built("image-build")?).arg("push").arg(release.file());
        push.arg(format!("{}/corten:{}", self.address, release.version)).run()?;
        Ok(format!("{NAME}/corten:{}", release.version))
    }

    /// Publishes any bytes as the one layer of an image.
    pub fn push_layer(&self, tag: &str, media_type: &str, layer: &[u8]) -> Result<String> {
        let config = self.upload("application/vnd.oci.image.config.v1+json", b"{}")?;
        let layers = [self.upload(media_type, layer)?];
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
        let put = self.agent.put(format!("http://{}/v2/corten/manifests/{tag}", self.address));
        put.content_type(MANIFEST).send(manifest.to_string())?;
        Ok(format!("{NAME}/corten:{tag}"))
    }

    /// Gives the blob's descriptor.
    fn upload(&self, media_type: &str, blob: &[u8]) -> Result<Value> {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(blob)));
        let started = self.agent.post(format!("http://{}/v2/corten/blobs/uploads/", self.address)).send_empty()?;
        let place = started.headers().get("location").context("the registry gave no place to upload")?;
        self.agent.put(place.to_str()?).query("digest", &digest).send(blob)?;
        Ok(json!({ "mediaType": media_type, "digest": digest, "size": blob.len() }))
    }
}
