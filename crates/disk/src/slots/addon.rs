//! An add-on for systemd's stub: a PE file that is never run, whose one section adds to the kernel's arguments.

use std::io;

const SECTOR: usize = 512;
/// The headers, and two sectors of arguments.
const SIZE: usize = 3 * SECTOR;
const MACHINE: u32 = if cfg!(target_arch = "aarch64") { 0xaa64 } else { 0x8664 };

const PE: usize = 0x40;
const OPTIONAL: usize = PE + 24;
const SECTION: usize = OPTIONAL + 240;

/// Each at its offset, in four little-endian bytes. Where a field has two, the upper half is the next field.
const FIELDS: [(usize, u32); 16] = [
    (0x3c, 0x40),                      // where the PE signature is
    (PE + 4, MACHINE | 1 << 16),       // one section
    (PE + 20, 240 | 0x22 << 16),       // the optional header's size; executable, with large addresses
    (OPTIONAL, 0x20b),                 // PE32+
    (OPTIONAL + 16, 0x1000),           // the entry point, which must lie in the image
    (OPTIONAL + 32, 0x1000),           // alignment in memory
    (OPTIONAL + 36, 512),              // alignment in the file
    (OPTIONAL + 56, 0x2000),           // size in memory
    (OPTIONAL + 60, 512),              // size of the headers
    (OPTIONAL + 68, 10 | 0x140 << 16), // an EFI application; movable, and with no writable code
    (OPTIONAL + 108, 16),              // data directories, all empty
    (SECTION + 8, 1024),               // size in memory
    (SECTION + 12, 0x1000),            // address
    (SECTION + 16, 1024),              // size in the file
    (SECTION + 20, 512),               // offset
    (SECTION + 36, 0x4000_0040),       // read-only data
];

/// Two add-ons whose arguments are shorter than a sector differ in that sector alone.
pub(super) fn build(arguments: &str) -> io::Result<Vec<u8>> {
    if SECTOR + arguments.len() >= SIZE {
        return Err(io::Error::other("the kernel arguments are too long"));
    }
    let mut file = vec![0; SIZE];
    let mut put = |offset: usize, bytes: &[u8]| file[offset..][..bytes.len()].copy_from_slice(bytes);
    for (offset, text) in [(0, "MZ"), (PE, "PE"), (SECTION, ".cmdline"), (SECTOR, arguments)] {
        put(offset, text.as_bytes());
    }
    for (offset, value) in FIELDS {
        put(offset, &value.to_le_bytes());
    }
    Ok(file)
}

pub(super) fn arguments(file: &[u8]) -> String {
    let text = file.get(SECTOR..).unwrap_or_default().split(|byte| *byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}
