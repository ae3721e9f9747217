//! The writable paths that Kubernetes and its add-ons expect of a host, kept on EPHEMERAL.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use corten_node::paths;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

/// Each bound path has its content at the same path beneath this folder.
const STORE: &str = "/var/lib/corten/host";
pub const BOUND: [&str; 4] = ["/etc/cni", "/etc/kubernetes", "/opt", "/usr/libexec/kubernetes"];
/// udevd makes `/run/udev` itself, but a sandbox has no udevd.
const FOLDERS: [&str; 6] =
    ["/var/log", "/var/lib/kubelet", "/etc/cni/net.d", "/etc/kubernetes/manifests", "/opt/cni/bin", "/run/udev"];
const VAR_RUN: &str = "/var/run";

pub fn ensure() -> Result<()> {
    // This covers /var/lib/kubelet. Binding that to itself would show each pod volume twice.
    mount_change(paths::EPHEMERAL, MountPropagationFlags::SHARED).context("sharing /var")?;
    if !Path::new(VAR_RUN).is_symlink() {
        symlink("/run", VAR_RUN).context(VAR_RUN)?;
    }
    for target in BOUND {
        bind(&format!("{STORE}{target}"), target).with_context(|| format!("making {target} writable"))?;
    }
    FOLDERS.into_iter().try_for_each(|folder| fs::create_dir_all(folder).context(folder))
}

fn bind(source: &str, target: &str) -> io::Result<()> {
    fs::create_dir_all(source)?;
    let identity = |path| fs::metadata(path).map(|found| (found.dev(), found.ino()));
    if identity(source)? != identity(target)? {
        mount_bind(source, target)?;
    }
    Ok(())
}
