//! What a reset erases: checking the order, letting go of the volumes, and erasing them.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use corten_disk::block::{BlockDisk, SYS_BLOCK};
use corten_disk::{Role, erase};
use corten_node::{in_sandbox, mounts, paths};
use nix::fcntl::OFlag;
use rustix::mount::{UnmountFlags, unmount};
use serde::{Deserialize, Serialize};

use super::{Disk, host_folders, system_disk, wipe_folders};

const WIPEABLE: [Role; 3] = [Role::State, Role::Ephemeral, Role::Meta];
/// The kernel lets go of what killed processes held a moment after they end.
const BUSY_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SystemWipe {
    WholeDisk,
    /// By label. The OS stays.
    Volumes(Vec<String>),
}

/// An order that has been checked against this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wipe {
    system: SystemWipe,
    user_disks: Vec<UserDisk>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct UserDisk {
    name: String,
    /// The name may pass to another disk while the node drains.
    identity: String,
}

fn identity(block: &BlockDisk) -> String {
    let disk = Disk::describe(block);
    format!("{disk} {} {} {}", disk.size, disk.wwid, disk.bus_path)
}

pub fn check_label(label: &str) -> Result<()> {
    ensure!(
        WIPEABLE.iter().any(|role| role.label() == label),
        "{label:?} is no label that a reset can wipe: use STATE, EPHEMERAL or META, or name none to wipe the whole disk"
    );
    Ok(())
}

/// It fails if anything has the device, or one of its partitions, in use.
fn open_exclusively(device: &Path) -> std::io::Result<File> {
    File::options().read(true).write(true).custom_flags(OFlag::O_EXCL.bits()).open(device)
}

fn open_user_disk(block: &BlockDisk) -> Result<File> {
    open_exclusively(&block.path()).map_err(|error| match error.kind() {
        std::io::ErrorKind::ResourceBusy => anyhow!("{} is mounted or otherwise in use", block.path().display()),
        _ => anyhow!("opening {}: {error}", block.path().display()),
    })
}

fn check_user_disk(path: &str) -> Result<UserDisk> {
    ensure!(!in_sandbox(), "there is no disk {path:?}: a sandbox node has none");
    // The links in /dev/disk/by-id lead to the kernel's name.
    let device = fs::canonicalize(path).unwrap_or_default();
    let block = BlockDisk::list(Path::new(SYS_BLOCK))?.into_iter().find(|block| block.path() == device);
    let block = block.with_context(|| format!("there is no disk {path:?}; `osctl get disks` lists them"))?;
    ensure!(system_disk::find()?.as_ref() != Some(&block), "{path} is the system disk, not a user disk");
    ensure!(!Disk::describe(&block).readonly, "{path} is read-only");
    open_user_disk(&block)?;
    Ok(UserDisk { identity: identity(&block), name: block.name })
}

fn while_busy<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}

fn unmount_one(target: &Path) -> Result<()> {
    unmount(target, UnmountFlags::NOFOLLOW).with_context(|| format!("unmounting {target:?}"))
}

/// The table is read anew each time, since one unmount can take others with it or uncover them.
fn unmount_beneath(folders: &[&str]) -> Result<()> {
    while let Some(newest) = mounts::beneath(folders)?.first() {
        unmount_one(newest)?;
    }
    Ok(())
}

impl Wipe {
    pub fn erases_state(&self) -> bool {
        self.erases(Role::State)
    }

    /// Whether it erases STATE or EPHEMERAL.
    pub fn takes_identity_or_data(&self) -> bool {
        self.erases_state() || self.erases(Role::Ephemeral)
    }

    /// Changes nothing. Blocks.
    pub fn plan(system: SystemWipe, user_disks: &[String]) -> Result<Self> {
        let mut checked = Vec::new();
        for disk in user_disks.iter().map(|path| check_user_disk(path)).collect::<Result<Vec<_>>>()? {
            if !checked.contains(&disk) {
                checked.push(disk);
            }
        }
        if let SystemWipe::Volumes(labels) = &system {
            labels.iter().try_for_each(|label| check_label(label))?;
            ensure!(!labels.is_empty() || !checked.is_empty(), "the request names nothing to wipe");
        }
        Ok(Self { system, user_disks: checked })
    }

    fn keeps_os(&self) -> bool {
        self.system != SystemWipe::WholeDisk
    }

