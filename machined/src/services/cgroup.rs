//! A cgroup per service under `/system`. Nodes have cgroup v2; a sandbox has what its host has.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "system";
const CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];
/// A reservation counts only as far as the parent's does. This covers those of all services.
const PARENT_RESERVED_MIB: u64 = 1024;
/// Against `kubepods`, which has about 39 per core. A busy node must still answer.
const PARENT_CPU_WEIGHT: &str = "500";

/// The kernel's default, in microseconds.
const CPU_PERIOD: u64 = 100_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub millicores: Option<u64>,
    /// Its share against the other services, of which each counts as one core.
    pub weight_millicores: Option<u64>,
}

#[derive(Clone)]
pub struct Cgroups {
    /// One for v2; for v1, one per controller.
    hierarchies: Vec<PathBuf>,
    unified: bool,
}

fn write(folder: &Path, file: &str, value: impl AsRef<[u8]>) -> anyhow::Result<()> {
    fs::write(folder.join(file), value).with_context(|| format!("writing {}", folder.join(file).display()))
}

impl Cgroups {
    pub fn detect() -> Self {
        let root = Path::new(ROOT);
        let unified = root.join("cgroup.controllers").exists();
        let hierarchies = match unified {
            true => vec![root.to_owned()],
            false => CONTROLLERS.iter().chain(&["cpuacct"]).map(|name| root.join(name)).collect(),
        };
        Self { hierarchies, unified }
    }

    /// The path that containerd and the kubelet know a service's cgroup by.
    pub fn path(name: &str) -> String {
        format!("/{PARENT}/{name}")
    }

    fn folders(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.hierarchies.iter().map(move |root| root.join(PARENT).join(name))
    }

    /// Moves init and machined out of the root, which in a cgroup namespace may have either
    /// processes or controllers for its children.
    pub fn prepare(&self) -> anyhow::Result<()> {
        self.join("init", 1)?;
        self.join("machined", std::process::id())?;
        if self.unified {
            let parent = Path::new(ROOT).join(PARENT);
            for controller in CONTROLLERS {
                write(Path::new(ROOT), "cgroup.subtree_control", format!("+{controller}"))?;
                write(&parent, "cgroup.subtree_control", format!("+{controller}"))?;
            }
            write(&parent, "cpu.weight", PARENT_CPU_WEIGHT)?;
        }
        self.reserve("", PARENT_RESERVED_MIB)?;
        self.reserve("init", 4)?;
        self.reserve("machined", 32)
    }

    pub fn create(&self, name: &str) -> io::Result<()> {
        self.folders(name).try_for_each(fs::create_dir_all)
    }

    pub fn join(&self, name: &str, pid: u32) -> anyhow::Result<()> {
        self.create(name).with_context(|| format!("creating the cgroup of {name}"))?;
        self.folders(name).try_for_each(|folder| write(&folder, "cgroup.procs", pid.to_string()))
    }

    /// Cgroup v1 has no reservations.
    pub fn reserve(&self, name: &str, mib: u64) -> anyhow::Result<()> {
        self.folders(name)
            .filter(|_| self.unified)
            .try_for_each(|folder| write(&folder, "memory.min", format!("{mib}M")))
    }

    /// The cgroup outlasts the process, so what is not set goes back to its default.
    pub fn limit(&self, name: &str, limits: Limits) -> anyhow::Result<()> {
        let quota = limits.millicores.map(|millicores| (millicores.saturating_mul(CPU_PERIOD) / 1000).max(1000));
        let weight = |one_core: u64, most| {
            limits.weight_millicores.map(|it| (it.saturating_mul(one_core) / 1000).clamp(2, most))
        };
        let settings = match self.unified {
            true => [
                ("memory.max", limits.memory_bytes, "max"),
                ("cpu.max", quota, "max"),
                ("cpu.weight", weight(100, 10_000), "100"),
            ],
            false => [
                ("memory.limit_in_bytes", limits.memory_bytes, "-1"),
                ("cpu.cfs_quota_us", quota, "-1"),
                ("cpu.shares", weight(1024, 262_144), "1024"),
            ],
        };
        for (file, value, default) in settings {
            for folder in self.folders(name).filter(|folder| folder.join(file).exists()) {
                write(&folder, file, value.map_or(default.to_owned(), |value| value.to_string()))?;
            }
        }
        Ok(())
    }

    fn members(&self, name: &str) -> Vec<Pid> {
        let list = self.folders(name).next().and_then(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
        // A process outside our namespace shows as 0, which `kill` would take for our own group.
        list.unwrap_or_default()
            .lines()
            .filter_map(|pid| pid.parse().ok())
            .filter(|pid| *pid > 1)
            .map(Pid::from_raw)
            .collect()
    }

    /// Sends `SIGKILL` to every member.
    pub fn kill(&self, name: &str) {
        if !(self.unified && self.folders(name).all(|folder| write(&folder, "cgroup.kill", "1").is_ok())) {
            for pid in self.members(name) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
    }

    /// Kills until nobody is left, so that no earlier copy still holds a port or a data folder.
    pub async fn empty(&self, name: &str) -> anyhow::Result<()> {
        for _ in 0..200 {
            if self.members(name).is_empty() {
                return Ok(());
            }
            self.kill(name);
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        bail!("processes of its last run do not end: {:?}", self.members(name))
    }
}
