//! Debian's registry with TLS and a password, on the loopback of a sandbox node, where an isolated node can reach it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use corten_pki::{CertificateAuthority, KeyAlgorithm, LeafRequest, Usage};
use serde_json::{Value, json};

use super::registry_server::RegistryServer;
use super::{Cluster, Program};

pub struct NodeRegistry {
    server: RegistryServer,
    /// PEM.
    pub ca: String,
}

/// The node's process is its keeper, and the node's own processes descend from it.
fn network_of(pid: &str) -> Option<String> {
    let network = format!("/proc/{pid}/ns/net");
    if fs::read_link(&network).ok()? != fs::read_link("/proc/self/ns/net").ok()? {
        return Some(network);
    }
    let is_child = |child: &String| {
        fs::read_to_string(format!("/proc/{child}/status")).is_ok_and(|it| it.contains(&format!("\nPPid:\t{pid}\n")))
    };
    let processes = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    processes.filter(is_child).find_map(|child| network_of(&child))
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().context("no folder")?)?;
    Ok(fs::write(path, content)?)
}

impl NodeRegistry {
    pub const HOST: &str = "127.0.0.1:5000";
    pub const USER: &str = "puller";
    /// It tries the quoting of every file that it passes through.
    pub const PASSWORD: &str = r#"pa"ss\ word"#;
    const PASSWORD_BCRYPT: &str = "$2b$04$cortentestcortentestc.B4LFQaqeFs3kprzPBIBlTEDAOn0icuy";

    pub fn start(cluster: &Cluster) -> Result<Self> {
        let (env, now) = (cluster.env, SystemTime::now());
        let ca = CertificateAuthority::generate(Some("registry"), KeyAlgorithm::EcdsaP256, now)?;
        let request = LeafRequest::new("registry", Usage::Server, Duration::from_hours(24));
        let server = ca.issue(&request.sans("127.0.0.1".parse()), now)?;
        env.write("registry.pem", server.certificate.pem() + &server.key.pem())?;
        env.write("registry.users", format!("{}:{}\n", Self::USER, Self::PASSWORD_BCRYPT))?;
        let settings = json!({
            "http": { "addr": Self::HOST, "tls": { "certificate": "registry.pem", "key": "registry.pem" } },
            "auth": { "htpasswd": { "realm": "test", "path": "registry.users" } },
        });
        let keeper = cluster.node().pid.context("the node is off")?.to_string();
        let network = network_of(&keeper).context("the node has no network namespace")?;
        let program = Program::new("nsenter").arg(format!("--net={network}")).arg(env.tools.join("docker-registry"));
        Ok(Self { server: RegistryServer::start(env, program, settings)?, ca: ca.certificate().pem() })
    }

    /// Puts the image of an OCI archive where the registry keeps what was pushed.
    pub fn add(&self, archive: &Path, repository: &str, tag: &str) -> Result<()> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(File::open(archive)?).entries()? {
            let (mut entry, mut content) = (entry?, Vec::new());
            if entry.read_to_end(&mut content)? > 0 {
                files.insert(entry.path()?.file_name().unwrap_or_default().to_string_lossy().into_owned(), content);
            }
        }
        let index: Value = serde_json::from_slice(files.get("index.json").context("no index")?)?;
        let manifest = index["manifests"][0]["digest"].as_str().context("no manifest")?;
        let root = self.server.storage.join("docker/registry/v2");
        let link = |folder: String, digest: &str| {
            write(&root.join(format!("repositories/{repository}/{folder}/link")), digest)
        };
        for (hash, content) in files.iter().filter(|(name, _)| name.len() == 64) {
            write(&root.join(format!("blobs/sha256/{}/{hash}/data", &hash[..2])), content)?;
            link(format!("_layers/sha256/{hash}"), &format!("sha256:{hash}"))?;
        }
        link(format!("_manifests/revisions/{}", manifest.replace(':', "/")), manifest)?;
        link(format!("_manifests/tags/{tag}/current"), manifest)
    }
}
