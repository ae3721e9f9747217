//! A node's cgroups, on hosts with version 1 or version 2 controllers.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corten_sys::device_filter::{self, CharacterDevice};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::keeper::wait_until;

/// Lists a node's cgroups before they exist, as `destroy` may run in other cgroups than `create`.
const FILE: &str = "cgroups.json";
const FORMAT: u32 = 1;

const NEEDED_CONTROLLERS: &str = "+cpu +cpuset +memory +pids";
const OPTIONAL_CONTROLLERS: [&str; 2] = ["+io", "+hugetlb"];

/// The terminals of `/dev/pts`, and what opens them.
const TERMINALS: [CharacterDevice; 2] = [(136, None), (5, Some(2))];

#[derive(Serialize, Deserialize)]
pub(super) struct Cgroups {
    format: u32,
    pub version_1: Vec<Hierarchy>,
    /// Where there are version 1 hierarchies, the node does not see this one. It filters devices.
    pub version_2: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hierarchy {
    /// The controllers, as the hierarchy's folder in `/sys/fs/cgroup` is named.
    pub name: String,
    pub cgroup: PathBuf,
}

impl Cgroups {
    pub fn load(node_folder: &Path) -> Result<Self> {
        let cgroups: Self = serde_json::from_slice(&fs::read(node_folder.join(FILE))?)?;
        ensure!(cgroups.format == FORMAT, "{FILE} has format {}; use the osctl that wrote it", cgroups.format);
        Ok(cgroups)
    }

    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.version_1.iter().map(|hierarchy| &hierarchy.cgroup).chain([&self.version_2])
    }

    pub fn join(&self) -> Result<()> {
        self.all().try_for_each(|cgroup| {
            fs::write(cgroup.join("cgroup.procs"), "0").with_context(|| format!("joining {}", cgroup.display()))
        })
    }
}

pub(super) fn create(node_folder: &Path, name: &str) -> Result<()> {
    let cgroups = place(name)?;
    corten_node::fs::replace(&node_folder.join(FILE), &serde_json::to_vec(&cgroups)?, 0o644, None)?;
    for cgroup in cgroups.all() {
        fs::create_dir(cgroup).with_context(|| format!("creating the cgroup {}", cgroup.display()))?;
    }
    for Hierarchy { name, cgroup } in &cgroups.version_1 {
        // A new cpuset has no CPUs and takes no process.
        if name.split(',').any(|controller| controller == "cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(cgroup.join(file), fs::read(cgroup.with_file_name(file))?)?;
            }
            fs::write(cgroup.join("cgroup.clone_children"), "1")?;
        }
    }
    // Version 1's own allow-list would stop privileged pods, whose runtime asks it for every device.
    let devices = super::enter::DEVICES.map(|(_, major, minor)| (major, Some(minor)));
    device_filter::allow_only(File::open(&cgroups.version_2)?.as_fd(), &[&devices[..], &TERMINALS].concat())
        .context("restricting the node's devices")
}

/// Decides where the cgroups go: beneath the caller's own, so that its limits cover the node.
fn place(name: &str) -> Result<Cgroups> {
    let mounts = files::mounts()?;
    let (mut version_1, mut version_2) = (Vec::new(), None);
    for own in Process::myself()?.cgroups()? {
        let controllers: Vec<_> = own.controllers.iter().filter(|controller| !controller.is_empty()).collect();
        let kind = if controllers.is_empty() { "cgroup2" } else { "cgroup" };
        let path = mounts.iter().filter(|mount| mount.fs_type == kind).find_map(|mount| {
            let has = |controller: &&String| match controller.split_once('=') {
                Some((key, value)) => mount.super_options.get(key) == Some(&Some(value.into())),
                None => mount.super_options.contains_key(*controller),
            };
            let below = Path::new(&own.pathname).strip_prefix(&mount.root).ok()?;
            controllers.iter().all(has).then(|| mount.mount_point.join(below))
        });
        match path {
            Some(path) if controllers.is_empty() => version_2 = Some(path),
            Some(path) => version_1
                .push(Hierarchy { name: own.controllers.join(",").replace("name=", ""), cgroup: path.join(name) }),
            None => {}
        }
    }
    let mut parent =
        version_2.context("the sandbox needs a cgroup2 file system mounted, with or without controllers")?;
    if !version_1.iter().any(|hierarchy| hierarchy.name.contains("memory")) {
        version_1.clear();
        parent = nearest_delegating(&parent)?;
    }
    Ok(Cgroups { format: FORMAT, version_1, version_2: parent.join(name) })
}

/// In version 2, only the root or a cgroup without processes can hand controllers down.
fn nearest_delegating(own: &Path) -> Result<PathBuf> {
    let enable = |cgroup: &Path, controllers: &str| {
        let control = File::options().write(true).open(cgroup.join("cgroup.subtree_control"));
        control.and_then(|mut control| io::Write::write_all(&mut control, controllers.as_bytes())).is_ok()
    };
    let parent = own.ancestors().find(|cgroup| enable(cgroup, NEEDED_CONTROLLERS)).with_context(|| {
        format!("neither {} nor a cgroup above it can enable {NEEDED_CONTROLLERS} for a node", own.display())
    })?;
    for controller in OPTIONAL_CONTROLLERS {
        enable(parent, controller);
    }
    Ok(parent.into())
}

/// Removes the cgroups of a node that is off, with those that it made inside them.
pub(super) fn remove(node_folder: &Path) -> Result<()> {
    if !node_folder.join(FILE).exists() {
        return Ok(());
    }
    for cgroup in Cgroups::load(node_folder)?.all() {
        // A cgroup stays busy for a moment after its last process has ended.
        let removed = wait_until(Duration::from_secs(60), || match remove_tree(cgroup) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok((!cgroup.exists()).then_some(())),
            other => Ok(Some(other?)),
        });
        removed
            .and_then(|removed| removed.context("it still holds processes"))
            .with_context(|| format!("removing the cgroup {}", cgroup.display()))?;
    }
    files::remove_if_present(&node_folder.join(FILE))
}

fn remove_tree(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}
