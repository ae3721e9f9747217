//! A service's own view of the host's files, for `extraVolumes` and `extraMounts`. It runs in `machined launch`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::mount::{mount, mount_change, move_mount, open_tree};
use serde::{Deserialize, Serialize};

use crate::host::writable;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    source: String,
    target: String,
    read_only: bool,
    shared: bool,
}

impl From<&corten_config::Mount> for Mount {
    fn from(mount: &corten_config::Mount) -> Self {
        let corten_config::Mount { source, target, read_only, shared } = mount.clone();
        Self { source, target, read_only, shared }
    }
}

fn copy_of(path: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    open_tree(CWD, path, flags).with_context(|| format!("opening {}", path.display()))
}

fn attach(tree: &OwnedFd, target: &Path) -> Result<()> {
    Ok(move_mount(tree, "", CWD, target.canonicalize()?, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

impl Mount {
    fn open(&self, user: Option<u32>) -> Result<OwnedFd> {
        if !Path::new(&self.source).exists() {
            fs::create_dir_all(writable(&self.source)).with_context(|| format!("creating {}", self.source))?;
        }
        let tree = copy_of(Path::new(&self.source))?;
        // The files keep their owner and mode on the host, where a key may be for root alone.
        if let Some(Err(error)) = user.map(|id| corten_sys::mount::give_to(tree.as_fd(), id)) {
            eprintln!("the service can use only what {} offers to every user: {error}", self.source);
        }
        if self.read_only {
            corten_sys::mount::make_read_only(tree.as_fd())?;
        }
        Ok(tree)
    }
}

fn create(path: &Path, is_folder: bool) -> std::io::Result<()> {
    match path.parent().filter(|_| !is_folder) {
        Some(folder) => fs::create_dir_all(folder).and_then(|()| File::create_new(path).map(drop)),
        None => fs::create_dir_all(path),
    }
}

/// Covers a folder with one in memory that shows the same things, and can take more.
fn cover(folder: &Path) -> Result<()> {
    let mut children = Vec::new();
    for child in fs::read_dir(folder)? {
        let (path, kind) = child.and_then(|child| Ok((child.path(), child.file_type()?)))?;
        let content = if kind.is_symlink() { Err(path.read_link()?) } else { Ok(copy_of(&path)?) };
        children.push((path, kind.is_dir(), content));
    }
    // A mount on the root would not be seen, so that one is made elsewhere and entered.
    let is_root = folder.parent().is_none();
    let place = if is_root { Path::new("/tmp") } else { folder };
    mount("tmpfs", place, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=0755")?;
    if is_root {
        chroot(place)?;
        std::env::set_current_dir("/")?;
    }
    children.into_iter().try_for_each(|(path, is_folder, content)| match content {
        Ok(tree) => create(&path, is_folder).map_err(Into::into).and_then(|()| attach(&tree, &path)),
        Err(link) => Ok(symlink(link, path)?),
    })
}

fn make_mount_point(target: &Path, is_folder: bool) -> Result<()> {
    let existing = target.ancestors().find(|path| path.exists()).context("there is no root")?;
    if existing == target {
        return Ok(());
    }
    // Covering `/etc` would keep the service from seeing a new `resolv.conf`.
    match create(Path::new(&writable(&target.to_string_lossy())), is_folder) {
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
            cover(&existing.canonicalize()?)?;
            Ok(create(target, is_folder)?)
        }
        created => Ok(created?),
    }
}

/// `mounts` has each before those within it. The service runs as `user`, or as root.
pub fn enter(mounts: &[Mount], user: Option<u32>) -> Result<()> {
    if mounts.is_empty() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    // A copy that is taken before the namespace stops sharing goes on sharing.
    let shared = mounts.iter().map(|mount| mount.shared.then(|| mount.open(user)).transpose());
    let shared: Vec<_> = shared.collect::<Result<_>>()?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let trees = mounts.iter().zip(shared).map(|(mount, tree)| tree.map_or_else(|| mount.open(user), Ok));
    for (mount, tree) in mounts.iter().zip(trees.collect::<Result<Vec<_>>>()?) {
        let (target, tree) = (Path::new(&mount.target), File::from(tree));
        let attached = make_mount_point(target, tree.metadata()?.is_dir()).and_then(|()| attach(&tree.into(), target));
        attached.with_context(|| format!("mounting {} on {}", mount.source, mount.target))?;
    }
    Ok(())
}
