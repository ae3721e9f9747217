//! What the writers need of a disk, so that tests can stand in one that loses power.

use std::io::{self, Read, Seek, SeekFrom, Write};

use crate::Partition;

pub trait Device: Read + Write + Seek {
    /// Makes every write so far durable. Later reads come from the medium.
    fn sync(&mut self) -> io::Result<()>;

    /// A hint that the range holds nothing. It may go on holding what it did.
    fn discard(&mut self, _offset: u64, _length: u64) {}
}

impl<D: Device> Device for &mut D {
    fn sync(&mut self) -> io::Result<()> {
        (**self).sync()
    }
}

pub(crate) fn read_at(disk: &mut (impl Read + Seek), offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    disk.seek(SeekFrom::Start(offset))?;
    disk.read_exact(buffer)
}

pub(crate) fn write_at(disk: &mut (impl Write + Seek), offset: u64, bytes: &[u8]) -> io::Result<()> {
    disk.seek(SeekFrom::Start(offset))?;
    disk.write_all(bytes)
}

pub(crate) fn zero(disk: &mut (impl Write + Seek), offset: u64, length: u64) -> io::Result<()> {
    disk.seek(SeekFrom::Start(offset))?;
    io::copy(&mut io::repeat(0).take(length), disk).map(drop)
}

/// One partition of a disk, seen as a file of its own.
pub(crate) struct Window<'a, D> {
    disk: &'a mut D,
    offset: u64,
    size: u64,
    position: u64,
}

impl<'a, D: Seek> Window<'a, D> {
    pub(crate) fn new(disk: &'a mut D, partition: &Partition) -> Self {
        Self { disk, offset: partition.offset, size: partition.size, position: 0 }
    }

    /// Moves the disk to our position, and tells how much of `wanted` lies inside the window.
    fn prepare(&mut self, wanted: usize) -> io::Result<usize> {
        self.disk.seek(SeekFrom::Start(self.offset + self.position))?;
        Ok(usize::try_from(self.size - self.position).map_or(wanted, |left| left.min(wanted)))
    }
}

impl<D: Read + Seek> Read for Window<'_, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.prepare(buffer.len())?;
        let count = self.disk.read(&mut buffer[..length])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl<D: Write + Seek> Write for Window<'_, D> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.prepare(bytes.len())?;
        let count = self.disk.write(&bytes[..length])?;
        self.position += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.disk.flush()
    }
}

impl<D> Seek for Window<'_, D> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.size.checked_add_signed(step),
        };
        self.position = position
            .filter(|position| *position <= self.size)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "seek outside the partition"))?;
        Ok(self.position)
    }
}
