//! Writing a whole system disk, for the raw image and for the installer.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use crate::contents::INSTALL_MARK;
use crate::device::{Window, write_at, zero};
use crate::layout::MIB;
use crate::{Device, Error, Ids, MIN_DISK_SIZE, Result, Role, Root, Table, esp, meta};

/// What a system disk boots.
pub struct System<'a> {
    pub boot_loader: &'a [u8],
    pub uki: &'a [u8],
    pub root: Root,
    /// The slot image that `root` names, from its first byte.
    pub root_image: &'a mut dyn Read,
}

/// Creates or replaces the sparse raw image. The same inputs give the same bytes.
pub fn write_image(path: &Path, system: System<'_>) -> Result<()> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    file.set_len(MIN_DISK_SIZE)?;
    write_system_disk(&mut BuildOutput(file), 512, Ids::IMAGE, system).map(drop)
}

/// Replaces whatever `disk` holds. It gets its partition table only once all else has been read
/// back, so an interrupted write never leaves a disk that looks bootable.
pub fn write_system_disk(disk: &mut impl Device, sector_size: u64, ids: Ids, system: System<'_>) -> Result<Table> {
    let System { boot_loader, uki, root, root_image } = system;
    let size = disk.seek(SeekFrom::End(0))?;
    let fat_sector_size = match sector_size {
        512 => 512,
        4096 => 4096,
        other => return Err(Error::SectorSize(other)),
    };
    if size < MIN_DISK_SIZE {
        return Err(Error::DiskTooSmall { size, needed: MIN_DISK_SIZE });
    }
    let table = Table::for_system(disk, sector_size, ids)?;
    let (efi, slot) = (table.get(Role::Efi)?, table.get(Role::RootA)?);
    if root.image_size() > slot.size {
        return Err(Error::RootTooLarge { size: root.image_size(), slot: slot.size });
    }

    let mut mark = [0; 512];
    mark[..INSTALL_MARK.len()].copy_from_slice(INSTALL_MARK);
    write_at(disk, 0, &mark)?;
    disk.sync()?;
    zero(disk, 512, MIB - 512)?;
    zero(disk, size - MIB, MIB)?;
    zero(disk, table.get(Role::RootB)?.offset, MIB)?;

    esp::write(&mut Window::new(disk, &efi), fat_sector_size, efi.id.as_fields().0, boot_loader, uki)?;
    disk.seek(SeekFrom::Start(slot.offset))?;
    io::copy(&mut BufReader::with_capacity(1 << 20, root_image.take(root.image_size())), disk)?;
    meta::format(disk, &table.get(Role::Meta)?)?;
    disk.sync()?;

    esp::verify(&mut Window::new(disk, &efi), boot_loader, uki)?;
    root.verify(disk, slot.offset)?;
    table.write(disk)?;
    Ok(table)
}

/// A file that can be built again, so waiting for the host's disk would be wasted time.
struct BuildOutput(File);

impl Device for BuildOutput {
    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for BuildOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for BuildOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Seek for BuildOutput {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}
