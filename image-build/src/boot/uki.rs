//! The unified kernel image: systemd's stub, with the kernel and all it needs as added PE sections.

use anyhow::{Context, Result, ensure};

// Offsets from the PE signature.
const SECTION_COUNT: usize = 6;
const OPTIONAL_HEADER_SIZE: usize = 20;
const OPTIONAL_HEADER: usize = 24;
const DATA_SIZE: usize = OPTIONAL_HEADER + 8;
const SECTION_ALIGNMENT: usize = OPTIONAL_HEADER + 32;
const FILE_ALIGNMENT: usize = OPTIONAL_HEADER + 36;
const IMAGE_SIZE: usize = OPTIONAL_HEADER + 56;
const HEADERS_SIZE: usize = OPTIONAL_HEADER + 60;
const CHECKSUM: usize = OPTIONAL_HEADER + 64;

/// Where the DOS header gives the offset of the PE signature.
const SIGNATURE_POINTER: usize = 0x3c;
const SECTION_HEADER_SIZE: usize = 40;
const READ_ONLY_DATA: usize = 0x4000_0040;

/// Appends `sections`, each a name of up to eight bytes and its content, to an unsigned `stub`.
pub fn build(stub: &[u8], sections: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    object::read::pe::PeFile64::parse(stub).context("reading the EFI stub")?;
    let mut image = Image(stub.to_vec());
    let pe = image.get::<4>(SIGNATURE_POINTER);
    let (in_memory, in_file) = (image.get::<4>(pe + SECTION_ALIGNMENT), image.get::<4>(pe + FILE_ALIGNMENT));
    let table = pe + OPTIONAL_HEADER + image.get::<2>(pe + OPTIONAL_HEADER_SIZE);
    image.pad(in_file);

    for (name, content) in sections {
        let count = image.get::<2>(pe + SECTION_COUNT);
        let header = table + count * SECTION_HEADER_SIZE;
        let fits = header + SECTION_HEADER_SIZE <= image.get::<4>(pe + HEADERS_SIZE);
        ensure!(fits, "the EFI stub has no room for the section {name}");
        let address = image.get::<4>(pe + IMAGE_SIZE).next_multiple_of(in_memory);
        let (offset, stored) = (image.0.len(), content.len().next_multiple_of(in_file));
        image.0.extend_from_slice(content);
        image.pad(in_file);

        image.0[header..][..SECTION_HEADER_SIZE].fill(0);
        image.0[header..][..name.len()].copy_from_slice(name.as_bytes());
        for (field, value) in [(8, content.len()), (12, address), (16, stored), (20, offset), (36, READ_ONLY_DATA)] {
            image.set::<4>(header + field, value)?;
        }
        image.set::<2>(pe + SECTION_COUNT, count + 1)?;
        image.set::<4>(pe + IMAGE_SIZE, (address + content.len()).next_multiple_of(in_memory))?;
        image.set::<4>(pe + DATA_SIZE, image.get::<4>(pe + DATA_SIZE) + stored)?;
    }
    // Firmware ignores the checksum, and a signing tool sets it.
    image.set::<4>(pe + CHECKSUM, 0)?;
    Ok(image.0)
}

/// Bytes with little-endian fields of `WIDTH` bytes.
struct Image(Vec<u8>);

impl Image {
    fn get<const WIDTH: usize>(&self, offset: usize) -> usize {
        self.0[offset..][..WIDTH].iter().rfold(0, |value, byte| value << 8 | usize::from(*byte))
    }

    fn set<const WIDTH: usize>(&mut self, offset: usize, value: usize) -> Result<()> {
        ensure!(value >> (8 * WIDTH) == 0, "the kernel and the initrd are too large for a PE file");
        self.0[offset..][..WIDTH].copy_from_slice(&value.to_le_bytes()[..WIDTH]);
        Ok(())
    }

    fn pad(&mut self, alignment: usize) {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
    }
}
