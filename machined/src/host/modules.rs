//! The kernel modules of the config.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use corten_config::Module;

use super::record::Record;
use crate::runtime::Pass;
use crate::tool;

/// The modules that we loaded, with the parameters that they got.
const LOADED: &str = "/run/corten/loaded-modules.json";
const OPTIONS: &str = "/run/modprobe.d/corten.conf";

fn folder(name: &str) -> String {
    format!("/sys/module/{name}")
}

fn parameters(module: &Module) -> String {
    module.parameters.iter().map(|(name, value)| format!(" {name}={value}")).collect()
}

/// In a file, so that they also count when udevd or the kernel is the first to load the module.
fn write_options(modules: &[Module]) -> Result<()> {
    let lines = modules.iter().filter(|module| !module.parameters.is_empty());
    let text: String = lines.map(|module| format!("options {}{}\n", module.name, parameters(module))).collect();
    if !text.is_empty() || Path::new(OPTIONS).exists() {
        fs::create_dir_all("/run/modprobe.d")?;
        corten_node::fs::ensure(Path::new(OPTIONS), text.as_bytes(), 0o644, None)?;
    }
    Ok(())
}

/// The kernel would let a card's driver or `bonding` go, and the node's links with it.
async fn unload(name: &str) -> Result<()> {
    let files = tool::output("modprobe", &["--show-depends", name], "").await?;
    let is_for_network = files.lines().last().is_some_and(|file| file.contains("/net/"));
    ensure!(
        !is_for_network && !Path::new(&folder(name)).join("drivers").exists(),
        "a link or a device may depend on it"
    );
    let name = CString::new(name)?;
    Ok(tokio::task::spawn_blocking(move || rustix::system::delete_module(&name, nix::libc::O_NONBLOCK)).await??)
}

/// Returns the parameters that are still to be set through sysfs, of modules that were loaded without them.
pub async fn apply(pass: &mut Pass, modules: &[Module]) -> Result<BTreeMap<String, String>> {
    write_options(modules)?;
    let mut loaded = Record::<String>::open(LOADED)?;
    let wanted: BTreeMap<_, _> = modules.iter().map(|module| (module.name.clone(), parameters(module))).collect();
    for (name, _) in loaded.items.clone().iter().filter(|(name, given)| wanted.get(*name) != Some(given)) {
        if let Err(error) = unload(name).await {
            tracing::info!("the module {name} stays loaded: {error:#}");
        }
        loaded.set(name, None)?;
    }
    let mut late = BTreeMap::new();
    for module in modules {
        if !Path::new(&folder(&module.name)).exists() {
            match tool::run("modprobe", &[&module.name], "").await {
                Ok(()) => loaded.set(&module.name, Some(parameters(module)))?,
                Err(error) => pass.failed(format!("module {}", module.name), error),
            }
        } else if !loaded.items.contains_key(&module.name) {
            late.extend(late_parameters(pass, module));
        }
    }
    Ok(late)
}

fn late_parameters(pass: &mut Pass, module: &Module) -> BTreeMap<String, String> {
    let mut writable = BTreeMap::new();
    for (name, value) in &module.parameters {
        let path = format!("{}/parameters/{name}", folder(&module.name));
        let shown = fs::read_to_string(&path).unwrap_or_default();
        let is_set = shown.trim() == value || matches!((shown.trim(), &**value), ("Y", "1") | ("N", "0"));
        if fs::metadata(&path).is_ok_and(|file| !file.permissions().readonly()) {
            writable.insert(path, value.clone());
        } else if !is_set {
            pass.waiting(format!(
                "a reboot, since {0} was loaded without {name}; if that is not enough, put {0}.{name} in \
                 machine.install.extraKernelArgs",
                module.name
            ));
        }
    }
    writable
}
