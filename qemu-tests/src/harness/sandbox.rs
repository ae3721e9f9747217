//! Reaching into a sandbox node from its host, for what no pod is there to do.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::{Cluster, Program};

/// The child of `parent` that runs `program`.
fn child_named(parent: u32, program: &str) -> Option<u32> {
    let pids = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let lines = [format!("Name:\t{program}\n"), format!("PPid:\t{parent}\n")];
    let status = |pid: u32| fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    // Services such as kube-prism run machined's program too, with arguments.
    let is_service = |pid: u32| {
        program == "machined" && fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it != b"/usr/bin/machined\0")
    };
    pids.filter(|pid| !is_service(*pid)).find(|pid| lines.iter().all(|line| status(*pid).contains(line)))
}

impl Cluster<'_> {
    /// As the host numbers it.
    fn sandbox_init(&self) -> Result<u32> {
        self.show()?[0].pid.and_then(|keeper| child_named(keeper, "init")).context("the node is not running")
    }

    /// The node's files, with its mounts, until its next boot.
    pub fn sandbox_root(&self) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root", self.sandbox_init()?).into())
    }

    /// Both paths are within the node's root.
    pub fn sandbox_bind(&self, source: &str, target: &str) -> Result<()> {
        let enter = Program::new("nsenter").words(&format!("--target {} --mount --pid", self.sandbox_init()?));
        enter
            .words("/usr/bin/mount --no-mtab --bind")
            .arg(format!("/{source}"))
            .arg(format!("/{target}"))
            .run()
            .map(drop)
    }

    pub fn sandbox_kill_machined(&self) -> Result<()> {
        let pid = child_named(self.sandbox_init()?, "machined").and_then(|pid| Pid::from_raw(pid.cast_signed()));
        Ok(kill_process(pid.context("machined is not running")?, Signal::KILL)?)
    }
}
