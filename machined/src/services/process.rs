//! A service's main process, started by this machined or by an earlier one.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use corten_node::paths;
use corten_sys::async_fd::Readable;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use serde::{Deserialize, Serialize};

use super::{LAUNCH_COMMAND, Program};

/// Tells a process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    start_ticks: u64,
}

impl ProcessId {
    fn of(pid: i32) -> anyhow::Result<Self> {
        Ok(Self { pid, start_ticks: procfs::process::Process::new(pid)?.stat()?.starttime })
    }

    fn status_file(self) -> PathBuf {
        Path::new(paths::EXIT_STATUSES).join(self.pid.to_string())
    }

    /// How it ended, if it was init that reaped it.
    pub fn take_status_from_init(self) -> Option<String> {
        let status = fs::read_to_string(self.status_file()).ok()?.trim().parse().ok()?;
        let _ = fs::remove_file(self.status_file());
        Some(ExitStatus::from_raw(status).to_string())
    }
}

pub struct Process {
    pub id: ProcessId,
    pidfd: Readable,
}

fn watch(pid: i32) -> anyhow::Result<Readable> {
    let pidfd = pidfd_open(Pid::from_raw(pid).context("no process id")?, PidfdFlags::empty())?;
    Ok(Readable::new(pidfd)?)
}

impl Process {
    pub fn spawn(name: &str, program: &Program, output: File) -> anyhow::Result<Self> {
        let mut description = File::from(rustix::fs::memfd_create("program", rustix::fs::MemfdFlags::CLOEXEC)?);
        io::Write::write_all(&mut description, &serde_json::to_vec(program)?)?;
        io::Seek::rewind(&mut description)?;
        let child = Command::new(paths::MACHINED)
            .args([LAUNCH_COMMAND, name])
            .stdin(description)
            .stderr(Stdio::from(output.try_clone()?))
            .stdout(output)
            .spawn()?;
        // `exited` reaps it.
        let pid = i32::try_from(child.id())?;
        let process = Self { id: ProcessId::of(pid)?, pidfd: watch(pid)? };
        let _ = File::create(process.id.status_file());
        Ok(process)
    }

    pub fn adopt(id: ProcessId) -> Option<Self> {
        // Opened first: if the id still matches afterwards, the pidfd is of that same process.
        let pidfd = watch(id.pid).ok()?;
        (ProcessId::of(id.pid).ok()? == id).then_some(Self { id, pidfd })
    }

    pub fn terminate(&self) {
        // It fails only if the process has ended, which `exited` reports.
        let _ = pidfd_send_signal(self.pidfd.as_fd(), Signal::TERM);
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(self.pidfd.as_fd(), Signal::KILL);
    }

    /// Waits for the end and says how it came.
    pub async fn exited(&self) -> String {
        let _ = self.pidfd.readable().await;
        let own_child = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        if let Ok(Some(status)) = own_child {
            let _ = fs::remove_file(self.id.status_file());
            let raw = status.exit_status().map(|code| code << 8).or(status.terminating_signal());
            return ExitStatus::from_raw(raw.unwrap_or_default()).to_string();
        }
        // init learns of the exit at the same moment as we do.
        for _ in 0..50 {
            if let Some(status) = self.id.take_status_from_init() {
                return status;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        "status unknown".to_owned()
    }
}
