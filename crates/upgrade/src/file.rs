//! Writing and reading a whole file.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::error::within;
use crate::{Error, Header, Manifest, Result, SigningKey, Stored};

/// `parts` is the UKI and then the slot image, as the manifest describes them.
pub fn write(mut out: impl Write, manifest: &Manifest, key: &SigningKey, mut parts: impl Read) -> Result<()> {
    manifest.check()?;
    out.write_all(Header::sign(manifest, key)?.as_bytes())?;
    let (mut written, mut bytes) = (HashSet::new(), Vec::new());
    for chunk in manifest.uki.chunks.iter().chain(&manifest.slot_image.chunks) {
        bytes.resize(chunk.size(), 0);
        parts.read_exact(&mut bytes)?;
        if written.insert(chunk) {
            out.write_all(&bytes)?;
        }
    }
    Ok(out.flush()?)
}

/// A file that is whole and agrees with its own signature. That does not say that its key deserves trust.
pub struct UpgradeFile {
    pub header: Header,
    pub manifest: Manifest,
    pub chunks: Vec<Stored>,
    file: File,
}

impl UpgradeFile {
    /// Checks every byte.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let header = Header::read(&file)?;
        let (manifest, chunks) = header.manifest(&[header.signer()])?;
        Self::check_size(file.metadata()?.len(), &chunks)?;
        let opened = Self { header, manifest, chunks, file };
        opened.chunks.iter().try_for_each(|stored| stored.check(&opened.read(*stored)?))?;
        Ok(opened)
    }

    /// Whether a file of this size ends with the last of its chunks.
    pub fn check_size(size: u64, chunks: &[Stored]) -> Result<()> {
        let expected = chunks.last().map_or(0, |last| last.end());
        if size < expected { Err(Error::Truncated) } else { within("it", size, expected) }
    }

    pub fn read(&self, stored: Stored) -> Result<Vec<u8>> {
        let mut bytes = vec![0; stored.chunk.size()];
        self.file.read_exact_at(&mut bytes, stored.offset)?;
        Ok(bytes)
    }
}
