//! What the ISO holds. The names fit 8.3, so it needs neither Rock Ridge nor Joliet.

use std::io::{self, Read, Seek, SeekFrom};

pub const VOLUME_ID: &str = "CORTEN";
/// The slot image.
pub const ROOT_IMAGE: &str = "root.img";
/// The UKI, for the installer to copy.
pub const UKI: &str = "uki.efi";
/// systemd-boot, for the installer to copy.
pub const BOOT_LOADER: &str = "loader.efi";

/// Whether this CD or stick starts with a primary volume descriptor that has our id.
pub fn is_ours(medium: &mut (impl Read + Seek)) -> io::Result<bool> {
    let mut descriptor = [0; 72];
    medium.seek(SeekFrom::Start(16 * 2048))?;
    medium.read_exact(&mut descriptor)?;
    Ok(descriptor.starts_with(b"\x01CD001") && descriptor[40..].trim_ascii_end() == VOLUME_ID.as_bytes())
}
