//! Upgrade files in an OCI registry, and plain downloads. Every call blocks.
//!
//! The artifact has one layer, which is the whole file, so a node fetches the chunks that it lacks as byte ranges.
//! Nothing from a registry is trusted: the file's signature and hashes decide.

mod auth;
mod client;
mod download;
mod pull;
mod push;

pub use client::settings as http_settings;
pub use download::download;
pub use pull::Remote;
pub use push::push;

const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// How a registry names content.
fn digest(mut content: impl std::io::Read) -> std::io::Result<String> {
    use sha2::Digest;

    let (mut hash, mut buffer) = (sha2::Sha256::new(), vec![0; 1 << 16]);
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(format!("sha256:{}", hex::encode(hash.finalize()))),
            count => hash.update(&buffer[..count]),
        }
    }
}
