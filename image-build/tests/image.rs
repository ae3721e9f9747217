//! Real builds, read back by other tools. They use the user's cache, and fill it if it is cold.
//!
//! Booting the result is the job of `qemu-tests`.

mod common;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::Parser;
use common::{IMAGE_BUILD, ROOTFS, Server, refusal, run};
use corten_disk::{Role, Table};
use corten_node::bundle::Bundle;
use corten_node::paths;
use corten_upgrade::{Assembly, Index, Stored, UpgradeFile};
use image_build::cache::Cache;
use image_build::sources::{Mirrors, Sources};
use image_build::spec::Spec;
use image_build::tools::Tools;
use image_build::tree::files_under;
use object::{Object, ObjectSection};

const OUTPUTS: [&str; 4] = ["corten-vm.iso", "corten-vm.manifest.json", "corten-vm.raw", "corten-vm.upgrade"];

/// A folder with four static programs in `bin`, each a little different.
fn workspace() -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    fs::create_dir(folder.path().join("bin"))?;
    for name in ["init", "machined", "apid", "pause"] {
        fs::write(folder.path().join("bin").join(name), [fs::read(IMAGE_BUILD)?, name.into()].concat())?;
    }
    Ok(folder)
}

fn build(workspace: &Path, out: &str) -> Command {
    let mut command = Command::new(IMAGE_BUILD);
    command.current_dir(workspace).args(["build", "--binaries", "bin", "--out", out]);
    command.env("XDG_CONFIG_HOME", workspace.join("config")).env_remove("SIGNING_KEY");
    command
}

/// One of the verified tools that the build itself uses.
fn debian_tool(name: &str) -> Result<Command> {
    #[derive(Parser)]
    struct Defaults {
        #[command(flatten)]
        mirrors: Mirrors,
    }
    let (spec, cache) = (Spec::load(Path::new(ROOTFS))?, Cache::open(&Cache::default_folder()?)?);
    let (lists, mirrors) = (&spec.packages, Defaults::parse_from([name]).mirrors);
    let selections = [&lists.root, &lists.tools, &lists.boot];
    let unpacked = Sources::new(&mirrors, &cache).fetch(lists, &selections, Some(&spec.flavour("vm")?.kernel))?;
    Tools::new(lists, &unpacked)?.command(name, name)
}

/// An administrator's program, which an ordinary user's `PATH` leaves out.
fn host_tool(name: &str) -> Command {
    Command::new(Path::new("/sbin").join(name))
}

fn extract(disk: &Path, role: Role, length: u64) -> Result<PathBuf> {
    let mut file = File::open(disk)?;
    let offset = Table::read(&mut file, 512)?.get(role)?.offset;
    file.seek(SeekFrom::Start(offset))?;
    let path = disk.with_file_name(role.label());
    io::copy(&mut file.take(length), &mut File::create(&path)?)?;
    Ok(path)
}

#[test]
fn other_tools_accept_the_images_and_a_second_build_matches() -> Result<()> {
    let workspace = workspace()?;
    let folder = workspace.path();
    run(&mut build(folder, "first"))?;
    let first = folder.join("first");
    assert_eq!(files_under(&first)?, OUTPUTS.map(PathBuf::from));
    check_rebuild(folder)?;

    let [iso, manifest, raw, _] = OUTPUTS.map(|name| first.join(name));
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(manifest)?)?;
    let root_hash = manifest["rootHash"].as_str().unwrap();
    let root: corten_disk::Root = format!("{root_hash}:{}", manifest["rootSize"]).parse()?;
    assert!(raw.metadata()?.blocks() * 512 < 2 * root.image_size(), "the raw disk is not sparse");
    assert!(run(host_tool("sgdisk").arg("--verify").arg(&raw))?.contains("No problems found"));
    run(host_tool("fsck.vfat").arg("-n").arg(extract(&raw, Role::Efi, Role::Efi.size())?))?;

    let slot = extract(&raw, Role::RootA, root.image_size())?;
    let mut verify = host_tool("veritysetup");
    verify.args(["verify", "--no-superblock", "--salt=-", &format!("--hash-offset={}", root.data_size())]);
    run(verify.arg(format!("--data-blocks={}", root.data_size() / 4096)).args([&slot, &slot]).arg(root_hash))?;
    run(debian_tool("fsck.erofs")?.current_dir(folder).arg("--extract=root").arg(&slot))?;
    check_root(folder, &manifest)?;

    let mut xorriso = debian_tool("xorriso")?;
    xorriso.current_dir(folder).args(["-no_rc", "-osirrox", "on", "-indev"]).arg(iso);
    xorriso.args(["-extract", "/ROOT.IMG", "root.img", "-extract", "/UKI.EFI", "uki.efi"]);
    assert!(run(xorriso.args(["-report_el_torito", "plain"]))?.contains("UEFI"));
    run(Command::new("cmp").args([slot, folder.join("root.img")]))?;
    let uki = fs::read(folder.join("uki.efi"))?;
    let cmdline = object::File::parse(&uki[..])?.section_by_name(".cmdline").unwrap().data()?;
    assert!(cmdline.ends_with(root.kernel_argument().as_bytes()));
    Ok(())
}

