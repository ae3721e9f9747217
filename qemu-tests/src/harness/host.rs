//! The machine that the tests run on.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::{Env, Program};

/// Leaves this process with a loopback link and no other, and with mounts of its own.
pub fn enter_own_namespaces() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("the sandbox needs root")?;
    // Then shared, as under systemd, so that a mount which escapes a node shows up here.
    for propagation in [MsFlags::MS_PRIVATE, MsFlags::MS_SHARED] {
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | propagation, None::<&str>)?;
    }
    Program::new("ip").words("link set lo up").run().map(drop)
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn text(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// The cgroups that belong to any cluster.
fn cluster_cgroups() -> Vec<String> {
    let (mut found, mut unvisited) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(folder) = unvisited.pop() {
        if folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("corten-")) {
            found.push(folder.display().to_string());
        } else {
            unvisited.extend(children(&folder).filter(|child| child.is_dir() && !child.is_symlink()));
        }
    }
    found
}

/// Checks that no file, process, mount, loop device, link, table or cgroup of a cluster remains.
pub fn expect_no_trace(env: &Env, name: &str, id: Option<&str>) -> Result<()> {
    let folder = env.state().join(name);
    let path = folder.to_string_lossy();
    let mut traces: Vec<_> = folder.exists().then(|| "its folder".to_owned()).into_iter().collect();
    for process in children(Path::new("/proc")) {
        let works_there = process.join("cwd").read_link().is_ok_and(|cwd| cwd.to_string_lossy().starts_with(&*path));
        let is_inside = id.is_some_and(|id| text(&process.join("cgroup")).contains(id));
        let command = text(&process.join("cmdline"));
        // One that has ended, and waits to be reaped, has no command line.
        if !command.is_empty() && (works_there || is_inside || command.contains(&*path)) {
            traces.push(format!("the process {command:?}"));
        }
    }
    let (mounts, escaped) = (text(Path::new("/proc/self/mountinfo")), path.replace(' ', r"\040"));
    traces.extend(mounts.lines().filter(|mount| mount.contains(&escaped)).map(|mount| format!("the mount {mount}")));
    let devices =
        children(Path::new("/sys/block")).filter(|disk| text(&disk.join("loop/backing_file")).contains(&*path));
    traces.extend(devices.map(|device| device.display().to_string()));
    if let Some(id) = id {
        traces.extend(cluster_cgroups().into_iter().filter(|cgroup| cgroup.contains(id)));
        traces.extend(text(Path::new("/proc/net/dev")).contains(id).then(|| "its link".to_owned()));
        // Only root can have made a table, or list them.
        if nix::unistd::geteuid().is_root() && Program::new("nft").words("list tables").run()?.contains(id) {
            traces.push("its nftables table".to_owned());
        }
    }
    ensure!(traces.is_empty(), "cluster {name} left behind: {}", traces.join("; "));
    Ok(())
}
