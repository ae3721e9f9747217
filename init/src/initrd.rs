//! From the initrd to the verified root.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use corten_disk::Root;
use corten_node::{cmdline, paths};
use corten_sys::device_mapper;
use rustix::mount::{MountFlags, mount, mount_move};

use crate::modules::{self, Modules};
use crate::root_search::BadRoot;
use crate::trial::Trial;
use crate::watchdog::Watchdog;
use crate::{console, mounts, root_search};

const NEW_ROOT: &str = "/sysroot";

pub fn enter_root(watchdog: &mut Watchdog, trial: &mut Trial) -> Result<()> {
    mounts::mount_base()?;
    let mut modules = Modules::load_essential().context("loading kernel modules")?;
    watchdog.feed();
    mounts::mount_efi_variables();

    let arguments = cmdline::read()?;
    // The UKI's own argument comes first, and add-ons may not replace it.
    let root = cmdline::values(&arguments, Root::ARGUMENT).next();
    let root: Root = root.with_context(|| format!("the kernel argument {} is missing", Root::ARGUMENT))?.parse()?;
    fs::create_dir_all(paths::RUN)?;
    let (source, device) = root_search::find(&root, &mut modules, trial)?;
    fs::write(paths::ROOT_SOURCE, source.to_string())?;
    mount_verified(&root, &device).with_context(|| BadRoot(source.clone()))?;
    console::info(format_args!("the root is {source}"));
    switch_root().context("switching to the root")
}

/// From here on, reading a block that does not match the root hash fails with an I/O error.
fn mount_verified(root: &Root, device: &Path) -> Result<()> {
    let parameters = root.target_parameters(&device.to_string_lossy());
    let verified = device_mapper::create_read_only("root", root.data_size(), "verity", &parameters)
        .context("setting up dm-verity")?;
    fs::create_dir_all(NEW_ROOT)?;
    mount(verified, NEW_ROOT, "erofs", MountFlags::RDONLY, None).context("mounting it")
}

fn switch_root() -> Result<()> {
    // The initrd cannot be unmounted, so only deleting its files frees their memory.
    fs::remove_dir_all(modules::FOLDER)?;
    fs::remove_file("/init")?;
    for base in &mounts::BASE {
        mount_move(base.target, format!("{NEW_ROOT}{}", base.target)).context(base.target)?;
    }
    std::env::set_current_dir(NEW_ROOT)?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}