    fn erases(&self, role: Role) -> bool {
        match &self.system {
            SystemWipe::WholeDisk => true,
            SystemWipe::Volumes(labels) => labels.iter().any(|label| label == role.label()),
        }
    }

    /// Unmounts what pods mounted, and then our volumes. A mount whose server is gone can block it for ever.
    pub fn release() -> Result<()> {
        while_busy(|| unmount_beneath(&[&mounts::OF_PODS[..], &host_folders::BOUND, &[paths::STATE]].concat()))?;
        // A sandbox's volumes are folders, which its provisioner mounted.
        if !in_sandbox() {
            let own: Vec<_> = host_folders::BOUND.into_iter().chain([paths::EPHEMERAL, paths::STATE]).collect();
            for target in
                mounts::beneath(&["/"])?.iter().filter(|target| own.iter().any(|own| *target == Path::new(own)))
            {
                while_busy(|| unmount_one(target))?;
            }
        }
        Ok(())
    }

    /// Opens everything that is to be erased, so that nothing can mount it any more. Changes nothing. Blocks.
    pub fn claim(self) -> Result<Claim> {
        let roles: Vec<_> = WIPEABLE.into_iter().filter(|role| self.erases(*role)).collect();
        let mut claim = Claim { keeps_os: self.keeps_os(), roles, system: None, user_disks: Vec::new() };
        if in_sandbox() {
            return Ok(claim);
        }
        for disk in self.user_disks {
            match BlockDisk::named(Path::new(SYS_BLOCK), &disk.name).filter(|block| identity(block) == disk.identity) {
                Some(block) => claim.user_disks.push((open_user_disk(&block)?, block)),
                None => bail!("/dev/{} is no longer the disk that was named", disk.name),
            }
        }
        let block = system_disk::find()?.context("the node is not installed")?;
        let table = system_disk::read_table(&block)?;
        let mut held = vec![system_disk::lock(&block)?];
        for role in [Role::State, Role::Ephemeral].into_iter().filter(|role| claim.roles.contains(role)) {
            if let Ok(device) = table.get(role).map(|partition| block.partition_path(&partition)) {
                held.push(while_busy(|| open_exclusively(&device)).with_context(|| format!("{role} is in use"))?);
            }
        }
        Ok(Claim { system: Some((block, held)), ..claim })
    }
}

pub struct Claim {
    keeps_os: bool,
    roles: Vec<Role>,
    /// With the files that keep others away from it. A sandbox has none.
    system: Option<(BlockDisk, Vec<File>)>,
    user_disks: Vec<(File, BlockDisk)>,
}

impl Claim {
    /// User disks go first: after a power cut among them, the node still knows its owner, who can ask again. Blocks.
    pub fn erase(self) -> Result<()> {
        let Some((block, _held)) = self.system else { return wipe_folders::erase(&self.roles) };
        for (mut device, block) in self.user_disks {
            tracing::info!("erasing {}", Disk::describe(&block));
            erase::user_disk(&mut device, block.sector_size).with_context(|| format!("erasing /dev/{}", block.name))?;
        }
        let mut device = File::options().read(true).write(true).open(block.path())?;
        match self.keeps_os {
            true if self.roles.is_empty() => Ok(()),
            true => erase::volumes(&mut device, block.sector_size, &self.roles),
            false => erase::system_disk(&mut device, block.sector_size),
        }
        .context("erasing on the system disk")
    }
}

/// Ends an erase that a power cut interrupted. It comes before any volume is read. Blocks.
pub fn finish_interrupted() -> Result<()> {
    if in_sandbox() {
        return wipe_folders::finish_interrupted();
    }
    let Some(block) = system_disk::find()? else { return Ok(()) };
    let table = system_disk::read_table(&block)?;
    if erase::is_unfinished(&table) {
        tracing::warn!("finishing a reset that was interrupted");
        erase::finish(&mut File::options().read(true).write(true).open(block.path())?, table)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_labels_pass_and_only_they_are_erased() {
        let plan =
            |labels: &[&str]| Wipe::plan(SystemWipe::Volumes(labels.iter().map(|it| it.to_string()).collect()), &[]);
        for bad in [&[][..], &["state"], &["STATE", "ROOT-A"], &["EFI"], &[""]] {
            assert!(plan(bad).is_err(), "{bad:?}");
        }
        let wipe = plan(&["EPHEMERAL"]).unwrap();
        assert!(wipe.keeps_os() && wipe.erases(Role::Ephemeral) && !wipe.erases(Role::State));
    }
}
