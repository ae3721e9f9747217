//! Unpacking verified packages. No maintainer script runs.

use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Result, bail};

/// Lays the package out in `folder` as it would be installed. The name of `file` tells its format.
pub fn unpack(file: &str, content: &[u8], folder: &Path) -> Result<()> {
    if file.ends_with(".deb") {
        let mut archive = ar::Archive::new(content);
        while let Some(member) = archive.next_entry() {
            let member = member?;
            let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
            if name.starts_with("data.tar") {
                return untar(&name, member, folder);
            }
        }
        bail!("it has no data.tar");
    } else if let Some(stem) = file.strip_suffix(".conda") {
        let name = format!("pkg-{stem}.tar.zst");
        untar(&name, zip::ZipArchive::new(Cursor::new(content))?.by_name(&name)?, &folder.join("usr"))
    } else {
        untar(file, content, &folder.join("usr"))
    }
}

fn untar(name: &str, compressed: impl Read, folder: &Path) -> Result<()> {
    let plain: Box<dyn Read> = match name.rsplit_once(".tar") {
        Some((_, ".xz")) => Box::new(liblzma::read::XzDecoder::new(compressed)),
        Some((_, ".zst")) => Box::new(zstd::Decoder::new(compressed)?),
        Some((_, ".bz2")) => Box::new(bzip2::read::MultiBzDecoder::new(compressed)),
        Some((_, "")) => Box::new(compressed),
        _ => bail!("{name} has an unknown compression"),
    };
    Ok(tar::Archive::new(plain).unpack(folder)?)
}
