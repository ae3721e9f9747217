//! How systemd-boot picks a type #1 entry and counts its tries, after the Boot Loader Specification.

use std::cmp::Reverse;
use std::io::{self, Read, Seek, SeekFrom, Write};

use corten_disk::{Device, Role, Table};
use fatfs::{FileSystem, FsOptions};

use crate::model::ModelDisk;

struct Entry {
    file_name: String,
    /// The name without its counter.
    id: String,
    tries_left: Option<u32>,
    sort_key: Option<String>,
    version: Option<u64>,
    program: String,
}

impl Entry {
    /// `None` for what systemd-boot passes over.
    fn parse(file_name: String, text: &str) -> Option<Self> {
        let stem = file_name.strip_suffix(".conf")?;
        let (name, counter) = stem.rsplit_once('+').unwrap_or((stem, ""));
        let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        Some(Self {
            id: format!("{name}.conf"),
            tries_left: counter.split('-').next()?.parse().ok(),
            sort_key: value("sort-key").map(str::to_owned),
            version: value("version").and_then(|version| version.parse().ok()),
            program: value("efi")?.to_owned(),
            file_name,
        })
    }
}

/// The id of the entry that boots and the program that it starts.
pub fn boot(disk: &mut ModelDisk) -> io::Result<(String, Vec<u8>)> {
    let offset = Table::read(disk, 512).and_then(|table| table.get(Role::Efi)).map_err(io::Error::other)?.offset;
    disk.seek(SeekFrom::Start(offset))?;
    let filesystem = FileSystem::new(Volume { disk, offset }, FsOptions::new())?;
    let chosen = choose(&filesystem.root_dir())?;
    filesystem.unmount()?;
    disk.sync()?;
    Ok(chosen)
}

fn choose(root: &fatfs::Dir<'_, Volume<'_>>) -> io::Result<(String, Vec<u8>)> {
    assert!(!io::read_to_string(root.open_file("loader/loader.conf")?)?.contains("default"));
    assert!(root.open_dir("EFI/Linux").is_err(), "whatever is there gets an entry of its own");
    let (folder, mut entries) = (root.open_dir("loader/entries")?, Vec::new());
    for file in folder.iter() {
        let file = file?;
        if file.is_file() {
            let text = io::read_to_string(file.to_file()).unwrap_or_default();
            entries.extend(Entry::parse(file.file_name(), &text).filter(|it| root.open_file(&it.program).is_ok()));
        }
    }
    let rank = |it: &Entry| {
        (it.tries_left == Some(0), it.sort_key.is_none(), it.sort_key.clone(), Reverse((it.version, it.id.clone())))
    };
    let entry = entries.into_iter().min_by_key(rank).expect("an entry to boot");
    if let Some(left @ 1..) = entry.tries_left {
        folder.rename(&entry.file_name, &folder, &entry.id.replace(".conf", &format!("+{}-1.conf", left - 1)))?;
    }
    let mut program = Vec::new();
    root.open_file(&entry.program)?.read_to_end(&mut program)?;
    Ok((entry.id, program))
}

struct Volume<'a> {
    disk: &'a mut ModelDisk,
    offset: u64,
}

impl Read for Volume<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.disk.read(buffer)
    }
}

impl Write for Volume<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Volume<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let to = if let SeekFrom::Start(position) = to { SeekFrom::Start(self.offset + position) } else { to };
        Ok(self.disk.seek(to)? - self.offset)
    }
}
