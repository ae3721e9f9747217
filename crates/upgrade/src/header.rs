//! The signed start of the file: magic, format, manifest size, key, manifest, signature.

use std::io::Read;

use crate::error::within;
use crate::{Error, Manifest, PublicKey, Result, SigningKey, Stored};

const MAGIC: &[u8] = b"CORTENUP";
const FORMAT: u32 = 1;
const FORMAT_AT: usize = 8;
const MANIFEST_SIZE_AT: usize = 12;
const KEY_AT: usize = 16;
const MANIFEST_AT: usize = 48;
const SIGNATURE_BYTES: usize = 64;

/// Enough to list the chunks of a full slot, and little enough for one gRPC message.
pub const MAX_HEADER_BYTES: usize = 3 << 20;

/// A header whose signature matches the key that it names. Whether to trust that key is up to [`Self::manifest`].
pub struct Header(Vec<u8>);

fn field<const SIZE: usize>(bytes: &[u8], at: usize) -> [u8; SIZE] {
    std::array::from_fn(|index| bytes[at + index])
}

impl Header {
    /// How much of a file [`Self::size`] needs.
    pub const PREFIX_BYTES: usize = MANIFEST_AT;

    pub fn sign(manifest: &Manifest, key: &SigningKey) -> Result<Self> {
        let json = serde_json::to_vec(manifest).map_err(|error| Error::Manifest(error.to_string()))?;
        let size = u32::try_from(json.len()).unwrap_or(u32::MAX);
        let signed = [MAGIC, &FORMAT.to_le_bytes(), &size.to_le_bytes(), &key.public_key().0, &json].concat();
        Self::size(&signed)?;
        Ok(Self([&signed, key.sign(&signed).as_ref()].concat()))
    }

    /// The size of the header of a file that starts with `prefix`.
    pub fn size(prefix: &[u8]) -> Result<usize> {
        if !prefix.iter().zip(MAGIC).all(|(found, expected)| found == expected) {
            return Err(Error::NotAnUpgrade);
        }
        if prefix.len() < Self::PREFIX_BYTES {
            return Err(Error::Truncated);
        }
        let format = u32::from_le_bytes(field(prefix, FORMAT_AT));
        if format != FORMAT {
            return Err(Error::Format(format));
        }
        let size = MANIFEST_AT + u32::from_le_bytes(field(prefix, MANIFEST_SIZE_AT)) as usize + SIGNATURE_BYTES;
        within("its header", size as u64, MAX_HEADER_BYTES as u64).map(|()| size)
    }

    /// Reads the header and no more.
    pub fn read(mut file: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        file.by_ref().take(Self::PREFIX_BYTES as u64).read_to_end(&mut bytes)?;
        bytes.resize(Self::size(&bytes)?, 0);
        file.read_exact(&mut bytes[Self::PREFIX_BYTES..])?;
        let header = Self(bytes);
        let (signed, signature) = header.split();
        if signature.iter().all(|byte| *byte == 0) {
            return Err(Error::Unsigned);
        }
        if header.signer().signed(signed, signature) { Ok(header) } else { Err(Error::Signature) }
    }

    fn split(&self) -> (&[u8], &[u8]) {
        self.0.split_at(self.0.len() - SIGNATURE_BYTES)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn signer(&self) -> PublicKey {
        PublicKey(field(&self.0, KEY_AT))
    }

    /// The manifest, and the chunks that follow the header. Nothing is parsed unless a trusted key signed it.
    pub fn manifest(&self, trusted: &[PublicKey]) -> Result<(Manifest, Vec<Stored>)> {
        if !trusted.contains(&self.signer()) {
            return Err(Error::Untrusted(self.signer()));
        }
        let json = &self.split().0[MANIFEST_AT..];
        let manifest: Manifest = serde_json::from_slice(json).map_err(|error| Error::Manifest(error.to_string()))?;
        manifest.check()?;
        let layout = manifest.layout(self.0.len());
        Ok((manifest, layout))
    }
}
