//! SHA-256, as lowercase hex.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

pub fn sha256(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}

pub fn verify(content: &[u8], expected: &str) -> Result<()> {
    let found = sha256(content);
    ensure!(found == expected, "its SHA-256 is {found}, but should be {expected}");
    Ok(())
}
