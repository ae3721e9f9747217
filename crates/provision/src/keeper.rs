//! The processes that outlive a command: starting them, finding them again and ending them.
//!
//! A keeper records its process id and start time, so that a reused id is never signalled. Until
//! it has, a file lock stands for it: the lock is taken before the keeper is started and is its
//! standard input, so there is no moment at which it runs unknown.

use std::fs::{self, File, TryLockError};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use procfs::process::Process;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use crate::{Cluster, files, qemu, sandbox};

const PATIENCE: Duration = Duration::from_secs(120);

/// Runs the keeper that `cluster keep ROLE FOLDER` names.
pub fn keep(role: &str, folder: &Path) -> Result<()> {
    let keeper = Keeper { folder: folder.into(), role };
    close_inherited_files()?;
    nix::unistd::setsid()?;
    nix::sys::prctl::set_name(c"osctl")?;
    keeper.record_self()?;
    std::env::set_current_dir(folder)?;
    let for_node = |run: fn(&Cluster, &crate::Node) -> Result<()>| {
        let cluster = Cluster::in_folder(folder.parent().context("a node's folder has no parent")?)?;
        run(&cluster, cluster.node(&folder.file_name().unwrap_or_default().to_string_lossy())?)
    };
    match role {
        qemu::SWITCH => qemu::switch::run(&Cluster::in_folder(folder)?),
        qemu::GATEWAY => qemu::machine::become_gateway(&Cluster::in_folder(folder)?),
        qemu::MACHINE => for_node(qemu::machine::become_node),
        sandbox::BRIDGE => sandbox::network::run(&Cluster::in_folder(folder)?),
        sandbox::SUPERVISOR => for_node(sandbox::supervisor::run),
        sandbox::INIT => for_node(sandbox::enter::become_init),
        _ => bail!("there is no keeper {role:?}"),
    }
}

/// A pipe or a lock of whoever ran the command must not be held for the cluster's lifetime.
fn close_inherited_files() -> Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let inherited: Vec<RawFd> = names.filter_map(|name| name.parse().ok()).filter(|&fd| fd > 2).collect();
    for fd in inherited {
        // One of them was the listing itself, which is closed already.
        let _ = nix::unistd::close(fd);
    }
    Ok(())
}

/// Polls until `check` gives a value, or gives `None` after `limit`.
pub(crate) fn wait_until<T>(limit: Duration, mut check: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let started = Instant::now();
    loop {
        let found = check()?;
        if found.is_some() || started.elapsed() > limit {
            return Ok(found);
        }
        std::thread::sleep((started.elapsed() / 16).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// One process in the life of this host.
#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    pid: i32,
    start_time: u64,
    boot_id: String,
}

impl Identity {
    fn of(process: &Process) -> Result<Self> {
        let stat = process.stat()?;
        Ok(Self { pid: stat.pid, start_time: stat.starttime, boot_id: procfs::sys::kernel::random::boot_id()? })
    }
}

/// A process that was running when it was found. Signals go through a pidfd, so only ever to it.
pub(crate) struct Running {
    pub pid: i32,
    pidfd: OwnedFd,
}

impl Running {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        match rustix::process::pidfd_send_signal(&self.pidfd, signal) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            sent => sent.with_context(|| format!("signalling process {}", self.pid)),
        }
    }

    fn has_ended(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

pub(crate) struct Keeper<'a> {
    pub folder: PathBuf,
    pub role: &'a str,
}

impl Keeper<'_> {
    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(self.role).with_extension(extension)
    }

    fn record_self(&self) -> Result<()> {
        // Not synced: the record means nothing after the host's next boot.
        let staged = self.file("starting");
        fs::write(&staged, serde_json::to_vec(&Identity::of(&Process::myself()?)?)?)?;
        Ok(fs::rename(staged, self.file("process"))?)
    }

    pub fn find(&self) -> Option<Running> {
        let recorded: Identity = serde_json::from_slice(&fs::read(self.file("process")).ok()?).ok()?;
        // Opened before the comparison, so that the comparison vouches for it.
        let pidfd = rustix::process::pidfd_open(Pid::from_raw(recorded.pid)?, PidfdFlags::empty()).ok()?;
        let running = Running { pid: recorded.pid, pidfd };
        (Identity::of(&Process::new(recorded.pid).ok()?).ok()? == recorded && !running.has_ended()).then_some(running)
    }

    /// Gives `None` while an earlier keeper, or a program that it ran, is alive.
    fn try_lock(&self) -> Result<Option<File>> {
        let path = self.file("lock");
        let lock = File::options().read(true).append(true).create(true).open(&path);
        let lock = lock.with_context(|| format!("opening {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("locking {}", path.display())),
        }
    }

    pub fn spawn(&self, output: File) -> Result<Child> {
        let lock = self.try_lock()?.with_context(|| format!("the {} keeper is running already", self.role))?;
        files::remove_if_present(&self.file("ready"))?;
        // This path still works after the program's file has been replaced.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("osctl").args(["cluster", "keep", self.role]).arg(&self.folder);
        command.stdin(lock).stdout(Stdio::from(output.try_clone()?)).stderr(output);
        command.spawn().with_context(|| format!("starting the {} keeper", self.role))
    }

    /// Starts the keeper unless it runs, and waits until it `is_ready`.
    pub fn start(&self, is_ready: impl Fn() -> bool) -> Result<()> {
        if self.find().is_some() {
            return Ok(());
        }
        self.kill()?;
        let mut child = self.spawn(File::create(self.file("log"))?)?;
        let ready = wait_until(PATIENCE, || match child.try_wait()? {
            Some(status) => bail!("the {} keeper ended ({status}):\n{}", self.role, self.log_tail()),
            None => Ok(is_ready().then_some(())),
        });
        ready?.with_context(|| format!("the {} keeper did not start in time:\n{}", self.role, self.log_tail()))
    }

    /// Called by the keeper itself.
    pub fn announce_ready(&self) -> Result<()> {
        Ok(fs::write(self.file("ready"), "")?)
    }

    pub fn has_announced(&self) -> bool {
        self.file("ready").exists()
    }

    pub fn log_tail(&self) -> String {
        files::tail(&self.file("log"), 10)
    }

    /// Returns once the keeper and the programs that it ran have ended.
    pub fn kill(&self) -> Result<()> {
        if !self.file("lock").exists() {
            return files::remove_if_present(&self.file("ready"));
        }
        let ended = wait_until(PATIENCE, || {
            // In this order: a keeper records itself before it lets go of the lock.
            let lock = self.try_lock()?;
            match self.find() {
                Some(running) => running.signal(Signal::KILL).map(|()| None),
                None => Ok(lock),
            }
        });
        ended?.with_context(|| format!("the {} keeper of {} does not end", self.role, self.folder.display()))?;
        files::remove_if_present(&self.file("ready"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recorded_process_is_killed_and_not_one_that_reuses_its_id() {
        let folder = tempfile::tempdir().unwrap();
        let keeper = Keeper { folder: folder.path().into(), role: "test" };
        drop(keeper.try_lock().unwrap());
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let identity = || Identity::of(&Process::new(child.id().try_into().unwrap()).unwrap()).unwrap();
        let records = [
            (Identity { start_time: identity().start_time - 1, ..identity() }, false),
            (Identity { boot_id: "an earlier boot".into(), ..identity() }, false),
            (identity(), true),
        ];
        for (record, is_killed) in records {
            fs::write(keeper.file("process"), serde_json::to_vec(&record).unwrap()).unwrap();
            keeper.kill().unwrap();
            assert_eq!(child.try_wait().unwrap().is_some(), is_killed);
        }
    }
}
