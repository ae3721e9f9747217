//! Downloads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::tls::{RootCerts, TlsConfig};

use crate::digest;

/// Several times the largest package. A download is checked in memory, before anything parses it.
const SIZE_LIMIT: u64 = 512 << 20;
const ATTEMPTS: u32 = 3;

pub struct Client(ureq::Agent);

impl Client {
    pub fn new() -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            .timeout_recv_body(Some(Duration::from_secs(1800)));
        Self(config.build().into())
    }

    pub fn get(&self, url: &str) -> Result<Vec<u8>> {
        let mut attempt = 1;
        loop {
            let response = self.0.get(url).call();
            match response.and_then(|response| response.into_body().with_config().limit(SIZE_LIMIT).read_to_vec()) {
                Err(ureq::Error::Io(_) | ureq::Error::Timeout(_) | ureq::Error::StatusCode(500..))
                    if attempt < ATTEMPTS =>
                {
                    std::thread::sleep(Duration::from_secs(attempt.into()));
                    attempt += 1;
                }
                result => return result.with_context(|| format!("downloading {url}")),
            }
        }
    }

    pub fn get_verified(&self, url: &str, sha256: &str) -> Result<Vec<u8>> {
        let content = self.get(url)?;
        digest::verify(&content, sha256).with_context(|| format!("refusing {url}"))?;
        Ok(content)
    }
}
