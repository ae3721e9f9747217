//! The slot image: a filesystem, then its dm-verity tree.
//!
//! The tree is format 1 with SHA-256, 4096-byte blocks, no salt and no superblock. Its levels are
//! stored from the top down.

use std::fmt;
use std::io::{Read, Seek, SeekFrom, Write};
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::device::{read_at, write_at};
use crate::{Error, Result};

const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;
const HASHES_PER_BLOCK: u64 = BLOCK_BYTES / 32;
const BLOCKS_PER_READ: usize = 256;

/// Names one root filesystem, wherever it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Root {
    hash: [u8; 32],
    data_blocks: u64,
}

impl Root {
    /// The key of the kernel argument. Its value is this type's text form.
    pub const ARGUMENT: &str = "corten.root";

    /// `corten.root=SHA256:BYTES`
    pub fn kernel_argument(&self) -> String {
        format!("{}={self}", Self::ARGUMENT)
    }

    /// The root hash, in hex.
    pub fn hash(&self) -> String {
        hex::encode(self.hash)
    }

    /// The size of the filesystem, which is also the offset of the tree.
    pub fn data_size(&self) -> u64 {
        self.data_blocks * BLOCK_BYTES
    }

    /// The size of the slot image.
    pub fn image_size(&self) -> u64 {
        let mut level = self.data_blocks;
        let mut blocks = level;
        while level > 1 {
            level = level.div_ceil(HASHES_PER_BLOCK);
            blocks += level;
        }
        blocks * BLOCK_BYTES
    }

    /// Whether the slot image at `offset` is this root, judged by its top hash block alone.
    pub fn is_at(&self, source: &mut (impl Read + Seek), offset: u64) -> bool {
        let mut top = [0; BLOCK];
        // A single block has no tree: it is its own top.
        let top_offset = if self.data_blocks == 1 { 0 } else { self.data_size() };
        read_at(source, offset + top_offset, &mut top).is_ok() && Sha256::digest(top)[..] == self.hash
    }

    /// Checks every byte of the slot image at `offset`.
    pub fn verify(&self, source: &mut (impl Read + Seek), offset: u64) -> Result<()> {
        source.seek(SeekFrom::Start(offset))?;
        let (hash, tree) = hash_tree(source, self.data_blocks)?;
        let mut stored = vec![0; tree.len()];
        source.read_exact(&mut stored)?;
        if hash == self.hash && stored == tree { Ok(()) } else { Err(Error::Mismatch("the root image")) }
    }

    /// The parameters of the device-mapper `verity` target for a slot image on `device`.
    pub fn target_parameters(&self, device: &str) -> String {
        let blocks = self.data_blocks;
        format!("1 {device} {device} {BLOCK} {BLOCK} {blocks} {blocks} sha256 {} -", self.hash())
    }
}

impl fmt::Display for Root {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.hash(), self.data_size())
    }
}

impl FromStr for Root {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::RootName(text.to_owned());
        let (hash, size) = text.split_once(':').ok_or_else(invalid)?;
        let hash = hex::FromHex::from_hex(hash).map_err(|_| invalid())?;
        Ok(Self { hash, data_blocks: whole_blocks(size.parse().map_err(|_| invalid())?)? })
    }
}

/// Makes a slot image of a file that holds only a filesystem. Open it for reading and writing.
pub fn append_tree(image: &mut (impl Read + Write + Seek)) -> Result<Root> {
    let size = image.seek(SeekFrom::End(0))?;
    let data_blocks = whole_blocks(size)?;
    image.rewind()?;
    let (hash, tree) = hash_tree(image, data_blocks)?;
    write_at(image, size, &tree)?;
    Ok(Root { hash, data_blocks })
}

fn whole_blocks(size: u64) -> Result<u64> {
    // The upper bound keeps every offset computed from a root far from overflow.
    let valid = (1..1 << 48).contains(&size) && size.is_multiple_of(BLOCK_BYTES);
    if valid { Ok(size / BLOCK_BYTES) } else { Err(Error::RootSize(size)) }
}

/// The root hash and the tree of the next `blocks` blocks.
fn hash_tree(data: &mut impl Read, blocks: u64) -> Result<([u8; 32], Vec<u8>)> {
    let mut hashes = Vec::new();
    let mut buffer = vec![0; BLOCKS_PER_READ * BLOCK];
    while (hashes.len() as u64) < blocks {
        let left = usize::try_from(blocks - hashes.len() as u64).unwrap_or(usize::MAX);
        let piece = &mut buffer[..left.min(BLOCKS_PER_READ) * BLOCK];
        data.read_exact(piece)?;
        hashes.extend(hash_blocks(piece));
    }
    let mut tree = Vec::new();
    loop {
        if let [root] = hashes[..] {
            return Ok((root, tree));
        }
        let mut level = hashes.into_flattened();
        level.resize(level.len().next_multiple_of(BLOCK), 0);
        hashes = hash_blocks(&level).collect();
        level.append(&mut tree);
        tree = level;
    }
}

fn hash_blocks(bytes: &[u8]) -> impl Iterator<Item = [u8; 32]> {
    bytes.chunks(BLOCK).map(|block| Sha256::digest(block).into())
}
