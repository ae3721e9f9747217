//! Local clusters, in QEMU or in a sandbox of namespaces.
//!
//! A cluster is a folder. Its record says what the cluster consists of, and is written before
//! anything else exists, so that [`Cluster::destroy`] can always find what to remove.
//!
//! There is no daemon. Whatever must outlive a command is a *keeper*: the calling program, started
//! again as `PROGRAM cluster keep ROLE FOLDER`, which must hand those arguments to [`keep`] before
//! it starts a thread. A cluster has one keeper for its network and one for each node.
//!
//! This crate powers machines on and off. It knows nothing of configs or of the node API.

mod addresses;
mod cluster;
mod files;
mod keeper;
mod qemu;
mod record;
mod sandbox;

use std::path::Path;

use anyhow::Result;

pub use cluster::{Cluster, Request};
pub use keeper::keep;
pub use qemu::machine::default_cpus;
pub use qemu::qmp::tell_qemu;
pub use qemu::relay::relay;
pub use record::{Hardware, MAX_NODES, Name, Node, ProvisionerKind, Record, Role};

/// What differs between a virtual machine and a sandbox.
trait Provisioner {
    /// Refuses a request that this host cannot serve, before anything is created.
    fn check(&self, request: &Request) -> Result<()>;

    /// Gives the nodes their disks or folders.
    fn prepare(&self, cluster: &Cluster, request: &Request) -> Result<()>;

    /// Starts the keepers of the cluster's network, unless they run.
    fn start_network(&self, cluster: &Cluster) -> Result<()>;

    fn power_on(&self, cluster: &Cluster, node: &Node) -> Result<()>;

    fn press_power_button(&self, cluster: &Cluster, node: &Node) -> Result<()>;

    /// Ends a node with no warning, and releases what it held on the host.
    fn cut_power(&self, cluster: &Cluster, node: &Node) -> Result<()>;

    /// Makes the network agree with [`Cluster::is_cut_off`].
    fn update_partitions(&self, cluster: &Cluster) -> Result<()>;

    /// Ends the network and releases what the cluster held on the host. The nodes are off.
    fn release(&self, cluster: &Cluster) -> Result<()>;
}

impl ProvisionerKind {
    fn provisioner(self) -> &'static dyn Provisioner {
        match self {
            Self::Qemu => &qemu::Qemu,
            Self::Sandbox => &sandbox::Sandbox,
        }
    }
}

/// Finds a program on `PATH`, or in the `sbin` folders that an ordinary user's `PATH` lacks.
fn find_program(name: &str, package: &str) -> Result<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(|folder| Path::new(folder).into()));
    folders
        .map(|folder| folder.join(name))
        .find(|program| program.is_absolute() && program.is_file())
        .ok_or_else(|| anyhow::anyhow!("{name} is not installed: it is in the package {package}"))
}