/// Builds again from the downloads alone, with another cache, umask and time zone.
fn check_rebuild(folder: &Path) -> Result<()> {
    let cache = folder.join("other cache");
    let entries = cache.join("corten/image-build/v1");
    fs::create_dir_all(&entries)?;
    for entry in fs::read_dir(Cache::default_folder()?.join("image-build/v1"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if (name.starts_with("package-") || name.starts_with("versions-")) && !name.ends_with(".lock") {
            symlink(entry.path(), entries.join(name))?;
        }
    }
    let empty_mirror = Server::start(&folder.join("nothing"))?;
    let mut rebuild = Command::new("sh");
    rebuild.current_dir(folder).args(["-c", "umask 077 && exec \"$@\"", "sh", IMAGE_BUILD]);
    rebuild.args(build(folder, "second").get_args()).env("XDG_CACHE_HOME", cache).env("TZ", "Asia/Tokyo");
    rebuild.env("SIGNING_KEY", "config/corten/signing.key");
    run(empty_mirror.mirror_for(&mut rebuild))?;
    assert_eq!(empty_mirror.requests(), 0);
    for name in OUTPUTS {
        run(Command::new("cmp").args(["first", "second"].map(|out| folder.join(out).join(name))))?;
    }
    Ok(())
}

fn check_root(folder: &Path, manifest: &serde_json::Value) -> Result<()> {
    let inside = |path: &str| folder.join("root").join(path.trim_start_matches('/'));
    for (path, name) in [(paths::INIT, "init"), (paths::MACHINED, "machined"), (paths::APID, "apid")] {
        run(Command::new("cmp").args([inside(path), folder.join("bin").join(name)]))?;
    }
    for mount_point in ["/dev", "/proc", "/run", paths::STATE, paths::EPHEMERAL] {
        assert_eq!(fs::read_dir(inside(mount_point))?.count(), 0, "{mount_point}");
    }
    assert!(fs::read_to_string(inside("/etc/os-release"))?.contains(corten_node::VERSION));

    let bundle: Bundle = serde_json::from_slice(&fs::read(inside(paths::BUNDLE))?)?;
    for image in [&bundle.pause, &bundle.coredns] {
        let index = run(Command::new("tar").arg("-xOf").arg(inside(&image.archive)).arg("index.json"))?;
        assert!(index.contains(&image.name) && index.contains(&image.digest), "{index}");
    }
    let start = |program: &str| {
        let mut loader = Command::new(inside("/lib64/ld-linux-x86-64.so.2"));
        loader.arg("--library-path").arg(inside("/usr/lib/x86_64-linux-gnu")).arg(inside(program));
        loader
    };
    for (program, version) in
        [("/bin/etcd", bundle.etcd), ("/bin/containerd", bundle.containerd), ("/bin/kubelet", bundle.kubernetes)]
    {
        assert!(run(start(program).arg("--version"))?.contains(&version), "{program}");
    }
    let mut modprobe = start("/sbin/modprobe");
    modprobe.args(["--show-depends", "--config", "/dev/null", "--dirname"]).arg(inside("/"));
    let plan = run(modprobe.args(["--set-version", manifest["kernel"].as_str().unwrap_or_default(), "nft-expr-masq"]))?;
    assert!(plan.contains("/nf_tables.ko") && plan.contains("/nft_masq.ko"), "{plan}");
    Ok(())
}

#[test]
fn a_release_that_changes_only_our_programs_moves_under_15_percent() -> Result<()> {
    let workspace = workspace()?;
    let folder = workspace.path();
    run(&mut build(folder, "old"))?;
    assert_eq!(folder.join("config/corten/signing.key").metadata()?.mode() & 0o777, 0o600);
    for name in ["init", "machined", "apid", "pause"] {
        // Another static program, which shares no chunk with the first.
        fs::write(folder.join("bin").join(name), [fs::read(std::env::current_exe()?)?, name.into()].concat())?;
    }
    run(build(folder, "new").args(["--version", "9.9", "--kernel-arg", "one=1", "--kernel-arg", "two"]))?;

    let open = |out: &str| UpgradeFile::open(&folder.join(out).join("corten-vm.upgrade"));
    let slot = |out: &str, file: &UpgradeFile| {
        extract(&folder.join(out).join("corten-vm.raw"), Role::RootA, file.manifest.slot_image.size)
    };
    let (old, new) = (open("old")?, open("new")?);
    let (manifest, layout) = new.header.manifest(&[old.header.signer()])?;
    let own = Index::scan(File::open(slot("old", &old)?)?, 0..old.manifest.slot_image.size);
    let mut assembly = Assembly::new(layout, own, tempfile::tempfile_in(folder)?);
    let old_uki = old.chunks.iter().take(old.manifest.uki.chunks.len()).map(|stored| old.read(*stored));
    assembly.copy_from(&old_uki.collect::<Result<Vec<_>, _>>()?.concat()[..])?;
    let missing = assembly.missing();
    let moved = Stored::total(&missing) + new.header.as_bytes().len() as u64;
    assert!(moved * 100 < manifest.size() * 15, "{moved} of {} bytes", manifest.size());

    missing.into_iter().try_for_each(|stored| assembly.receive(stored, &new.read(stored)?))?;
    io::copy(&mut assembly.read(&manifest.slot_image), &mut File::create(folder.join("assembled"))?)?;
    run(Command::new("cmp").args([slot("new", &new)?, folder.join("assembled")]))?;
    let mut uki = Vec::new();
    assembly.read(&manifest.uki).read_to_end(&mut uki)?;
    let cmdline = object::File::parse(&uki[..])?.section_by_name(".cmdline").unwrap().data()?;
    assert!(cmdline.ends_with(format!(" one=1 two corten.root={}", manifest.root).as_bytes()));
    assert_eq!(manifest.version, "9.9");
    Ok(())
}

#[test]
fn a_refused_build_names_the_cause_and_keeps_the_last_image() -> Result<()> {
    for (name, content, cause) in [
        ("machined", Some(b"#!/bin/sh\n".to_vec()), "/usr/bin/machined is a script"),
        ("apid", Some(fs::read("/usr/bin/gpgv")?), "/usr/bin/apid needs libgcrypt"),
        ("init", Some(fs::read("/usr/bin/true")?), "refusing the initrd"),
        ("pause", Some(fs::read("/usr/bin/true")?), "refusing the pause image"),
        ("pause", None, "--binaries must hold"),
    ] {
        let workspace = workspace()?;
        let (program, out) = (workspace.path().join("bin").join(name), workspace.path().join("out"));
        match content {
            Some(content) => fs::write(program, content)?,
            None => fs::remove_file(program)?,
        }
        fs::create_dir(&out)?;
        fs::write(out.join("corten-vm.raw"), "earlier")?;
        let error = refusal(&mut build(workspace.path(), "out"));
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read(out.join("corten-vm.raw"))?, b"earlier");
        assert_eq!(fs::read_dir(out)?.count(), 1);
    }
    Ok(())
}
