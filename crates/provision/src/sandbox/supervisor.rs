//! Boots a sandbox node, logs its console, and boots it again when it asks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, ExitStatus};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};

use super::{INIT, cgroups, network};
use crate::{Cluster, Node, files};

/// The node's `/dev/console`. With a plain file, each writer would start over at its beginning.
pub(super) const CONSOLE_PIPE: &str = "console.pipe";

pub(crate) fn run(cluster: &Cluster, node: &Node) -> Result<()> {
    nix::sys::stat::umask(Mode::from_bits_truncate(0o022));
    loop {
        let ended = boot(cluster, node);
        cgroups::remove(&cluster.node_folder(node))?;
        let status = ended?;
        if status.code() != Some(corten_node::SANDBOX_REBOOT_STATUS) {
            ensure!(status.success(), "init ended ({status})");
            return Ok(());
        }
    }
}

fn boot(cluster: &Cluster, node: &Node) -> Result<ExitStatus> {
    let folder = cluster.node_folder(node);
    cgroups::create(&folder, &format!("{}-{}", cluster.record.tag(), node.name))?;

    let pipe = folder.join(CONSOLE_PIPE);
    files::remove_if_present(&pipe)?;
    nix::unistd::mkfifo(&pipe, Mode::S_IRUSR | Mode::S_IWUSR)?;
    // Open for writing too, so that it never reads as closed.
    let console = File::options().read(true).write(true).custom_flags(nix::libc::O_NONBLOCK).open(&pipe)?;
    let output = File::options().write(true).open(&pipe)?;
    let log = File::options().append(true).create(true).open(cluster.console(node))?;

    let host_pids = File::open("/proc/self/ns/pid")?;
    let mut init = network::plug_in(cluster, node)?.run(|| {
        unshare(CloneFlags::CLONE_NEWPID).context("creating a process namespace")?;
        let init = cluster.node_keeper(node, INIT).spawn(output);
        setns(host_pids, CloneFlags::CLONE_NEWPID)?;
        init
    })?;
    log_until_exit(&init, console, log)?;
    Ok(init.wait()?)
}

fn log_until_exit(init: &Child, mut console: File, mut log: File) -> Result<()> {
    let exit = rustix::process::pidfd_open(Pid::from_child(init), PidfdFlags::empty())?;
    loop {
        let mut events = [PollFd::new(&exit, PollFlags::IN), PollFd::new(&console, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, None))?;
        let has_ended = !events[0].revents().is_empty();
        match io::copy(&mut console, &mut log) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error).context("logging the console"),
            _ if has_ended => return Ok(()),
            _ => {}
        }
    }
}
