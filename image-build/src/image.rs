//! `image-build build`: the raw disk, the ISO and their manifest.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use corten_disk::{System, iso::ROOT_IMAGE, verity};
use corten_node::bundle::Bundle;
use serde::Serialize;

use crate::boot::{initrd, iso, uki};
use crate::cache::Cache;
use crate::digest;
use crate::kernel::Kernel;
use crate::output::Output;
use crate::root::{self, Contents, Programs, erofs};
use crate::sources::{Package, Sources};
use crate::spec::Spec;
use crate::tools::Tools;
use crate::tree::Tree;

const STUB: &str = "/usr/lib/systemd/boot/efi/linuxx64.efi.stub";
const BOOT_LOADER: &str = "/usr/lib/systemd/boot/efi/systemd-bootx64.efi";

/// What an image is, and what went into it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifest<'a> {
    format: u32,
    version: &'a str,
    flavour: &'a str,
    kernel: &'a str,
    cmdline: &'a str,
    root_hash: String,
    root_size: u64,
    uki_sha256: String,
    bundle: &'a Bundle,
    packages: Vec<&'a Package>,
}

pub fn build(spec: &Spec, sources: &Sources, cache: &Cache, name: &str, binaries: &Path, out: &Path) -> Result<()> {
    let flavour = spec.flavour(name)?;
    let programs = Programs::read(binaries)?;
    let output = Output::open(out)?;
    let lists = &spec.packages;
    let unpacked = sources.fetch(lists, &[&lists.root, &lists.tools, &lists.boot], Some(&flavour.kernel))?;
    let tools = Tools::new(lists, &unpacked)?;
    let kernel = Kernel::prepare(&flavour, &unpacked, &tools, cache)?;
    let contents = Contents::gather(spec, &unpacked, &kernel, &programs)?;
    let initrd = initrd::build(&programs.init, &kernel.initrd_modules)?;

    let slot_image = output.staging.join(ROOT_IMAGE);
    erofs::write(&slot_image, &contents.base, &contents.top, &tools, cache)?;
    let root = verity::append_tree(&mut File::options().read(true).write(true).open(&slot_image)?)?;

    let mut boot_files = Tree::default();
    unpacked.keep(&lists.boot, &mut boot_files)?;
    let boot_loader = &boot_files.require(BOOT_LOADER)?.read()?;
    let cmdline = format!("{} {}", flavour.cmdline.join(" "), root.kernel_argument());
    let uki = &uki::build(
        &boot_files.require(STUB)?.read()?,
        &[
            (".osrel", root::os_release()?.as_bytes()),
            (".cmdline", cmdline.as_bytes()),
            (".uname", kernel.release.as_bytes()),
            (".initrd", &initrd),
            (".linux", &fs::read(&kernel.image).context("reading the kernel")?),
        ],
    )?;

    let [raw_name, iso_name, manifest_name] = ["raw", "iso", "manifest.json"].map(|end| format!("corten-{name}.{end}"));
    let system = System { boot_loader, uki, root, root_image: &mut File::open(&slot_image)? };
    corten_disk::write_image(&output.staging.join(&raw_name), system).context("writing the raw disk")?;
    iso::write(&output.staging, &iso_name, boot_loader, uki, &tools).context("writing the ISO")?;
    let manifest = Manifest {
        format: 1,
        version: corten_node::VERSION,
        flavour: name,
        kernel: &kernel.release,
        cmdline: &cmdline,
        root_hash: root.hash(),
        root_size: root.data_size(),
        uki_sha256: digest::sha256(uki),
        bundle: &contents.bundle,
        packages: unpacked.packages().collect(),
    };
    fs::write(output.staging.join(&manifest_name), serde_json::to_string_pretty(&manifest)? + "\n")?;
    output.publish(&[&raw_name, &iso_name, &manifest_name])
}
