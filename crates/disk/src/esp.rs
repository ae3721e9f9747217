//! The EFI system partition.

use std::borrow::Cow;
use std::io::{self, Cursor, Read, Seek, Write};

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};

use crate::device::{read_at, write_at};
use crate::slots::{Slot, entries};
use crate::{Error, Result};

/// Where firmware looks on a disk that it has no boot entry for.
pub const BOOT_LOADER: &str = "EFI/BOOT/BOOTX64.EFI";
/// With this cluster size the EFI partition is FAT32 at either sector size.
const CLUSTER: u32 = 4096;
const FOLDERS: [&str; 5] = ["EFI", "EFI/BOOT", "EFI/corten", "loader", entries::FOLDER];
/// There is no `default`: naming an entry would defeat the fallback from a failed upgrade.
const LOADER_CONF: &[u8] = b"timeout 0\neditor no\n";

pub(crate) type Folder<'a, V> = fatfs::Dir<'a, V>;

/// Slot B's files are there from the start, so an upgrade adds nothing to a folder but its trial entry.
fn files<'a>(boot_loader: &'a [u8], uki: &'a [u8]) -> [(String, Cow<'a, [u8]>); 6] {
    [
        (BOOT_LOADER.to_owned(), boot_loader.into()),
        ("loader/loader.conf".to_owned(), LOADER_CONF.into()),
        (entries::standing_path(Slot::A), entries::standing_text(Slot::A, Some(1)).into()),
        (entries::standing_path(Slot::B), entries::standing_text(Slot::B, None).into()),
        (entries::uki_path(Slot::A), uki.into()),
        (entries::uki_path(Slot::B), Cow::default()),
    ]
}

fn mount<V: Read + Write + Seek>(mut volume: V) -> io::Result<FileSystem<V>> {
    volume.rewind()?;
    FileSystem::new(volume, FsOptions::new().time_provider(&Epoch))
}

