//! What a release is, and the chunks that it is made of.

use std::collections::HashSet;
use std::io::{self, Read};

use aws_lc_rs::digest::{self, SHA256};
use fastcdc::v2020::StreamCDC;
use serde::{Deserialize, Serialize};

use crate::error::within;
use crate::{Error, Result};

// A node finds chunks by cutting what it runs in the same way. Other sizes would still upgrade, but share nothing.
const MIN_CHUNK_BYTES: usize = 32 << 10;
const AVERAGE_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNK_BYTES: usize = 256 << 10;

/// The EFI partition holds two, and the boot loader.
const MAX_UKI_BYTES: u64 = 240 << 20;
const MAX_SLOT_IMAGE_BYTES: u64 = 2 << 30;
const MAX_LABEL_BYTES: usize = 64;

/// A SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl From<digest::Digest> for Digest {
    fn from(digest: digest::Digest) -> Self {
        Self(std::array::from_fn(|index| digest.as_ref()[index]))
    }
}

/// A piece of a part: its hash and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk(Digest, usize);

impl Chunk {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(digest::digest(&SHA256, bytes).into(), bytes.len())
    }

    pub fn size(self) -> usize {
        self.1
    }
}

/// Calls `each` with the offset and the bytes of every chunk of `content`.
pub(crate) fn cut(content: impl Read, mut each: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    StreamCDC::new(content, MIN_CHUNK_BYTES, AVERAGE_CHUNK_BYTES, MAX_CHUNK_BYTES).try_for_each(|piece| {
        let piece = piece?;
        each(piece.offset, &piece.data)
    })
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub size: u64,
    pub sha256: Digest,
    pub chunks: Vec<Chunk>,
}

impl Part {
    pub fn describe(content: impl Read) -> io::Result<Self> {
        let (mut size, mut whole, mut chunks) = (0, digest::Context::new(&SHA256), Vec::new());
        cut(content, |_, bytes| {
            size += bytes.len() as u64;
            whole.update(bytes);
            chunks.push(Chunk::of(bytes));
            Ok(())
        })?;
        Ok(Self { size, sha256: whole.finish().into(), chunks })
    }

    fn check(&self, name: &'static str, limit: u64) -> Result<()> {
        within(name, self.size, limit)?;
        self.chunks.iter().try_for_each(|chunk| within("a chunk", chunk.size() as u64, MAX_CHUNK_BYTES as u64))?;
        let sizes = || self.chunks.iter().map(|chunk| chunk.size() as u64);
        if self.size == 0 || sizes().any(|size| size == 0) || sizes().sum::<u64>() != self.size {
            return Err(Error::Manifest(format!("{name} is empty, or its chunks do not add up to its size")));
        }
        Ok(())
    }
}

/// Unknown fields are ignored, so that a later release can add some and still be installed by this one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub version: String,
    pub flavour: String,
    /// As Go and OCI name it.
    pub architecture: String,
    /// The bundled versions, without a leading `v`.
    pub kubernetes: String,
    pub etcd: String,
    /// The value of the UKI's `corten.root` argument.
    pub root: String,
    pub uki: Part,
    pub slot_image: Part,
}

/// A chunk, and where the file has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub offset: u64,
    pub chunk: Chunk,
}

impl Stored {
    pub fn end(self) -> u64 {
        self.offset + self.chunk.size() as u64
    }

    pub fn total<'a>(chunks: impl IntoIterator<Item = &'a Self>) -> u64 {
        chunks.into_iter().map(|stored| stored.chunk.size() as u64).sum()
    }

    pub(crate) fn check(self, bytes: &[u8]) -> Result<()> {
        if Chunk::of(bytes) == self.chunk { Ok(()) } else { Err(Error::Corrupted(self.offset)) }
    }
}

/// Whether a version or a flavour may be called this. These are safe in `os-release` and on a terminal.
pub fn is_label(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || ".-_+~".contains(c);
    (1..=MAX_LABEL_BYTES).contains(&text.len()) && text.chars().all(allowed)
}

impl Manifest {
    /// The size of both parts together.
    pub fn size(&self) -> u64 {
        self.uki.size + self.slot_image.size
    }

    /// The chunks of a file whose header has this size: each once, in the order of first use.
    pub(crate) fn layout(&self, header_size: usize) -> Vec<Stored> {
        let (mut seen, mut offset) = (HashSet::new(), header_size as u64);
        let chunks = self.uki.chunks.iter().chain(&self.slot_image.chunks).filter(|chunk| seen.insert(**chunk));
        let place = |&chunk| {
            let stored = Stored { offset, chunk };
            offset = stored.end();
            stored
        };
        chunks.map(place).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let labels = [&self.version, &self.flavour, &self.architecture, &self.kubernetes, &self.etcd];
        if let Some(label) = labels.into_iter().find(|label| !is_label(label)) {
            return Err(Error::Manifest(format!("{label:?} cannot be a version or a name")));
        }
        self.uki.check("the UKI", MAX_UKI_BYTES)?;
        self.slot_image.check("the slot image", MAX_SLOT_IMAGE_BYTES)
    }
}
