//! `image-build build`: the raw disk, the ISO, the upgrade file and their manifest.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use corten_disk::{System, iso::ROOT_IMAGE, verity};
use corten_node::bundle::Bundle;
use corten_node::image::{ARCHITECTURE, Image};
use corten_upgrade::Part;
use serde::Serialize;

use crate::boot::{initrd, iso, uki};
use crate::cache::Cache;
use crate::kernel::Kernel;
use crate::output::Output;
use crate::root::{self, Contents, Programs, erofs};
use crate::sources::{Package, Sources};
use crate::spec::Spec;
use crate::tools::Tools;
use crate::tree::Tree;
use crate::{digest, signing};

const STUB: &str = "/usr/lib/systemd/boot/efi/linuxx64.efi.stub";
const BOOT_LOADER: &str = "/usr/lib/systemd/boot/efi/systemd-bootx64.efi";

#[derive(clap::Args)]
pub struct Options {
    /// The folder with Corten's static init, machined, apid and pause
    #[arg(long, value_name = "DIR")]
    binaries: PathBuf,
    /// The kind of machine: a file in rootfs/flavours
    #[arg(long, default_value = "vm", value_parser = label)]
    flavour: String,
    /// The version that the release reports
    #[arg(long, default_value = corten_node::VERSION, value_parser = label)]
    version: String,
    /// Bundle another Kubernetes version that rootfs/packages.toml pins
    #[arg(long, value_name = "VERSION")]
    pub kubernetes: Option<String>,
    /// Add a kernel argument. May be repeated
    #[arg(long = "kernel-arg", value_name = "ARG", value_parser = kernel_argument)]
    kernel_args: Vec<String>,
    /// An Ed25519 key in PEM [default: ~/.config/corten/signing.key, made on first use]
    #[arg(long, env = "SIGNING_KEY", value_name = "FILE")]
    signing_key: Option<PathBuf>,
}

fn label(text: &str) -> Result<String, &'static str> {
    corten_upgrade::is_label(text).then(|| text.to_owned()).ok_or("expected 1 to 64 letters, digits and .-_+~")
}

/// A quote, or `--`, would change the meaning of the arguments that follow.
fn kernel_argument(text: &str) -> Result<String, &'static str> {
    let is_word = !["", "--"].contains(&text) && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
    is_word.then(|| text.to_owned()).ok_or("expected one argument, in ASCII with no spaces or quotes")
}

/// What an image is, and what went into it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifest<'a> {
    format: u32,
    version: &'a str,
    flavour: &'a str,
    signing_key: &'a str,
    kernel: &'a str,
    cmdline: &'a str,
    root_hash: String,
    root_size: u64,
    uki_sha256: String,
    bundle: &'a Bundle,
    packages: Vec<&'a Package>,
}

pub fn build(spec: &Spec, sources: &Sources, cache: &Cache, options: &Options, out: &Path) -> Result<()> {
    let Options { flavour: name, version, .. } = options;
    let flavour = spec.flavour(name)?;
    let programs = Programs::read(&options.binaries)?;
    let key = signing::load(options.signing_key.as_deref())?;
    let image = Image { version: version.clone(), flavour: name.clone(), signing_key: key.public_key().to_string() };
    let output = Output::open(out)?;
    let lists = &spec.packages;
    let unpacked = sources.fetch(lists, &[&lists.root, &lists.tools, &lists.boot], Some(&flavour.kernel))?;
    let tools = Tools::new(lists, &unpacked)?;
    let kernel = Kernel::prepare(&flavour, &unpacked, &tools, cache)?;
    let contents = Contents::gather(spec, &unpacked, &kernel, &programs, &image)?;
    let initrd = initrd::build(&programs.init, &kernel.initrd_modules)?;

    let slot_image = output.staging.join(ROOT_IMAGE);
    erofs::write(&slot_image, &contents.base, &contents.top, &tools, cache)?;
    let root = verity::append_tree(&mut File::options().read(true).write(true).open(&slot_image)?)?;

    let mut boot_files = Tree::default();
    unpacked.keep(&lists.boot, &mut boot_files)?;
    let boot_loader = &boot_files.require(BOOT_LOADER)?.read()?;
    let cmdline = [&flavour.cmdline[..], &options.kernel_args, &[root.kernel_argument()]].concat().join(" ");
    let uki = &uki::build(
        &boot_files.require(STUB)?.read()?,
        &[
            (".osrel", root::os_release(version).as_bytes()),
            (".cmdline", cmdline.as_bytes()),
            (".uname", kernel.release.as_bytes()),
            (".initrd", &initrd),
            (".linux", &fs::read(&kernel.image).context("reading the kernel")?),
        ],
    )?;

    let [raw_name, iso_name, upgrade_name, manifest_name] =
        ["raw", "iso", "upgrade", "manifest.json"].map(|end| format!("corten-{name}.{end}"));
    let system = System { boot_loader, uki, root, root_image: &mut File::open(&slot_image)? };
    corten_disk::write_image(&output.staging.join(&raw_name), system).context("writing the raw disk")?;
    iso::write(&output.staging, &iso_name, boot_loader, uki, &tools).context("writing the ISO")?;
    let release = corten_upgrade::Manifest {
        version: version.clone(),
        flavour: name.clone(),
        architecture: ARCHITECTURE.to_owned(),
        kubernetes: contents.bundle.kubernetes.clone(),
        etcd: contents.bundle.etcd.clone(),
        root: root.to_string(),
        uki: Part::describe(&uki[..])?,
        slot_image: Part::describe(File::open(&slot_image)?)?,
    };
    let (file, parts) = (File::create(output.staging.join(&upgrade_name))?, uki.chain(File::open(&slot_image)?));
    corten_upgrade::write(file, &release, &key, parts).context("writing the upgrade file")?;
    let manifest = Manifest {
        format: 1,
        version,
        flavour: name,
        signing_key: &image.signing_key,
        kernel: &kernel.release,
        cmdline: &cmdline,
        root_hash: root.hash(),
        root_size: root.data_size(),
        uki_sha256: digest::sha256(uki),
        bundle: &contents.bundle,
        packages: unpacked.packages().collect(),
    };
    fs::write(output.staging.join(&manifest_name), serde_json::to_string_pretty(&manifest)? + "\n")?;
    output.publish(&[&raw_name, &iso_name, &upgrade_name, &manifest_name])
}
