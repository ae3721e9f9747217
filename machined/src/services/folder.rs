//! The files that one service reads, in memory and open to its user alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use corten_node::accounts::Account;
use corten_pki::{Certificate, CertificateAuthority, Identity, LeafRequest};
use sha2::{Digest, Sha256};

pub const SERVICE_FOLDERS: &str = "/run/corten/services";

/// Of every certificate that a node issues to itself. Each is renewed at half of it.
pub const LEAF_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// A certificate and its key share a file, so that nobody sees one renewed without the other.
pub fn read_identity(path: &str) -> anyhow::Result<Identity> {
    let pem = fs::read_to_string(path).with_context(|| format!("reading {path}"))?;
    let key_start = pem.rfind("-----BEGIN").unwrap_or_default();
    Ok(Identity::from_pem(&pem[..key_start], &pem[key_start..])?)
}

pub struct ServiceFolder {
    path: String,
    owner: u32,
    digest: Sha256,
}

impl ServiceFolder {
    pub fn open(service: &str, owner: Account) -> anyhow::Result<Self> {
        let path = format!("{SERVICE_FOLDERS}/{service}");
        private_folder(&path, owner)?;
        Ok(Self { path, owner: owner.id, digest: Sha256::new() })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    fn store(&self, name: &str, content: &[u8]) -> anyhow::Result<String> {
        let path = self.path(name);
        corten_node::fs::ensure(Path::new(&path), content, 0o400, Some(self.owner))?;
        Ok(path)
    }

    /// Writes a file that the service reads only at its start, and returns its path.
    pub fn file(&mut self, name: &str, content: impl AsRef<[u8]>) -> anyhow::Result<String> {
        self.digest.update(Sha256::digest(content.as_ref()));
        self.store(name, content.as_ref())
    }

    /// With sorted keys: clients reorder those of a config, which is no cause to restart.
    pub fn json(&mut self, name: &str, mut content: serde_json::Value) -> anyhow::Result<String> {
        content.sort_all_objects();
        self.file(name, content.to_string())
    }

    /// Like [`Self::json`], where a change to the key `late` can wait for the next start.
    pub fn json_but(&mut self, name: &str, mut content: serde_json::Value, late: &str) -> anyhow::Result<String> {
        content.sort_all_objects();
        let path = self.store(name, content.to_string().as_bytes())?;
        content[late].take();
        self.digest.update(Sha256::digest(content.to_string()));
        Ok(path)
    }

    pub fn trusted<'a>(
        &mut self,
        name: &str,
        cas: impl IntoIterator<Item = &'a Certificate>,
    ) -> anyhow::Result<String> {
        self.file(name, cas.into_iter().map(Certificate::pem).collect::<String>())
    }

    /// Keeps a certificate issued and fresh. etcd and Kubernetes reload theirs, so it is no cause to restart.
    pub fn identity(&self, name: &str, ca: &CertificateAuthority, request: &LeafRequest) -> anyhow::Result<String> {
        let (path, now) = (self.path(name), SystemTime::now());
        if read_identity(&path).is_ok_and(|current| ca.suits(&current, request, now)) {
            return Ok(path);
        }
        let issued = ca.issue(request, now).with_context(|| format!("issuing {path}"))?;
        self.issued(name, &issued)
    }

    /// Like [`Self::identity`], for a certificate that is already made.
    pub fn issued(&self, name: &str, identity: &Identity) -> anyhow::Result<String> {
        self.chain(name, identity, [])
    }

    /// With certificates to send along.
    pub fn chain<'a>(
        &self,
        name: &str,
        identity: &'a Identity,
        issuers: impl IntoIterator<Item = &'a Certificate>,
    ) -> anyhow::Result<String> {
        let chain: String = [&identity.certificate].into_iter().chain(issuers).map(Certificate::pem).collect();
        self.store(name, (chain + &identity.key.pem()).as_bytes())
    }

    /// For a file that is already there, and that the service does not reload.
    pub fn restart_with(&mut self, path: &str) -> anyhow::Result<()> {
        fs::read(path).map(|content| self.digest.update(content)).with_context(|| format!("reading {path}"))
    }

    /// For [`super::Program::files_digest`].
    pub fn digest(self) -> String {
        hex::encode(self.digest.finalize())
    }
}

/// Makes a folder that only `owner` can enter.
pub fn private_folder(path: &str, owner: Account) -> anyhow::Result<()> {
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)))
        .and_then(|()| chown(path, Some(owner.id), Some(owner.id)))
        .with_context(|| format!("preparing {path}"))
}
