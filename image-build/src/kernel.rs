//! The kernel, and the modules of it that an image keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};

use crate::cache::Cache;
use crate::digest;
use crate::sources::Unpacked;
use crate::spec::Flavour;
use crate::tools::{Tools, run};
use crate::tree::{Tree, files_under};

/// What depmod and modprobe read besides the modules.
const MODULE_LISTS: [&str; 3] = ["modules.builtin", "modules.builtin.modinfo", "modules.order"];

pub struct Kernel {
    /// As `uname -r` gives it.
    pub release: String,
    pub image: PathBuf,
    /// `/usr/lib/modules`, indexed.
    pub root_modules: Tree,
    /// `/modules/NNN-name.ko`, where name order is load order.
    pub initrd_modules: Tree,
}

impl Kernel {
    pub fn prepare(flavour: &Flavour, unpacked: &Unpacked, tools: &Tools, cache: &Cache) -> Result<Self> {
        let (package, folder) = unpacked.get(&flavour.kernel)?;
        let release = package.name.trim_start_matches("linux-image-");
        let inputs = (&package.sha256, &flavour.initrd_modules, &flavour.modules, tools.fingerprint());
        let entry = cache.folder(&format!("modules-{}", digest::sha256(serde_json::to_vec(&inputs)?)), |entry| {
            let modules = Path::new("usr/lib/modules").join(release);
            let root = entry.join("root");
            install(flavour, &folder.join(&modules), &root.join(&modules), &entry.join("initrd/modules"))?;
            let mut depmod = tools.command("kmod", "depmod")?;
            run("depmod", depmod.args(["--config", "/dev/null", "--basedir"]).arg(root.join("usr")).arg(release))?;
            Ok(())
        })?;
        Ok(Self {
            release: release.to_owned(),
            image: folder.join(format!("boot/vmlinuz-{release}")),
            root_modules: tree_of(&entry.join("root"))?,
            initrd_modules: tree_of(&entry.join("initrd"))?,
        })
    }
}

fn tree_of(folder: &Path) -> Result<Tree> {
    let mut tree = Tree::default();
    files_under(folder)?.iter().try_for_each(|file| tree.keep(folder, Path::new("/").join(file)))?;
    Ok(tree)
}

/// Modules are stored plain: the root is compressed already, and xz would slow every load.
fn install(flavour: &Flavour, source: &Path, root: &Path, initrd: &Path) -> Result<()> {
    let files = files_under(source)?;
    let loadable: BTreeMap<_, _> = files.iter().filter_map(|file| Some((module_name(file)?, file))).collect();
    let built_in = fs::read_to_string(source.join("modules.builtin"))?;
    let built_in = built_in.lines().filter_map(|line| module_name(Path::new(line))).collect();
    let select = |patterns| select(patterns, &loadable.keys().cloned().collect(), &built_in);
    let (early, late) = (select(&flavour.initrd_modules)?, select(&flavour.modules)?);

    let plain = |name: &str| root.join(loadable[name].with_extension(""));
    let mut unpack = |name: &str| {
        let file = loadable.get(name).with_context(|| format!("the kernel lacks the dependency {name}"))?;
        let mut module = Vec::new();
        liblzma::read::XzDecoder::new(File::open(source.join(file))?).read_to_end(&mut module)?;
        fs::create_dir_all(plain(name).with_file_name(""))?;
        fs::write(plain(name), &module)?;
        dependencies(&module).with_context(|| format!("reading the module {name}"))
    };
    let mut order = LoadOrder::default();
    early.iter().try_for_each(|name| order.add(name, &mut unpack))?;
    fs::create_dir_all(initrd)?;
    for (position, name) in order.names.iter().enumerate() {
        fs::copy(plain(name), initrd.join(format!("{position:03}-{name}.ko")))?;
    }
    late.iter().try_for_each(|name| order.add(name, &mut unpack))?;
    MODULE_LISTS.iter().try_for_each(|list| Ok(fs::copy(source.join(list), root.join(list)).map(drop)?))
}

/// The loadable modules that `patterns` name, in that order.
fn select(patterns: &[String], loadable: &BTreeSet<String>, built_in: &BTreeSet<String>) -> Result<Vec<String>> {
    let mut selected = Vec::new();
    for pattern in patterns {
        let plain = pattern.replace('-', "_");
        let matches = |name: &&String| plain.strip_suffix('*').map_or(**name == plain, |start| name.starts_with(start));
        let known = loadable.iter().chain(built_in).any(|name| matches(&name));
        ensure!(known, "the kernel has no module {pattern}; correct it in rootfs/flavours");
        selected.extend(loadable.iter().filter(matches).cloned());
    }
    Ok(selected)
}

/// Modules, each after those it needs.
#[derive(Default)]
struct LoadOrder {
    names: Vec<String>,
    seen: BTreeSet<String>,
}

impl LoadOrder {
    fn add(&mut self, name: &str, needs: &mut impl FnMut(&str) -> Result<Vec<String>>) -> Result<()> {
        if self.seen.insert(name.to_owned()) {
            needs(name)?.iter().try_for_each(|needed| self.add(needed, needs))?;
            self.names.push(name.to_owned());
        }
        Ok(())
    }
}

fn module_name(file: &Path) -> Option<String> {
    Some(file.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn dependencies(module: &[u8]) -> Result<Vec<String>> {
    let file = object::File::parse(module)?;
    let info = String::from_utf8_lossy(file.section_by_name(".modinfo").context("it has no .modinfo")?.data()?);
    let names = info.split('\0').filter_map(|field| field.strip_prefix("depends=")).flat_map(|list| list.split(','));
    Ok(names.filter(|name| !name.is_empty()).map(|name| name.replace('-', "_")).collect())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_must_be_loadable_or_built_in() {
        let set = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        let select = |pattern: &str| select(&[pattern.into()], &set(&["dm_mod", "xt_a", "xt_b"]), &set(&["ext4"]));
        assert_eq!(select("dm-mod").unwrap(), ["dm_mod"]);
        assert_eq!(select("xt_*").unwrap(), ["xt_a", "xt_b"]);
        assert!(select("ext4").unwrap().is_empty());
        assert!(select("xt").unwrap_err().to_string().contains("no module xt"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_module_loads_once_and_after_its_needs(edges in vec(vec(0..12usize, 0..4), 12), wanted in vec(0..12u8, 1..6)) {
            let needs = |name: &str| -> Vec<String> {
                let module: usize = name.parse().unwrap();
                edges[module].iter().filter(|needed| **needed < module).map(ToString::to_string).collect()
            };
            let mut order = LoadOrder::default();
            for name in wanted.iter().map(ToString::to_string) {
                order.add(&name, &mut |name| Ok(needs(name))).unwrap();
                prop_assert!(order.names.contains(&name));
            }
            for (position, name) in order.names.iter().enumerate() {
                let earlier = &order.names[..position];
                prop_assert!(!earlier.contains(name) && needs(name).iter().all(|needed| earlier.contains(needed)));
            }
        }
    }
}
