//! Putting a release together from what a node has and what it receives.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, Cursor, Read};
use std::os::unix::fs::FileExt;

use crate::manifest::cut;
use crate::{Chunk, Index, Part, Result, Stored};

/// Knows where each chunk of one release is.
pub struct Assembly {
    layout: Vec<Stored>,
    own: Index,
    staging: Index,
    staged_bytes: u64,
}

impl Assembly {
    /// `staging` is an empty file, for the chunks that `own` lacks.
    pub fn new(layout: Vec<Stored>, own: Index, staging: File) -> Self {
        Self { layout, own, staging: Index { file: staging, offsets: HashMap::new() }, staged_bytes: 0 }
    }

    /// Stages the missing chunks that `content` has.
    pub fn copy_from(&mut self, content: impl Read) -> io::Result<()> {
        let mut missing: HashSet<_> = self.missing().iter().map(|stored| stored.chunk).collect();
        cut(content, |_, bytes| missing.take(&Chunk::of(bytes)).map_or(Ok(()), |chunk| self.stage(chunk, bytes)))
    }

    /// In the order of the file.
    pub fn missing(&self) -> Vec<Stored> {
        self.layout.iter().copied().filter(|stored| self.find(stored.chunk).is_none()).collect()
    }

    /// Checks a chunk that was missing, and stages it.
    pub fn receive(&mut self, stored: Stored, bytes: &[u8]) -> Result<()> {
        stored.check(bytes)?;
        Ok(self.stage(stored.chunk, bytes)?)
    }

    fn stage(&mut self, chunk: Chunk, bytes: &[u8]) -> io::Result<()> {
        self.staging.file.write_all_at(bytes, self.staged_bytes)?;
        self.staging.offsets.insert(chunk, self.staged_bytes);
        self.staged_bytes += bytes.len() as u64;
        Ok(())
    }

    fn find(&self, chunk: Chunk) -> Option<(&File, u64)> {
        [&self.own, &self.staging].into_iter().find_map(|index| Some((&index.file, *index.offsets.get(&chunk)?)))
    }

    pub fn read<'a>(&'a self, part: &'a Part) -> PartReader<'a> {
        PartReader { assembly: self, chunks: part.chunks.iter(), current: Cursor::default() }
    }

    fn load(&self, chunk: Chunk) -> io::Result<Vec<u8>> {
        let (file, offset) =
            self.find(chunk).ok_or_else(|| io::Error::other("a chunk of the release was never received"))?;
        let mut bytes = vec![0; chunk.size()];
        file.read_exact_at(&mut bytes, offset)?;
        if Chunk::of(&bytes) != chunk {
            return Err(io::Error::other("a chunk of the release read back changed, so the disk may be failing"));
        }
        Ok(bytes)
    }
}

/// Gives a part from its first byte. It yields no byte of a chunk before it has checked that chunk's hash.
pub struct PartReader<'a> {
    assembly: &'a Assembly,
    chunks: std::slice::Iter<'a, Chunk>,
    current: Cursor<Vec<u8>>,
}

impl Read for PartReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Some(chunk) = self.chunks.as_slice().first()
        {
            // It moves on only after a success, so reading past an error cannot skip a chunk.
            self.current = Cursor::new(self.assembly.load(*chunk)?);
            self.chunks.next();
        }
        self.current.read(buffer)
    }
}