pub(crate) fn with_root<V: Read + Write + Seek, T>(
    volume: V,
    work: impl FnOnce(&Folder<'_, V>) -> io::Result<T>,
) -> io::Result<T> {
    let filesystem = mount(volume)?;
    let result = work(&filesystem.root_dir())?;
    filesystem.unmount()?;
    Ok(result)
}

pub(crate) fn free_space(volume: impl Read + Write + Seek) -> io::Result<u64> {
    let stats = mount(volume)?.stats()?;
    Ok(u64::from(stats.free_clusters()) * u64::from(stats.cluster_size()))
}

/// The file must be absent or empty.
pub(crate) fn write_file<V: Read + Write + Seek>(root: &Folder<'_, V>, path: &str, content: &[u8]) -> io::Result<()> {
    let mut file = root.create_file(path)?;
    file.write_all(content)?;
    file.flush()
}

/// A FAT image just large enough to boot `uki`: the ISO's El Torito image.
pub fn boot_image(boot_loader: &[u8], uki: &[u8]) -> Result<Vec<u8>> {
    let content = boot_loader.len() + uki.len();
    let mut image = Cursor::new(vec![0; (content + content / 64 + (1 << 19)).next_multiple_of(1 << 19)]);
    write(&mut image, 512, 0, boot_loader, uki)?;
    Ok(image.into_inner())
}

pub(crate) fn write<V: Read + Write + Seek>(
    volume: &mut V,
    sector_size: u16,
    volume_id: u32,
    boot_loader: &[u8],
    uki: &[u8],
) -> io::Result<()> {
    let options = FormatVolumeOptions::new().bytes_per_sector(sector_size).bytes_per_cluster(CLUSTER);
    fatfs::format_volume(&mut *volume, options.volume_id(volume_id).volume_label(*b"EFI        "))?;
    let filesystem = mount(&mut *volume)?;
    for folder in FOLDERS {
        filesystem.root_dir().create_dir(folder)?;
    }
    for (path, content) in files(boot_loader, uki) {
        write_file(&filesystem.root_dir(), &path, &content)?;
    }
    // Counting the free clusters makes `unmount` record them.
    filesystem.stats()?;
    filesystem.unmount()?;
    repair_folders(volume)
}

/// Where the first of [`FOLDERS`] lies. They were made first, so their clusters follow the root.
fn first_folder<V: Read + Seek>(volume: &mut V) -> io::Result<u64> {
    let mut boot = [0; 48];
    read_at(volume, 0, &mut boot)?;
    let field = |at: usize, width: usize| boot[at..at + width].iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let (sector_size, reserved, fats, root_entries) = (field(11, 2), field(14, 2), field(16, 1), field(17, 2));
    let is_fat32 = root_entries == 0;
    let fat_sectors = if is_fat32 { field(36, 4) } else { field(22, 2) };
    let root_size = if is_fat32 { u64::from(CLUSTER) } else { root_entries * 32 };
    Ok((reserved + fats * fat_sectors) * sector_size + root_size)
}

fn repair_folders<V: Read + Write + Seek>(volume: &mut V) -> io::Result<()> {
    let first = first_folder(volume)?;
    (0..).zip(FOLDERS).try_for_each(|(index, folder)| repair_folder(volume, first + index * u64::from(CLUSTER), folder))
}

/// For a folder just made in `EFI/corten`, on FAT32. `name` has up to eight capitals and digits.
pub(crate) fn repair_new_folder<V: Read + Write + Seek>(volume: &mut V, name: &str) -> io::Result<()> {
    let first = first_folder(volume)?;
    let mut entries = [[0; 32]; CLUSTER as usize / 32];
    read_at(volume, first + 2 * u64::from(CLUSTER), entries.as_flattened_mut())?;
    let entry = entries.iter().find(|entry| entry.starts_with(format!("{name:11}").as_bytes()));
    let cluster = entry.map(|entry| u32::from_le_bytes([entry[26], entry[27], entry[20], entry[21]]));
    // Clusters count from 2, which is the root's.
    let index = cluster.and_then(|cluster| cluster.checked_sub(3)).ok_or(io::ErrorKind::NotFound)?;
    repair_folder(volume, first + u64::from(index) * u64::from(CLUSTER), &format!("{}/{name}", FOLDERS[2]))
}

/// fatfs 0.3 puts a long name before `.` and `..`, and on FAT32 points `..` at the root's cluster.
/// The format wants them to be the first two entries, and 0 to mean the root.
fn repair_folder<V: Read + Write + Seek>(volume: &mut V, offset: u64, folder: &str) -> io::Result<()> {
    let mut entries = [[0; 32]; 4];
    read_at(volume, offset, entries.as_flattened_mut())?;
    let [_, dot, _, mut dot_dot] = entries;
    if !dot.starts_with(b". ") || !dot_dot.starts_with(b".. ") {
        return Err(io::Error::other(format!("the FAT folder {folder} is not laid out as expected")));
    }
    if !folder.contains('/') {
        dot_dot[26..28].fill(0);
    }
    let mut deleted = [0; 32];
    deleted[0] = 0xe5;
    write_at(volume, offset, [dot, dot_dot, deleted, deleted].as_flattened())
}

pub(crate) fn verify(volume: &mut (impl Read + Write + Seek), boot_loader: &[u8], uki: &[u8]) -> Result<()> {
    let filesystem = mount(volume)?;
    for (path, content) in files(boot_loader, uki) {
        let mut stored = Vec::with_capacity(content.len());
        filesystem.root_dir().open_file(&path)?.read_to_end(&mut stored)?;
        if stored != *content {
            return Err(Error::Mismatch("the EFI partition"));
        }
    }
    Ok(())
}

/// Stamps every file with the first valid FAT date, so the same inputs give the same bytes.
#[derive(Debug)]
struct Epoch;

impl fatfs::TimeProvider for Epoch {
    fn get_current_date(&self) -> fatfs::Date {
        fatfs::Date { year: 1980, month: 1, day: 1 }
    }

    fn get_current_date_time(&self) -> fatfs::DateTime {
        fatfs::DateTime { date: self.get_current_date(), time: fatfs::Time { hour: 0, min: 0, sec: 0, millis: 0 } }
    }
}
