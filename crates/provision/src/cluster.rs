//! A cluster's life, the same on every provisioner.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::keeper::{Keeper, wait_until};
use crate::{
    Hardware, MAX_NODES, Name, Node, Provisioner, ProvisionerKind, Record, addresses, files, qemu, record, sandbox,
};

/// A node that is still starting does not hear the button, so it is pressed again.
const BUTTON_INTERVAL: Duration = Duration::from_secs(10);

pub struct Request {
    pub name: Name,
    pub provisioner: ProvisionerKind,
    pub control_planes: u8,
    pub workers: u8,
    pub isolated: bool,
    pub iso: bool,
    pub host_ports: Vec<u16>,
    pub qemu_arguments: Vec<String>,
    pub hardware: Hardware,
    /// The folder that holds `corten-vm.raw` and `corten-vm.iso`.
    pub images: PathBuf,
}

impl Request {
    pub(crate) fn image(&self) -> PathBuf {
        self.images.join(if self.iso { "corten-vm.iso" } else { "corten-vm.raw" })
    }
}

pub struct Cluster {
    pub folder: PathBuf,
    pub record: Record,
}

impl Cluster {
    /// Creates a cluster whose nodes are off. A failure leaves nothing behind.
    pub fn create(state: &Path, request: &Request) -> Result<Self> {
        let count = usize::from(request.control_planes) + usize::from(request.workers);
        ensure!((1..=MAX_NODES).contains(&count), "a local cluster has 1 to {MAX_NODES} nodes, not {count}");
        ensure!(
            request.image().is_file(),
            "there is no image {}: build it with `make dist`, or name its folder with --images",
            request.image().display()
        );
        let provisioner = request.provisioner.provisioner();
        provisioner.check(request)?;

        let choosing = addresses::lock()?;
        let (subnet, nodes) = addresses::assign(request)?;
        let record = Record {
            name: request.name.clone(),
            id: uuid::Uuid::new_v4().as_fields().0,
            provisioner: request.provisioner,
            isolated: request.isolated,
            iso: request.iso,
            qemu_arguments: request.qemu_arguments.clone(),
            host_ports: request.host_ports.clone(),
            hardware: request.hardware,
            subnet,
            nodes,
        };
        let cluster = Self { folder: create_folder(state, &request.name)?, record };
        let _lock = cluster.lock()?;
        let build = || {
            cluster.record.save(&cluster.folder)?;
            for node in &cluster.record.nodes {
                fs::create_dir(cluster.node_folder(node))?;
            }
            provisioner.start_network(&cluster)?;
            drop(choosing);
            provisioner.prepare(&cluster, request)
        };
        if let Err(error) = build() {
            return Err(match cluster.remove() {
                Ok(()) => error,
                Err(also) => error.context(format!("{} could not be removed ({also:#})", cluster.folder.display())),
            });
        }
        Ok(cluster)
    }

    pub fn open(state: &Path, name: &Name) -> Result<Self> {
        let folder = state.join(name.as_str());
        if folder.join(record::FILE).try_exists().is_ok_and(|exists| !exists) {
            bail!("there is no cluster {name} in {}", state.display());
        }
        Self::in_folder(&folder)
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        Ok(Self { record: Record::load(folder)?, folder: folder.canonicalize()? })
    }

