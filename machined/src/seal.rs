//! Encryption of what must stay secret from those who can read a snapshot or a bucket.
//!
//! The key comes from that of etcd's CA, which every control plane has, no rotation changes and no snapshot holds.
//! A sealed stream is a header with a random salt, and then AES-256-GCM chunks. Each nonce is the chunk's number and
//! whether it is the last, so chunks cannot be dropped or moved. The last chunk is the only short one.

use std::io::{self, Cursor, Read};

use anyhow::Context;
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use corten_config::ControlPlane;

use crate::facts::kubernetes_config;
use crate::runtime::Store;

/// It ends with the format's version.
const MAGIC: &[u8; 8] = b"CORTENS1";
const SALT_BYTES: usize = 32;
const HEADER_BYTES: u64 = (MAGIC.len() + SALT_BYTES) as u64;
const CHUNK_BYTES: u64 = 64 << 10;
const TAG_BYTES: u64 = 16;

#[derive(Clone)]
pub struct Sealer(hmac::Key);

impl Sealer {
    pub fn of(control_plane: &ControlPlane) -> Self {
        Self::new(control_plane.etcd.ca.key().to_rustls().secret_der())
    }

    pub fn of_node(store: &Store) -> anyhow::Result<Self> {
        let sealer = kubernetes_config(store).and_then(|active| active.config.control_plane.as_ref().map(Self::of));
        sealer.context("this node runs no etcd: ask a control plane")
    }

    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    /// A public name that all who have this key agree on.
    pub fn id(&self) -> String {
        hex::encode(&hmac::sign(&self.0, b"id").as_ref()[..8])
    }

    /// Tells whether two secrets are the same, and nothing else about them.
    pub fn fingerprint(&self, secret: &str) -> String {
        hex::encode(hmac::sign(&self.0, format!("fingerprint:{secret}").as_bytes()))
    }

    fn chunks<R>(&self, header: &[u8], source: R, seals: bool) -> io::Result<Chunks<R>> {
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&self.0, header).as_ref()).map_err(io::Error::other)?;
        let ready = Cursor::new(if seals { header.to_vec() } else { Vec::new() });
        Ok(Chunks { key: LessSafeKey::new(key), source, seals, next: Some(0), ready })
    }

    pub fn sealing<R: Read>(&self, plain: R) -> io::Result<Chunks<R>> {
        let salt = corten_pki::random_bytes::<SALT_BYTES>().map_err(io::Error::other)?;
        self.chunks(&[&MAGIC[..], &salt].concat(), plain, true)
    }

    /// Gives only bytes that are authentic, and fails rather than end early.
    pub fn opening<R: Read>(&self, mut sealed: R) -> io::Result<Chunks<R>> {
        let mut header = Vec::new();
        sealed.by_ref().take(HEADER_BYTES).read_to_end(&mut header)?;
        if !header.starts_with(MAGIC) {
            return Err(io::Error::other("it is damaged, or from a later release"));
        }
        self.chunks(&header, sealed, false)
    }

    pub fn seal(&self, text: &str) -> io::Result<Vec<u8>> {
        let mut sealed = Vec::new();
        self.sealing(text.as_bytes())?.read_to_end(&mut sealed)?;
        Ok(sealed)
    }

    pub fn open(&self, sealed: &[u8]) -> io::Result<String> {
        io::read_to_string(self.opening(sealed)?)
    }
}

pub fn sealed_size(plain: u64) -> u64 {
    HEADER_BYTES + plain + (plain / CHUNK_BYTES + 1) * TAG_BYTES
}

pub fn plain_size(sealed: u64) -> u64 {
    let body = sealed.saturating_sub(HEADER_BYTES);
    body.saturating_sub((body / (CHUNK_BYTES + TAG_BYTES) + 1) * TAG_BYTES)
}

pub struct Chunks<R> {
    key: LessSafeKey,
    source: R,
    seals: bool,
    /// The number of the next chunk, unless the last is done.
    next: Option<u64>,
    ready: Cursor<Vec<u8>>,
}

impl<R: Read> Chunks<R> {
    fn convert(&mut self, number: u64) -> io::Result<()> {
        let mut chunk = std::mem::take(&mut self.ready).into_inner();
        chunk.clear();
        let whole = if self.seals { CHUNK_BYTES } else { CHUNK_BYTES + TAG_BYTES };
        let is_last = (self.source.by_ref().take(whole).read_to_end(&mut chunk)? as u64) < whole;
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&number.to_be_bytes());
        nonce[11] = is_last.into();
        let nonce = Nonce::assume_unique_for_key(nonce);
        if self.seals {
            self.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut chunk).map_err(io::Error::other)?;
        } else {
            let refused = |_| io::Error::other("it is damaged, or was sealed under another cluster.etcd.ca");
            let length = self.key.open_in_place(nonce, Aad::empty(), &mut chunk).map_err(refused)?.len();
            chunk.truncate(length);
        }
        (self.next, self.ready) = ((!is_last).then_some(number + 1), Cursor::new(chunk));
        Ok(())
    }
}

impl<R: Read> Read for Chunks<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(number) = self.next.filter(|_| self.ready.position() == self.ready.get_ref().len() as u64) {
            self.convert(number)?;
        }
        self.ready.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_stream_opens_and_only_with_its_key() {
        let (sealer, chunk) = (Sealer::new(b"ours"), usize::try_from(CHUNK_BYTES).unwrap());
        for length in [0, 1, chunk - 1, chunk, chunk + 1, 3 * chunk] {
            let text = "x".repeat(length);
            let sealed = sealer.seal(&text).unwrap();
            assert_eq!(sealer.open(&sealed).unwrap(), text);
            assert_eq!(sealed_size(length as u64), sealed.len() as u64);
            assert_eq!(plain_size(sealed.len() as u64), length as u64);
            assert!(Sealer::new(b"theirs").open(&sealed).is_err());
            for cut in [0, 20, 40, 40 + chunk + 16, sealed.len() - 16, sealed.len() - 1] {
                let Some(byte) = sealed.get(cut) else { continue };
                assert!(sealer.open(&sealed[..cut]).is_err(), "{length} cut at {cut}");
                assert!(sealer.open(&[&sealed[..cut], &[!byte], &sealed[cut + 1..]].concat()).is_err());
            }
        }
    }

    /// Made with another implementation of HMAC and AES-GCM.
    #[test]
    fn format_1_opens() {
        let sealer = Sealer::new(b"ours");
        let chunk = hex::decode("ad10945c3433c316848f3a7c5601323e53e1586ce71a25e1").unwrap();
        assert_eq!(sealer.open(&[&b"CORTENS1"[..], &[0; 32], &chunk].concat()).unwrap(), "a policy");
        assert_eq!(sealer.id(), "a560915e09699d4d");
    }
}
