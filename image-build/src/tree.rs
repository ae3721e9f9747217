//! A file system that exists only as a list, so that building it needs no privileges.
//!
//! Root owns everything, every time is zero, and a file is either executable or not: neither the
//! host nor a package can bring in a set-user-id bit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::digest;

/// As many links as Linux follows in one path.
const LINK_LIMIT: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder,
    Link(PathBuf),
    File { content: Content, executable: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Bytes(Vec<u8>),
    /// A file in the cache, where a path always names the same bytes.
    Cached(PathBuf),
}

impl Content {
    pub fn read(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Cached(path) => fs::read(path).with_context(|| format!("reading {}", path.display()))?.into(),
        })
    }
}

/// Nodes by absolute path. A folder sorts before what it holds.
#[derive(Clone, Default)]
pub struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    /// Adds a node and the folders above it.
    pub fn add(&mut self, path: impl AsRef<Path>, node: Node) -> Result<()> {
        let path = path.as_ref();
        ensure!(path.is_absolute() && path == without_dots(path), "{} is not a plain absolute path", path.display());
        if let Some(parent) = path.parent() {
            self.add(parent, Node::Folder)?;
        }
        match self.0.get(path) {
            Some(existing) => ensure!(*existing == node, "two different things are listed at {}", path.display()),
            None => drop(self.0.insert(path.to_owned(), node)),
        }
        Ok(())
    }

    pub fn add_file(&mut self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) -> Result<()> {
        self.add(path, Node::File { content: Content::Bytes(content.into()), executable: false })
    }

    pub fn add_program(&mut self, path: impl AsRef<Path>, content: Content) -> Result<()> {
        self.add(path, Node::File { content, executable: true })
    }

    /// Adds the file at `path` under the cache entry `folder`. A link brings its target along.
    pub fn keep(&mut self, folder: &Path, path: impl AsRef<Path>) -> Result<()> {
        let mut path = path.as_ref().to_owned();
        for _ in 0..LINK_LIMIT {
            let source = folder.join(path.strip_prefix("/").context("the path must be absolute")?);
            let metadata = source.symlink_metadata()?;
            if !metadata.is_symlink() {
                ensure!(metadata.is_file(), "it is not a file");
                let executable = metadata.permissions().mode() & 0o100 != 0;
                return self.add(path, Node::File { content: Content::Cached(source), executable });
            }
            let target = source.read_link()?;
            self.add(&path, Node::Link(target.clone()))?;
            path.pop();
            path = without_dots(&path.join(target));
        }
        bail!("its links form a loop")
    }

    pub fn extend(&mut self, other: Self) -> Result<()> {
        other.0.into_iter().try_for_each(|(path, node)| self.add(path, node))
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.0.iter().map(|(path, node)| (path.as_path(), node))
    }

    /// The file that opening `path` would give, with this tree as the root.
    pub fn file(&self, path: impl AsRef<Path>) -> Option<&Content> {
        let mut path = path.as_ref().to_owned();
        'restart: for _ in 0..LINK_LIMIT {
            let mut walked = PathBuf::new();
            let mut rest = path.components();
            while let Some(component) = rest.next() {
                walked = without_dots(&walked.join(component));
                if let Node::Link(target) = self.0.get(&walked)? {
                    path = walked.parent()?.join(target).join(rest);
                    continue 'restart;
                }
            }
            let Node::File { content, .. } = self.0.get(&walked)? else { break };
            return Some(content);
        }
        None
    }

    /// Like [`Self::file`], for a file that `rootfs/packages.toml` has to keep.
    pub fn require(&self, path: &str) -> Result<&Content> {
        self.file(path).with_context(|| format!("rootfs/packages.toml must keep {path}"))
    }

    /// Differs whenever the archive would, without reading the cached files.
    pub fn fingerprint(&self) -> String {
        let describe = |(path, node): (&Path, &Node)| match node {
            Node::File { content: Content::Bytes(bytes), executable } => {
                format!("{path:?} {executable} {}\n", digest::sha256(bytes))
            }
            _ => format!("{path:?} {node:?}\n"),
        };
        digest::sha256(self.nodes().map(describe).collect::<String>())
    }

    pub fn write_tar<W: Write>(&self, out: W) -> Result<W> {
        let mut archive = tar::Builder::new(out);
        for (path, node) in self.nodes().filter(|(path, _)| path.parent().is_some()) {
            append(&mut archive, path.strip_prefix("/")?, node)
                .with_context(|| format!("archiving {}", path.display()))?;
        }
        Ok(archive.into_inner()?)
    }
}

fn append(archive: &mut tar::Builder<impl Write>, name: &Path, node: &Node) -> io::Result<()> {
    let header = |kind, mode, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header
    };
    match node {
        Node::Folder => archive.append_data(&mut header(EntryType::Directory, 0o755, 0), name, io::empty()),
        Node::Link(target) => archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), name, target),
        Node::File { content, executable } => {
            let header = |size| header(EntryType::Regular, if *executable { 0o755 } else { 0o644 }, size);
            match content {
                Content::Bytes(bytes) => archive.append_data(&mut header(bytes.len() as u64), name, &bytes[..]),
                Content::Cached(path) => {
                    archive.append_data(&mut header(path.metadata()?.len()), name, File::open(path)?)
                }
            }
        }
    }
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
    }
    plain
}

/// The files under a folder of the host, relative to it and sorted.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("listing {}", folder.display()))? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?.into_iter().map(|file| name.join(file)));
        } else {
            files.push(name);
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_resolve_inside_the_tree() {
        let mut tree = Tree::default();
        tree.add_file("/usr/lib/real", "content").unwrap();
        for (path, target) in [("/lib64", "usr/lib64"), ("/usr/lib64/ld", "../lib/real"), ("/a", "/b"), ("/b", "a")] {
            tree.add(path, Node::Link(target.into())).unwrap();
        }
        tree.add("/host", Node::Link("/etc/passwd".into())).unwrap();
        assert_eq!(tree.file("/lib64/ld"), Some(&Content::Bytes(b"content".into())));
        for absent in ["/a", "/host", "/lib64", "/lib64/other"] {
            assert_eq!(tree.file(absent), None, "{absent}");
        }
    }

    #[test]
    fn a_path_holds_one_thing() {
        let mut tree = Tree::default();
        tree.add_file("/etc/file", "one").unwrap();
        for path in ["/etc/file", "/etc/file/below", "/etc", "/etc/../other", "relative"] {
            assert!(tree.add_file(path, "two").is_err(), "{path}");
        }
    }

    #[test]
    fn a_kept_link_brings_its_target_without_set_user_id() {
        let package = tempfile::tempdir().unwrap();
        fs::write(package.path().join("mount"), "program").unwrap();
        fs::write(package.path().join("unlisted"), "").unwrap();
        fs::set_permissions(package.path().join("mount"), fs::Permissions::from_mode(0o4750)).unwrap();
        std::os::unix::fs::symlink("mount", package.path().join("link")).unwrap();
        let mut tree = Tree::default();
        tree.keep(package.path(), "/link").unwrap();

        let archive = tree.write_tar(Vec::new()).unwrap();
        let mut archive = tar::Archive::new(&archive[..]);
        let headers = archive.entries().unwrap().map(|entry| entry.unwrap().header().clone());
        let found: Vec<_> =
            headers.map(|header| (header.path().unwrap().into_owned(), header.mode().unwrap())).collect();
        assert_eq!(found, [("link".into(), 0o777), ("mount".into(), 0o755)]);
    }
}
