//! Making room for the first config.

use std::fmt;

use anyhow::{Context, Result};
use corten_config::Config;
use corten_disk::block::BlockDisk;
use corten_disk::{Role, RootSource};

use super::install::Install;
use super::{Disk, system_disk, volumes};

/// What the first config would do to the disks.
#[derive(Debug)]
pub struct Plan(Work);

#[derive(Debug)]
enum Work {
    Sandbox,
    Volumes(BlockDisk),
    Install(Box<Install>),
}

impl Plan {
    /// The node runs from the ISO, and will have to start from its disk.
    pub fn needs_reboot(&self) -> bool {
        !matches!(self.0, Work::Sandbox) && matches!(system_disk::root_source(), Ok(RootSource::Iso { .. }))
    }
}

/// Changes nothing. Once there is a system disk, the install settings are ignored.
pub fn plan(config: &Config) -> Result<Plan> {
    if corten_node::in_sandbox() {
        return Ok(Plan(Work::Sandbox));
    }
    let Some(disk) = system_disk::find()? else {
        return Ok(Plan(Work::Install(Box::new(Install::plan(&config.machine.install)?))));
    };
    let mut table = system_disk::read_table(&disk)?;
    for role in [Role::State, Role::Ephemeral] {
        if table.get(role).is_err() {
            table.add(role).with_context(|| format!("the system disk is {}", Disk::describe(&disk)))?;
        }
    }
    Ok(Plan(Work::Volumes(disk)))
}

/// Carries out the plan, and leaves STATE mounted. Blocks. EPHEMERAL is made once the
/// saved config is in use. After a failure or a power cut at any point, it can simply be run again.
pub fn provision(plan: Plan) -> Result<()> {
    let disk = match plan.0 {
        Work::Sandbox => return Ok(()),
        Work::Volumes(disk) => disk,
        Work::Install(install) => install.run()?,
    };
    volumes::ensure_state(&disk)
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Work::Sandbox => formatter.write_str("keep the config in the sandbox's state folder"),
            Work::Volumes(disk) => {
                write!(formatter, "keep the config and data on the system disk, {}", Disk::describe(disk))
            }
            Work::Install(install) => write!(formatter, "{install}, then reboot"),
        }
    }
}
