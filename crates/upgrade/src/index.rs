//! The chunks that a node already has.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::manifest::cut;
use crate::{Chunk, Stored};

/// The second half starts this early, so that its cuts are in step with the first's by the time they matter.
const OVERLAP: u64 = 2 << 20;

/// Where each chunk is in a range of a file, which must not change.
pub struct Index {
    pub(crate) file: File,
    pub(crate) offsets: HashMap<Chunk, u64>,
}

impl Index {
    /// Reads the range on two threads. What cannot be read is left out, and so is fetched like anything else.
    pub fn scan(file: File, range: Range<u64>) -> Self {
        let scan = |range: Range<u64>| {
            let (start, mut found) = (range.start, HashMap::new());
            let _ = cut(Section(&file, range), |offset, bytes| {
                found.insert(Chunk::of(bytes), start + offset);
                Ok(())
            });
            found
        };
        let middle = range.start.midpoint(range.end);
        let (mut offsets, mut second) = (HashMap::new(), HashMap::new());
        std::thread::scope(|scope| {
            scope.spawn(|| second = scan(middle.saturating_sub(OVERLAP).max(range.start)..range.end));
            offsets = scan(range.start..middle);
        });
        offsets.extend(second);
        Self { file, offsets }
    }

    /// The bytes of `layout` that are not here.
    pub fn lacks(&self, layout: &[Stored]) -> u64 {
        Stored::total(layout.iter().filter(|stored| !self.offsets.contains_key(&stored.chunk)))
    }
}

struct Section<'a>(&'a File, Range<u64>);

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, range) = self;
        let wanted = buffer.len().min(usize::try_from(range.end - range.start).unwrap_or(usize::MAX));
        let count = file.read_at(&mut buffer[..wanted], range.start)?;
        range.start += count as u64;
        Ok(count)
    }
}
