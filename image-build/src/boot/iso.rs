//! The installer ISO. It boots through UEFI, as a CD or copied to a disk.

use std::fs;
use std::path::Path;

use anyhow::Result;
use corten_disk::{esp, iso};

use crate::tools::{Tools, run};

/// Writes the ISO called `name` in `folder`, which already holds [`iso::ROOT_IMAGE`].
pub fn write(folder: &Path, name: &str, boot_loader: &[u8], uki: &[u8], tools: &Tools) -> Result<()> {
    fs::write(folder.join(iso::BOOT_LOADER), boot_loader)?;
    fs::write(folder.join(iso::UKI), uki)?;
    fs::write(folder.join("esp.img"), esp::boot_image(boot_loader, uki)?)?;

    let mut xorriso = tools.command("xorriso", "xorriso")?;
    // Only fixed names go on the command line: xorriso gives meaning to `=` and more in a path.
    xorriso.current_dir(folder).args(["-no_rc", "-as", "mkisofs", "-V", iso::VOLUME_ID, "-o", name]);
    // Rock Ridge would record the host's owners and modes.
    xorriso.args(["--norock", "--set_all_file_dates", "2000010100000000"]);
    // One FAT image is both the CD's boot image and the disk's EFI partition. The table is an MBR:
    // booted from a GPT partition, init would wait for a system disk that has it.
    xorriso.args(["-append_partition", "2", "0xef", "esp.img"]);
    xorriso.args(["-e", "--interval:appended_partition_2:all::", "-no-emul-boot"]);
    // As a file, the catalogue would carry the time of the build.
    xorriso.arg("--boot-catalog-hide");
    run("xorriso", xorriso.args([iso::ROOT_IMAGE, iso::UKI, iso::BOOT_LOADER])).map(drop)
}
