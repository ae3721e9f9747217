//! Putting the installed disk first in the firmware's boot order.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use corten_disk::{Partition, esp};
use corten_node::paths;

const GLOBAL_VARIABLE: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
/// Non-volatile, and visible both before and after boot.
const VARIABLE_ATTRIBUTES: [u8; 4] = [7, 0, 0, 0];
const DESCRIPTION: &str = "Corten";
/// A load option's attributes and path length stand before its description.
const DESCRIPTION_OFFSET: usize = 6;

pub fn boot_first(efi: &Partition, sector_size: u64) -> Result<()> {
    write_entry(Path::new(paths::EFI_VARIABLES), &load_option(efi, sector_size)?)
}

fn write_entry(variables: &Path, option: &[u8]) -> Result<()> {
    let path = |name: &str| variables.join(format!("{name}-{GLOBAL_VARIABLE}"));
    let entry = |number: u16| path(&format!("Boot{number:04X}"));
    let read = |path: PathBuf| Some(fs::read(path).ok()?.get(VARIABLE_ATTRIBUTES.len()..)?.to_vec());
    let stored_order = read(path("BootOrder")).unwrap_or_default();
    let mut order: Vec<_> = stored_order.as_chunks().0.iter().map(|number| u16::from_le_bytes(*number)).collect();

    // Taking over the entry of an earlier install keeps the firmware's small store from filling up.
    let is_ours =
        |option: Vec<u8>| option.get(DESCRIPTION_OFFSET..).is_some_and(|rest| rest.starts_with(&utf16(DESCRIPTION)));
    let ours = order.iter().copied().find(|number| read(entry(*number)).is_some_and(is_ours));
    let number = ours.or_else(|| (0..=u16::MAX).find(|number| !entry(*number).exists())).context("no free entry")?;
    order.retain(|other| *other != number);
    order.insert(0, number);

    write_variable(&entry(number), option)?;
    write_variable(&path("BootOrder"), &order.into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
}

/// efivarfs replaces a variable with the content of a single write.
fn write_variable(path: &Path, value: &[u8]) -> Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path);
    file.and_then(|mut file| file.write_all(&[&VARIABLE_ATTRIBUTES, value].concat()))
        .with_context(|| format!("writing {}", path.display()))
}

/// An `EFI_LOAD_OPTION` that names the partition by id, so it holds on whichever port the disk is.
fn load_option(efi: &Partition, sector_size: u64) -> Result<Vec<u8>> {
    const ACTIVE: [u8; 4] = [1, 0, 0, 0];
    const HARD_DRIVE: [u8; 2] = [4, 1];
    const FILE_PATH: [u8; 2] = [4, 4];
    const END: [u8; 2] = [0x7f, 0xff];
    const GPT_WITH_GUID: [u8; 2] = [2, 2];
    let node =
        |kind: [u8; 2], body: &[u8]| anyhow::Ok([&kind, &u16::try_from(body.len() + 4)?.to_le_bytes(), body].concat());

    let (first, count) = (efi.offset / sector_size, efi.size / sector_size);
    let drive = [
        &efi.number.to_le_bytes()[..],
        &first.to_le_bytes(),
        &count.to_le_bytes(),
        &efi.id.to_bytes_le(),
        &GPT_WITH_GUID,
    ];
    let file = utf16(&format!("/{}", esp::BOOT_LOADER).replace('/', "\\"));
    let path = [node(HARD_DRIVE, &drive.concat())?, node(FILE_PATH, &file)?, node(END, &[])?].concat();
    Ok([&ACTIVE[..], &u16::try_from(path.len())?.to_le_bytes(), &utf16(DESCRIPTION), &path].concat())
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reinstall_reuses_its_entry_and_keeps_the_others() {
        let variables = tempfile::tempdir().unwrap();
        let path = |name: &str| variables.path().join(format!("{name}-{GLOBAL_VARIABLE}"));
        write_variable(&path("Boot0000"), b"......another system").unwrap();
        write_variable(&path("BootOrder"), &[0, 0]).unwrap();
        let id = uuid::Uuid::new_v4();
        let efi = Partition { number: 1, role: None, label: String::new(), id, offset: 1 << 20, size: 1 << 29 };
        for sector_size in [512, 4096] {
            let option = load_option(&efi, sector_size).unwrap();
            write_entry(variables.path(), &option).unwrap();
            assert_eq!(fs::read(path("Boot0001")).unwrap()[4..], option);
            assert_eq!(fs::read(path("BootOrder")).unwrap()[4..], [1, 0, 0, 0]);
        }
        assert!(fs::read(path("Boot0000")).unwrap().ends_with(b"another system"));
    }
}
