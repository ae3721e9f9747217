//! A small system to write, and a disk in memory that can lose power.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};

use corten_disk::{Device, Ids, Root, System, Table, verity, write_system_disk};

const SECTOR: usize = 512;

#[derive(Clone)]
pub struct Sample {
    pub loader: Vec<u8>,
    pub uki: Vec<u8>,
    pub root: Root,
    pub image: Cursor<Vec<u8>>,
}

impl Sample {
    pub fn new(blocks: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(blocks as u64);
        let mut noise = |length| std::iter::repeat_with(|| random.u8(..)).take(length).collect::<Vec<_>>();
        let mut image = Cursor::new(noise(blocks * 4096));
        let root = verity::append_tree(&mut image).expect("whole blocks");
        Self { loader: noise(5000), uki: noise(70_000), root, image }
    }

    pub fn system(&mut self) -> System<'_> {
        self.image.set_position(0);
        System { boot_loader: &self.loader, uki: &self.uki, root: self.root, root_image: &mut self.image }
    }

    pub fn install(&mut self, disk: &mut impl Device, sector_size: u64) -> corten_disk::Result<Table> {
        write_system_disk(disk, sector_size, Ids::random(), self.system())
    }
}

/// Sectors are atomic. At a power cut, each one written since the last sync may or may not survive.
#[derive(Clone, Default)]
pub struct ModelDisk {
    durable: BTreeMap<u64, [u8; SECTOR]>,
    unsynced: BTreeMap<u64, [u8; SECTOR]>,
    pub size: u64,
    position: u64,
    /// The power fails in the sync after this many.
    pub syncs_left: Option<u32>,
    /// The power fails after this many syncs and changes to a sector.
    pub writes_left: Option<u32>,
}

impl ModelDisk {
    pub fn new(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    /// What could be found after the cut: nothing unsynced, all of it, and seeded mixtures.
    pub fn after_power_cut(&self) -> impl Iterator<Item = Self> {
        [0.0, 1.0, 0.1, 0.5, 0.5, 0.5, 0.9, 0.99].into_iter().zip(0..).map(|(share, seed)| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut durable = self.durable.clone();
            durable.extend(self.unsynced.iter().filter(|_| random.f64() < share));
            Self { durable, ..Self::new(self.size) }
        })
    }

    /// The sector at the position, its number, and the part of it that `wanted` bytes cover.
    fn advance(&mut self, wanted: usize) -> ([u8; SECTOR], u64, std::ops::Range<usize>) {
        let number = self.position / SECTOR as u64;
        let start = usize::try_from(self.position % SECTOR as u64).expect("less than a sector");
        let length = if self.position < self.size { wanted.min(SECTOR - start) } else { 0 };
        self.position += length as u64;
        let sector = self.unsynced.get(&number).or(self.durable.get(&number));
        (sector.copied().unwrap_or([0; SECTOR]), number, start..start + length)
    }
}

fn spend(budget: &mut Option<u32>) -> io::Result<()> {
    if let Some(left) = budget {
        *left = left.checked_sub(1).ok_or_else(|| io::Error::other("power cut"))?;
    }
    Ok(())
}

impl Read for ModelDisk {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (sector, _, range) = self.advance(buffer.len());
        (&sector[range]).read(buffer)
    }
}

impl Write for ModelDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (mut sector, number, range) = self.advance(bytes.len());
        let before = sector;
        let count = (&mut sector[range]).write(bytes)?;
        if sector != before {
            spend(&mut self.writes_left)?;
            self.unsynced.insert(number, sector);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for ModelDisk {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.strict_add_signed(step),
            SeekFrom::End(step) => self.size.strict_add_signed(step),
        };
        Ok(self.position)
    }
}

impl Device for ModelDisk {
    fn sync(&mut self) -> io::Result<()> {
        spend(&mut self.syncs_left)?;
        spend(&mut self.writes_left)?;
        self.durable.append(&mut self.unsynced);
        Ok(())
    }
}
