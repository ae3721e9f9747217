//! The filesystems and folders that every other program takes for granted.

use std::ffi::CStr;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use corten_node::{in_sandbox, paths};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change, mount_remount};

use crate::console;

pub struct Mount {
    pub target: &'static str,
    kind: &'static str,
    flags: MountFlags,
    options: &'static CStr,
}

const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const INERT: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

const fn entry(target: &'static str, kind: &'static str, flags: MountFlags, options: &'static CStr) -> Mount {
    Mount { target, kind, flags, options }
}

/// Mounted in the initrd and moved into the root.
pub const BASE: [Mount; 4] = [
    entry("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=0755"),
    entry("/proc", "proc", INERT, c""),
    entry("/sys", "sysfs", INERT, c""),
    entry("/run", "tmpfs", NO_DEVICES, c"mode=0755"),
];

const REQUIRED: [Mount; 4] = [
    entry("/tmp", "tmpfs", NO_DEVICES, c"mode=1777,size=10%"),
    entry("/dev/pts", "devpts", MountFlags::NOSUID.union(MountFlags::NOEXEC), c"gid=5,mode=0620,ptmxmode=0666"),
    entry("/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777"),
    entry("/sys/fs/cgroup", "cgroup2", INERT, c"nsdelegate,memory_recursiveprot"),
];

const BPF: Mount = entry("/sys/fs/bpf", "bpf", INERT, c"mode=0700");

/// These show the whole kernel, so a sandbox does not get them.
const KERNEL_WIDE: [Mount; 4] = [
    entry("/sys/kernel/security", "securityfs", INERT, c""),
    entry("/sys/kernel/tracing", "tracefs", INERT, c""),
    entry("/sys/fs/pstore", "pstore", INERT, c""),
    entry("/dev/hugepages", "hugetlbfs", NO_DEVICES, c""),
];

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

impl Mount {
    fn ensure(&self) -> Result<()> {
        let target = Path::new(self.target);
        let attempt = || {
            fs::create_dir_all(target)?;
            if target.metadata()?.dev() == target.join("..").metadata()?.dev() {
                mount(self.kind, target, self.kind, self.flags, self.options)?;
            }
            io::Result::Ok(())
        };
        attempt().with_context(|| format!("mounting {} on {}", self.kind, self.target))
    }

    /// For what a node can run without.
    fn offer(&self) {
        if let Err(error) = self.ensure() {
            console::info(format_args!("{error:#}"));
        }
    }
}

pub fn mount_base() -> Result<()> {
    BASE.iter().try_for_each(Mount::ensure)
}

pub fn mount_efi_variables() {
    entry(paths::EFI_VARIABLES, "efivarfs", INERT, c"").offer();
}

pub fn prepare_root() -> Result<()> {
    BASE.iter().chain(&REQUIRED).try_for_each(Mount::ensure)?;
    BPF.offer();
    if !in_sandbox() {
        KERNEL_WIDE.iter().for_each(Mount::offer);
    }
    for (link, target) in DEVICE_LINKS.into_iter().filter(|(link, _)| !Path::new(link).is_symlink()) {
        symlink(target, link).context(link)?;
    }
    for (folder, mode) in [(paths::RUN, 0o755), (paths::LOG_PIPES, 0o700), (paths::EXIT_STATUSES, 0o700)] {
        DirBuilder::new().recursive(true).mode(mode).create(folder).context(folder)?;
    }
    bind_etc().context("preparing /etc")?;
    // Volume plugins mount in their own containers, and the kubelet must see it.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC).context("sharing mounts")
}

fn bind_etc() -> io::Result<()> {
    copy_tree(Path::new("/etc"), Path::new(paths::ETC))?;
    mount_bind(paths::ETC, "/etc")?;
    // As a peer of /run, it would repeat its own submounts there.
    mount_change("/etc", MountPropagationFlags::PRIVATE)?;
    Ok(mount_remount("/etc", MountFlags::BIND | MountFlags::RDONLY | NO_DEVICES, "")?)
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if metadata.is_symlink() {
        symlink(from.read_link()?, to)
    } else if metadata.is_dir() {
        DirBuilder::new().mode(metadata.mode()).create(to)?;
        from.read_dir()?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))
        })
    } else {
        fs::copy(from, to).map(drop)
    }
}
