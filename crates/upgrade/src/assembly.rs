//! Putting a release together from what a node has and what it receives.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::manifest::cut;
use crate::{Chunk, Part, Result, Stored};

#[derive(Clone, Copy)]
enum Place {
    Missing,
    Staged(u64),
    /// An index into `lenders`, and an offset.
    Lent(usize, u64),
}

/// Knows where each chunk of one release is.
pub struct Assembly {
    layout: Vec<Stored>,
    places: HashMap<Chunk, Place>,
    lenders: Vec<File>,
    staging: File,
    staged: u64,
}

impl Assembly {
    /// `staging` is an empty file that takes the chunks that cannot be borrowed.
    pub fn new(layout: Vec<Stored>, staging: File) -> Self {
        let places = layout.iter().map(|stored| (stored.chunk, Place::Missing)).collect();
        Self { layout, places, lenders: Vec::new(), staging, staged: 0 }
    }

    /// Notes the useful chunks in a range of `file`, which must not change. What precedes a read error stays useful.
    pub fn borrow_from(&mut self, mut file: File, offset: u64, size: u64) -> io::Result<()> {
        file.seek(SeekFrom::Start(offset))?;
        let lender = self.lenders.len();
        self.lenders.push(file);
        cut((&self.lenders[lender]).take(size), |at, bytes| {
            if let Some(place @ Place::Missing) = self.places.get_mut(&Chunk::of(bytes)) {
                *place = Place::Lent(lender, offset + at);
            }
            Ok(())
        })
    }

    /// Stages the useful chunks of `content`.
    pub fn copy_from(&mut self, content: impl Read) -> io::Result<()> {
        cut(content, |_, bytes| self.stage(Chunk::of(bytes), bytes))
    }

    /// In the order of the file.
    pub fn missing(&self) -> Vec<Stored> {
        self.layout.iter().copied().filter(|stored| matches!(self.places[&stored.chunk], Place::Missing)).collect()
    }

    /// Checks a chunk that was missing, and stages it.
    pub fn receive(&mut self, stored: Stored, bytes: &[u8]) -> Result<()> {
        stored.check(bytes)?;
        Ok(self.stage(stored.chunk, bytes)?)
    }

    fn stage(&mut self, chunk: Chunk, bytes: &[u8]) -> io::Result<()> {
        if let Some(place @ Place::Missing) = self.places.get_mut(&chunk) {
            self.staging.write_all_at(bytes, self.staged)?;
            *place = Place::Staged(self.staged);
            self.staged += bytes.len() as u64;
        }
        Ok(())
    }

    pub fn read<'a>(&'a self, part: &'a Part) -> PartReader<'a> {
        PartReader { assembly: self, chunks: part.chunks.iter(), current: Cursor::default() }
    }

    fn load(&self, chunk: Chunk) -> io::Result<Vec<u8>> {
        let (file, offset) = match self.places.get(&chunk) {
            Some(Place::Staged(offset)) => (&self.staging, *offset),
            Some(Place::Lent(lender, offset)) => (&self.lenders[*lender], *offset),
            Some(Place::Missing) | None => return Err(io::Error::other("a chunk of the release was never received")),
        };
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
