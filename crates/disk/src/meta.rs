//! META: one small record that can be read before STATE is open.
//!
//! Each half of the partition holds a copy: magic, SHA-256 of the rest, format version, generation,
//! length and content. A write replaces the older copy, so a power cut leaves the other.

use std::io::{Read, Seek};

use sha2::{Digest, Sha256};

use crate::device::{read_at, write_at, zero};
use crate::{Device, Error, Partition, Result};

const MAGIC: &[u8; 8] = b"CORTMETA";
const VERSION: u32 = 1;
const HEADER: usize = 56;
const MAX_CONTENT: u32 = 1 << 20;

#[derive(Default)]
struct Record {
    version: u32,
    generation: u64,
    content: Vec<u8>,
}

pub fn read(disk: &mut (impl Read + Seek), meta: &Partition) -> Result<Vec<u8>> {
    Ok(newest(disk, meta)?.content)
}

pub fn write(disk: &mut impl Device, meta: &Partition, content: &[u8]) -> Result<()> {
    let generation = newest(disk, meta)?.generation.wrapping_add(1);
    write_at(disk, meta.offset + generation % 2 * (meta.size / 2), &encode(generation, content)?)?;
    Ok(disk.sync()?)
}

/// Starts a new META with an empty record.
pub(crate) fn format(disk: &mut impl Device, meta: &Partition) -> Result<()> {
    zero(disk, meta.offset + meta.size / 2, HEADER as u64)?;
    Ok(write_at(disk, meta.offset, &encode(0, &[])?)?)
}

fn encode(generation: u64, content: &[u8]) -> Result<Vec<u8>> {
    let length = u32::try_from(content.len()).ok().filter(|length| *length <= MAX_CONTENT);
    let length = length.ok_or(Error::MetaTooLarge(content.len()))?;
    let body = [&VERSION.to_le_bytes()[..], &generation.to_le_bytes(), &length.to_le_bytes(), content].concat();
    Ok([&MAGIC[..], &Sha256::digest(&body), &body].concat())
}

fn newest(disk: &mut (impl Read + Seek), meta: &Partition) -> Result<Record> {
    let copies = [read_copy(disk, meta.offset)?, read_copy(disk, meta.offset + meta.size / 2)?];
    // A wiped META must not stand in the way of the next upgrade.
    let Some(record) = copies.into_iter().flatten().max_by_key(|record| record.generation) else {
        return Ok(Record::default());
    };
    if record.version == VERSION { Ok(record) } else { Err(Error::MetaVersion(record.version)) }
}

fn read_copy(disk: &mut (impl Read + Seek), offset: u64) -> Result<Option<Record>> {
    let mut header = [0; HEADER];
    read_at(disk, offset, &mut header)?;
    let version = u32::from_le_bytes(std::array::from_fn(|index| header[40 + index]));
    let generation = u64::from_le_bytes(std::array::from_fn(|index| header[44 + index]));
    let length = u32::from_le_bytes(std::array::from_fn(|index| header[52 + index]));
    if !header.starts_with(MAGIC) || length > MAX_CONTENT {
        return Ok(None);
    }
    let mut content = vec![0; length as usize];
    disk.read_exact(&mut content)?;
    let digest = Sha256::new().chain_update(&header[40..]).chain_update(&content).finalize();
    Ok((digest[..] == header[8..40]).then_some(Record { version, generation, content }))
}
