//! Mounting STATE and EPHEMERAL, and reporting on them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_disk::Role;
use corten_disk::block::BlockDisk;
use corten_node::{in_sandbox, paths};
use rustix::fs::StatVfsMountFlags;
use rustix::mount::MountFlags;
use serde::Serialize;

use super::disks::pretty_size;
use super::{ext4, host_folders, system_disk, wipe};
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeStatus {
    pub ready: bool,
    pub mount_location: String,
    /// The size of the filesystem, once it is mounted.
    pub size: u64,
    pub pretty_size: String,
    pub error_message: String,
}

impl VolumeStatus {
    pub const STATE: &str = "STATE";
    pub const EPHEMERAL: &str = "EPHEMERAL";
}

impl Resource for VolumeStatus {
    const DEFINITION: Definition = Definition::new("runtime", "VolumeStatuses.block.talos.dev", "VolumeStatus")
        .columns(&[
            ("Ready", "{.ready}"),
            ("Mounted On", "{.mountLocation}"),
            ("Size", "{.prettySize}"),
            ("Error", "{.errorMessage}"),
        ]);
}

/// Mounts STATE if the system disk has it, and tells whether it is mounted. Blocks.
pub fn mount_state() -> Result<bool> {
    // A STATE that the reset was to keep must still be read, or the node would be anyone's.
    if let Err(error) = wipe::finish_interrupted() {
        tracing::error!("finishing a reset: {error:#}");
    }
    if in_sandbox() || is_mounted(paths::STATE)? {
        return Ok(true);
    }
    match system_disk::find()? {
        Some(disk) if system_disk::read_table(&disk)?.get(Role::State).is_ok() => ensure_state(&disk).map(|()| true),
        _ => Ok(false),
    }
}

/// Makes STATE if the disk has none, and mounts it.
pub(super) fn ensure_state(disk: &BlockDisk) -> Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    ensure_mounted(disk, Role::State, paths::STATE, inert).context("opening STATE")?;
    fs::set_permissions(paths::STATE, Permissions::from_mode(0o700)).context(paths::STATE)
}

fn ensure_ephemeral(config: &corten_config::Config) -> Result<()> {
    let (machine, node_key) =
        (&config.machine, config.control_plane.is_none().then(crate::cluster::node_key).transpose()?);
    let proofs = node_key.map(|key| super::owner::worker_proofs(machine, &key));
    if !in_sandbox() {
        let disk = system_disk::find()?.context("the node is not installed")?;
        ensure_mounted(&disk, Role::Ephemeral, paths::EPHEMERAL, MountFlags::empty())?;
    }
    if !super::owner::claim(Path::new(paths::EPHEMERAL), machine, proofs)? {
        // Mounted, its files could be read through the API.
        if !in_sandbox() {
            rustix::mount::unmount(paths::EPHEMERAL, rustix::mount::UnmountFlags::DETACH)?;
        }
        anyhow::bail!(
            "it holds the data of a cluster with another machine.ca, or of a control plane. Erase it with `osctl reset`, \
             or run `osctl reset --system-labels-to-wipe STATE` and apply that cluster's config"
        );
    }
    host_folders::ensure()
}

fn ensure_mounted(disk: &BlockDisk, role: Role, target: &str, flags: MountFlags) -> Result<()> {
    if is_mounted(target)? {
        return Ok(());
    }
    let _lock = system_disk::lock(disk)?;
    let partition = system_disk::ensure_volume(disk, role)?;
    ext4::mount(&disk.partition_path(&partition), target, flags)
}

fn is_mounted(target: &str) -> Result<bool> {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).with_context(|| target.to_owned());
    Ok(device(Path::new(target))? != device(Path::new("/"))?)
}

/// The size of the filesystem at `target`, if one is mounted there.
fn observe(target: &str) -> Result<Option<u64>> {
    if !in_sandbox() && !is_mounted(target)? {
        return Ok(None);
    }
    let filesystem = rustix::fs::statvfs(target)?;
    let writable = !filesystem.f_flag.contains(StatVfsMountFlags::RDONLY);
    ensure!(writable, "the kernel made it read-only after an error; a reboot repairs it");
    Ok(Some(filesystem.f_blocks * filesystem.f_frsize))
}

pub(super) struct VolumeController;

impl Controller for VolumeController {
    const NAME: &'static str = "volumes";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().output::<VolumeStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        // It would mount again what the reset has unmounted.
        if PowerOperation::current(pass).is_some_and(|operation| operation.reset.is_some()) {
            return Ok(());
        }
        report(pass, VolumeStatus::STATE, paths::STATE, observe(paths::STATE));
        let ephemeral = if let Some(active) = MachineConfig::active(pass) {
            let mount = move || ensure_ephemeral(&active.config).and_then(|()| observe(paths::EPHEMERAL));
            tokio::task::spawn_blocking(mount).await?
        } else {
            pass.waiting("a config");
            Ok(None)
        };
        report(pass, VolumeStatus::EPHEMERAL, paths::EPHEMERAL, ephemeral);
        Ok(())
    }
}

fn report(pass: &mut Pass, id: &str, target: &str, observed: Result<Option<u64>>) {
    let mut status = VolumeStatus { mount_location: target.to_owned(), ..VolumeStatus::default() };
    match observed {
        Ok(Some(size)) => status = VolumeStatus { ready: true, size, pretty_size: pretty_size(size), ..status },
        Ok(None) => {}
        Err(error) => {
            status.error_message = format!("{error:#}");
            pass.failed(id, error);
        }
    }
    pass.put(id, status);
}
