//! Nodes as namespaces of the host's kernel. This is a test tool, not a security boundary.
//!
//! The [`supervisor`] stands for a node's power supply. For each boot it makes cgroups and a
//! network namespace, and starts the process that [`enter`]s the image's root and becomes init.

mod cgroups;
mod dns;
pub(crate) mod enter;
pub(crate) mod network;
pub(crate) mod supervisor;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use rustix::process::Signal;

use crate::keeper::wait_until;
use crate::{Cluster, Node, Provisioner, Request, files, find_program};

pub(crate) const BRIDGE: &str = "bridge";
pub(crate) const SUPERVISOR: &str = "supervisor";
pub(crate) const INIT: &str = "init";

/// A program of the host, and the package that has it.
struct Tool(&'static str, &'static str);

const IP: Tool = Tool("ip", "iproute2");
const NFT: Tool = Tool("nft", "nftables");
const MOUNT: Tool = Tool("mount", "mount");

impl Tool {
    /// The program inherits a keeper's lock, so `destroy` waits for it even if the keeper is killed.
    fn run(&self, arguments: &[&str]) -> Result<()> {
        let output = Command::new(find_program(self.0, self.1)?).args(arguments).stdin(Stdio::inherit()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{} {}` failed: {}", self.0, arguments.join(" "), complaint.trim());
        Ok(())
    }
}

fn image(cluster: &Cluster) -> PathBuf {
    cluster.folder.join("image.raw")
}

pub(crate) struct Sandbox;

impl Provisioner for Sandbox {
    fn check(&self, request: &Request) -> Result<()> {
        ensure!(!request.iso, "a sandbox boots no ISO: --iso needs --provisioner qemu");
        ensure!(request.hardware.extra_disks == 0, "a sandbox has no disks: --extra-disks needs --provisioner qemu");
        ensure!(request.qemu_arguments.is_empty(), "--qemu-arg needs --provisioner qemu");
        ensure!(request.host_ports.is_empty(), "--host-port needs --provisioner qemu");
        ensure!(nix::unistd::geteuid().is_root(), "the sandbox needs root: use sudo, or --provisioner qemu");
        [IP, NFT, MOUNT].iter().try_for_each(|tool| find_program(tool.0, tool.1).map(drop))?;
        enter::root_extent(&request.image()).map(drop)
    }

    fn prepare(&self, cluster: &Cluster, request: &Request) -> Result<()> {
        ensure!(
            statfs(&cluster.folder)?.filesystem_type() != OVERLAYFS_SUPER_MAGIC,
            "containers cannot be stored on overlayfs: choose a --state folder on another file system"
        );
        files::copy_sparse(&request.image(), &image(cluster)).map(drop)
    }

    fn start_network(&self, cluster: &Cluster) -> Result<()> {
        let bridge = cluster.keeper(BRIDGE);
        bridge.start(|| bridge.has_announced())
    }

    fn power_on(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        let (supervisor, init) = (cluster.node_keeper(node, SUPERVISOR), cluster.node_keeper(node, INIT));
        if supervisor.find().is_some() {
            return Ok(());
        }
        self.cut_power(cluster, node)?;
        let started = supervisor.start(|| init.has_announced());
        started.map_err(|error| anyhow::anyhow!("{error:#}\n{}", files::tail(&cluster.console(node), 10)))
    }

    fn press_power_button(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        cluster.node_keeper(node, INIT).find().map_or(Ok(()), |init| init.signal(Signal::TERM))
    }

    fn cut_power(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        cluster.node_keeper(node, SUPERVISOR).kill()?;
        // The kernel ends every process of a namespace before it lets the first one end.
        cluster.node_keeper(node, INIT).kill()?;
        cgroups::remove(&cluster.node_folder(node))
    }

    fn update_partitions(&self, cluster: &Cluster) -> Result<()> {
        self.start_network(cluster)?;
        network::update_partitions(cluster)
    }

    fn release(&self, cluster: &Cluster) -> Result<()> {
        cluster.keeper(BRIDGE).kill()?;
        network::remove_from_host(&cluster.record)?;
        // A loop device detaches itself soon after the last node's mounts are gone.
        let detached = wait_until(Duration::from_secs(60), || Ok((!backs_loop_device(&image(cluster))).then_some(())));
        detached?.with_context(|| format!("{} is still mounted somewhere", image(cluster).display()))
    }
}

fn backs_loop_device(file: &Path) -> bool {
    let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    devices
        .filter_map(|device| fs::read_to_string(device.path().join("loop/backing_file")).ok())
        .any(|backing| Path::new(backing.trim_end_matches('\n')) == file)
}