    /// Removes a cluster and all that it holds on the host. Tells whether there was one.
    pub fn destroy(state: &Path, name: &Name) -> Result<bool> {
        let folder = state.join(name.as_str());
        let entries: Vec<_> = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            entries => entries.and_then(Iterator::collect).with_context(|| format!("reading {}", folder.display()))?,
        };
        let has = |file: &str| entries.iter().any(|entry| entry.file_name() == file);
        if has(record::FILE) {
            let cluster = Self::in_folder(&folder)?;
            let _lock = cluster.lock()?;
            return cluster.remove().map(|()| true);
        }
        // All that a `create` leaves when it is killed before its record is in place.
        let staged = format!("{}.corten-new", record::FILE);
        ensure!(
            entries.len() == usize::from(has(&staged)),
            "{} is not a cluster's folder, so it was left alone",
            folder.display()
        );
        files::remove_folder(&folder.canonicalize()?, &staged).map(|()| true)
    }

    fn remove(&self) -> Result<()> {
        for node in &self.record.nodes {
            self.provisioner().cut_power(self, node)?;
        }
        self.provisioner().release(self)?;
        files::remove_folder(&self.folder, record::FILE)
    }

    pub fn node(&self, name: &str) -> Result<&Node> {
        let nodes = &self.record.nodes;
        let is_named = |node: &&Node| {
            node.name == name
                || name.parse().is_ok_and(|address| [node.address, node.cluster_address].contains(&address))
        };
        nodes.iter().find(is_named).with_context(|| {
            let names: Vec<_> = nodes.iter().map(|node| node.name.as_str()).collect();
            format!("cluster {} has no node {name:?}; it has {}", self.record.name, names.join(", "))
        })
    }

    /// Powers a node on, unless it is on.
    pub fn start(&self, node: &Node) -> Result<()> {
        let _lock = self.lock()?;
        // The network is gone after the host has restarted.
        self.provisioner().start_network(self)?;
        self.provisioner().power_on(self, node).with_context(|| format!("starting {}", node.name))
    }

    /// Presses the power button and waits until the node is off.
    pub fn stop(&self, node: &Node, limit: Duration) -> Result<()> {
        let started = Instant::now();
        let is_off = || Ok(self.pid(node).is_none().then_some(()));
        while is_off()?.is_none() {
            ensure!(
                started.elapsed() < limit,
                "{} is still on {} s after its power button was pressed; `osctl cluster node kill` cuts its power\n{}",
                node.name,
                limit.as_secs(),
                self.last_words(node)
            );
            let pressed = self.provisioner().press_power_button(self, node);
            if wait_until(BUTTON_INTERVAL, is_off)?.is_none() {
                pressed?;
            }
        }
        Ok(())
    }

    /// Cuts a node's power.
    pub fn kill(&self, node: &Node) -> Result<()> {
        let _lock = self.lock()?;
        self.provisioner().cut_power(self, node)
    }

    /// Drops or again delivers all frames between this node and the others. The host still reaches it.
    pub fn set_cut_off(&self, node: &Node, cut_off: bool) -> Result<()> {
        let _lock = self.lock()?;
        let marker = self.cut_off_marker(node);
        if cut_off {
            fs::write(marker, "")?
        } else {
            files::remove_if_present(&marker)?
        }
        self.provisioner().update_partitions(self)
    }

    pub fn is_cut_off(&self, node: &Node) -> bool {
        self.cut_off_marker(node).exists()
    }

    fn cut_off_marker(&self, node: &Node) -> PathBuf {
        self.node_folder(node).join("isolated")
    }

    /// The process that stands for a node that is on: QEMU, or the supervisor of a sandbox.
    pub fn pid(&self, node: &Node) -> Option<i32> {
        self.power_keeper(node).find().map(|running| running.pid)
    }

    pub fn console(&self, node: &Node) -> PathBuf {
        self.node_folder(node).join("console.log")
    }

    /// The image files of a node's disks, the boot disk first.
    pub fn disks(&self, node: &Node) -> Vec<PathBuf> {
        match self.record.provisioner {
            ProvisionerKind::Qemu => qemu::disks(&self.record).map(|disk| self.node_folder(node).join(disk)).collect(),
            ProvisionerKind::Sandbox => Vec::new(),
        }
    }

    /// The end of a node's console and of its keeper's log, to explain a failure.
    pub fn last_words(&self, node: &Node) -> String {
        let console = self.console(node);
        let words = format!("{} ends with:\n{}", console.display(), files::tail(&console, 25));
        format!("{words}\n{}", self.power_keeper(node).log_tail()).trim_end().to_owned()
    }

    fn power_keeper(&self, node: &Node) -> Keeper<'static> {
        match self.record.provisioner {
            ProvisionerKind::Qemu => self.node_keeper(node, qemu::MACHINE),
            ProvisionerKind::Sandbox => self.node_keeper(node, sandbox::SUPERVISOR),
        }
    }

    pub(crate) fn node_folder(&self, node: &Node) -> PathBuf {
        self.folder.join(&node.name)
    }

    pub(crate) fn keeper(&self, role: &'static str) -> Keeper<'static> {
        Keeper { folder: self.folder.clone(), role }
    }

    pub(crate) fn node_keeper(&self, node: &Node, role: &'static str) -> Keeper<'static> {
        Keeper { folder: self.node_folder(node), role }
    }

    fn provisioner(&self) -> &'static dyn Provisioner {
        self.record.provisioner.provisioner()
    }

    /// Commands that change a cluster take turns.
    fn lock(&self) -> Result<File> {
        let lock = || File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder));
        lock().with_context(|| format!("locking {}", self.folder.display()))
    }
}

fn create_folder(state: &Path, name: &Name) -> Result<PathBuf> {
    fs::create_dir_all(state).with_context(|| format!("creating {}", state.display()))?;
    let folder = state.canonicalize()?.join(name.as_str());
    // It will hold the cluster's keys, and whatever its pods write.
    match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(
            "{} exists already: choose another --name, or remove it with `osctl cluster destroy`",
            folder.display()
        ),
        created => created.with_context(|| format!("creating {}", folder.display()))?,
    }
    Ok(folder)
}
