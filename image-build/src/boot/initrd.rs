//! The initrd. It is small, so it is not compressed.

use std::io::Write;

use anyhow::Result;
use cpio::newc::{self, Builder, ModeFileType};

use crate::check::check;
use crate::tree::{Content, Node, Tree};

pub fn build(init: &Content, modules: &Tree) -> Result<Vec<u8>> {
    let mut tree = modules.clone();
    tree.add_program("/init", init.clone())?;
    tree.add("/dev", Node::Folder)?;
    check("the initrd", &tree)?;

    let mut archive = Vec::new();
    let mut append = |entry: Builder, kind, content: &[u8]| {
        let mut writer = entry.set_mode_file_type(kind).write(&mut archive, content.len().try_into()?);
        writer.write_all(content)?;
        anyhow::Ok(writer.finish().map(drop)?)
    };
    for (path, node) in tree.nodes().filter(|(path, _)| path.parent().is_some()) {
        let entry = Builder::new(&path.strip_prefix("/")?.to_string_lossy()).mode(0o755);
        match node {
            Node::Folder => append(entry, ModeFileType::Directory, &[]),
            Node::Link(target) => append(entry, ModeFileType::Symlink, target.as_os_str().as_encoded_bytes()),
            Node::File { content, .. } => append(entry, ModeFileType::Regular, &content.read()?),
        }?;
    }
    // The kernel opens it as init's standard streams, before anything is mounted.
    append(Builder::new("dev/console").mode(0o600).rdev_major(5).rdev_minor(1), ModeFileType::Char, &[])?;
    Ok(newc::trailer(archive)?)
}
