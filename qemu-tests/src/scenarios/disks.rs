//! Booting and installing. These tests touch only the image files of their own virtual machine.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use corten_disk::{Role, Table};
use serde_json::{Value, json};

use crate::harness::{Cluster, Env, Program, Provisioner, WITHOUT_KUBERNETES, expect_text, step};

fn partition_offset(disk: &Path, role: Role) -> Result<u64> {
    Ok(Table::read(&mut File::open(disk)?, 512)?.get(role)?.offset)
}

/// Checks that the node closed its file systems: one that is still mounted has a journal to replay.
pub fn expect_unmounted(disk: &Path) -> Result<()> {
    for role in [Role::State, Role::Ephemeral] {
        let place = format!("{}?offset={}", disk.display(), partition_offset(disk, role)?);
        let header = Program::new("dumpe2fs").arg("-h").arg(place).run()?;
        expect_text(&header, &["has_journal"])?;
        ensure!(!header.contains("needs_recovery"), "{role} was not unmounted");
    }
    Ok(())
}

pub fn a_corrupted_root_block_is_never_served(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Qemu, "--skip-config", |cluster| {
        let node = cluster.node();
        // erofs reads this block and ignores this byte, so only verification can object to it.
        let offset = partition_offset(&node.disks[0], Role::RootA)? + 100;
        let flip_and_boot = || {
            cluster.power("kill")?;
            let (disk, mut byte) = (File::options().read(true).write(true).open(&node.disks[0])?, [0]);
            disk.read_exact_at(&mut byte, offset)?;
            disk.write_all_at(&[byte[0] ^ 1], offset)?;
            std::fs::write(&node.console, "")?;
            cluster.power("start")
        };
        let version = || cluster.osctl_insecure("version").within(Duration::from_secs(5)).run();
        step("one flipped bit stops the boot", || {
            flip_and_boot()?;
            cluster.eventually(|| expect_text(&node.console_text(), &["data block 0 is corrupted"]))?;
            // The node reboots and meets the block again, so its first boot has ended without an API.
            cluster.eventually(|| {
                let console = node.console_text();
                let boots = console.matches("BdsDxe: starting").count();
                ensure!(boots > 1, "the node has not rebooted");
                Ok(())
            })?;
            ensure!(!node.console_text().contains(&node.cluster_address), "the node came up");
            ensure!(version().is_err(), "the node serves its API");
            Ok(())
        })?;
        step("with the bit restored it boots", || flip_and_boot().and_then(|()| cluster.eventually(version).map(drop)))
    })
}

pub fn install_refuses_to_guess_or_destroy(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    let flags = "--iso --extra-disks 1 --skip-config --config-patch @off.yaml";
    env.with_cluster(Provisioner::Qemu, flags, |cluster| {
        let disks = &cluster.node().disks;
        step("the first disk gets someone else's file system", || {
            cluster.power("kill")?;
            Program::new("mkfs.ext4").words("-q -F -L precious").arg(&disks[0]).arg("64m").run()?;
            cluster.power("start")?;
            cluster.eventually(|| cluster.osctl_insecure("get disks").within(Duration::from_secs(5)).prints(&["sdb"]))
        })?;
        let written = || disks.iter().map(|disk| Ok(disk.metadata()?.modified()?)).collect::<Result<Vec<_>>>();
        let before = written()?;
        // The kernel probes disks in parallel, so either may be /dev/sda.
        let first = json!({ "serial": "disk0" });
        let refusals = [
            ("an absent disk", json!({ "disk": "/dev/sdz" }), &["/dev/sdz", "/dev/sda", "/dev/sdb"][..]),
            (
                "an ambiguous selector",
                json!({ "diskSelector": { "size": ">= 1GB" } }),
                &["ambiguous", "/dev/sda", "/dev/sdb"],
            ),
            ("foreign data", json!({ "diskSelector": first }), &["holds", "wipe: true"]),
        ];
        for (case, install, reasons) in refusals {
            step(&format!("{case} is refused"), || apply(cluster, &install).fails_with(reasons))?;
        }
        ensure!(written()? == before, "a refused install wrote to a disk");
        step("with wipe: true it installs, and leaves the other disk alone", || {
            apply(cluster, &json!({ "diskSelector": first, "wipe": true })).run()?;
            cluster.eventually(|| cluster.osctl("service").within(Duration::from_secs(10)).prints(&["apid"]))?;
            cluster.eventually(|| partition_offset(&disks[0], Role::Ephemeral))?;
            ensure!(disks[1].metadata()?.blocks() == 0, "the other disk was written to");
            Ok(())
        })
    })
}

fn apply(cluster: &Cluster, install: &Value) -> Program {
    let config = cluster.file("controlplane.yaml");
    let patch = json!({ "machine": { "install": install } });
    cluster.osctl_insecure("apply-config").arg("-f").arg(config).arg("--config-patch").arg(patch.to_string())
}
