//! Resets and shutdowns. These tests touch only the folders and image files of their own node.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corten_disk::{Contents, Role, Table};

use crate::harness::{Cluster, Env, Program, Provisioner, WITHOUT_KUBERNETES, expect_text, step};

const KEEP_THE_OS: &str = "--system-labels-to-wipe STATE,EPHEMERAL --reboot";

/// For an answer from a node that may be rebooting.
fn soon(program: Program) -> Program {
    program.within(Duration::from_secs(10))
}

fn configure(cluster: &Cluster) -> Result<()> {
    let config = cluster.file("controlplane.yaml");
    cluster.eventually(|| soon(cluster.osctl_insecure("version")).run())?;
    cluster.osctl_insecure("apply-config").arg("-f").arg(config).run()?;
    cluster.eventually(|| soon(cluster.osctl("get machinestatus")).prints(&["running"]))
}

fn wait_until_off(cluster: &Cluster) -> Result<()> {
    cluster.eventually(|| cluster.command("show").prints(&["stopped"]))
}

fn boot_id(cluster: &Cluster) -> Result<String> {
    soon(cluster.talosctl("read /proc/sys/kernel/random/boot_id")).run()
}

/// Each leaves the node as it was.
fn refusals(cluster: &Cluster) -> Result<()> {
    let before = (boot_id(cluster)?, cluster.services()?);
    let asked = ["STATE", "EPHEMERAL", "maintenance mode", &cluster.node().cluster_address, "--yes"];
    cluster.osctl("reset").fails_with(&asked)?;
    cluster.osctl("reset --yes --user-disks-to-wipe /dev/sdz").fails_with(&["there is no disk"])?;
    cluster.osctl("reset --yes --wipe-mode user-disks").fails_with(&["nothing to wipe"])?;
    cluster.talosctl("reset --wait=false --system-labels-to-wipe STATE,BOOT").fails_with(&["\"BOOT\" is no label"])?;
    ensure!((boot_id(cluster)?, cluster.services()?) == before, "a refused reset stopped something");
    Ok(())
}

pub fn a_reset_node_starts_a_new_cluster(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        cluster.import_busybox()?;
        cluster.start_privileged_pod()?;
        step("bad requests are refused", || refusals(cluster))?;
        step("osctl reset ends in maintenance mode, with nothing left", || {
            expect_text(&cluster.osctl("reset --yes").succeed()?.stderr, &["erased, and in maintenance mode"])?;
            for volume in ["var", "system/state"] {
                let left = fs::read_dir(cluster.sandbox_root()?.join(volume))?.flatten().map(|entry| entry.file_name());
                let left: Vec<_> = left.filter(|name| name != "node-identity.json").collect();
                ensure!(left.is_empty(), "/{volume} still holds {left:?}");
            }
            Ok(())
        })?;
        step("the new cluster has nothing of the old", || {
            configure(cluster)?;
            cluster.osctl("bootstrap").run()?;
            cluster.wait_until_healthy()?;
            cluster.kubectl("get pod host --namespace kube-system").fails_with(&["NotFound"])
        })?;
        step("talosctl's wait ends too", || {
            cluster.talosctl("reset --timeout 3m").words(KEEP_THE_OS).run()?;
            cluster.eventually(|| soon(cluster.osctl_insecure("version")).run().map(drop))
        })
    })
}

pub fn reset_never_deletes_across_a_mount_point(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Provisioner::Sandbox, "--config-patch @off.yaml", |cluster| {
        let (source, target) = ("system/state/volume", "var/mnt/a volume");
        let exists = |path: &str| anyhow::Ok(cluster.sandbox_root()?.join(path).exists());
        let mount = || {
            let root = cluster.sandbox_root()?;
            [source, target].iter().try_for_each(|folder| fs::create_dir_all(root.join(folder)))?;
            cluster.sandbox_bind(source, target)?;
            anyhow::Ok(root)
        };
        let root = mount()?;
        fs::write(root.join(target).join("precious"), "data")?;
        fs::write(root.join("var/disposable"), "data")?;
        let reset = || cluster.osctl("reset --yes --system-labels-to-wipe EPHEMERAL");

        step("a volume that does not unmount stops the reset, and not the reboot", || {
            let boot = boot_id(cluster)?;
            let _in_use = File::open(root.join(target).join("precious"))?;
            reset().fails_with(&["nothing was erased", "a volume", "busy"])?;
            cluster.eventually(|| (boot_id(cluster)? != boot).then_some(()).context("the node has not rebooted"))?;
            ensure!(exists("var/disposable")? && exists("system/state/volume/precious")?, "something was erased");
            Ok(())
        })?;
        step("one that does keeps its data", || {
            mount()?;
            reset().run()?;
            ensure!(!exists("var/disposable")?, "EPHEMERAL was not erased");
            ensure!(exists("system/state/volume/precious")?, "the volume's data was erased");
            Ok(())
        })?;
        step("talosctl's default erases all and powers off", || {
            cluster.talosctl("reset --timeout 3m").run()?;
            wait_until_off(cluster)?;
            cluster.power("start")?;
            cluster.eventually(|| soon(cluster.osctl_insecure("version")).run().map(drop))
        })
    })
}

pub fn a_shutdown_asks_pods_and_waits_for_no_service(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        cluster.import_busybox()?;
        cluster.start_pod("polite", "trap 'sleep 1; echo asked to stop' EXIT; echo started")?;
        cluster.start_privileged_pod()?;
        cluster.eventually(|| cluster.kubectl("logs polite").prints(&["started"]))?;
        step("a service that does not answer SIGTERM cannot hold talosctl reboot", || {
            cluster.on_host(&format!("kill -STOP {}", cluster.pid_of("kube-scheduler")?)).run()?;
            cluster.talosctl("reboot --timeout 3m").run()?;
            let log = cluster.osctl("logs machined").run()?;
            let places = ["stopped the kubelet", "stopped pods", "stopped services"].map(|line| log.find(line));
            ensure!(places[0].is_some() && places.is_sorted(), "the steps are missing or out of order:\n{log}");
            Ok(())
        })?;
        step("the pod had time to end", || {
            cluster.eventually(|| cluster.kubectl("logs polite --previous").prints(&["asked to stop"]))
        })?;
        step("talosctl shutdown", || {
            cluster.talosctl("shutdown --timeout 3m").run().and_then(|_| wait_until_off(cluster))
        })
    })
}

fn contents(disk: &Path) -> Result<Contents> {
    Ok(Contents::of(&mut File::open(disk)?, 512)?)
}

fn device_with_serial(cluster: &Cluster, serial: &str) -> Result<String> {
    let disks = cluster.osctl("get disks").documents()?;
    let disk = disks.iter().map(|disk| &disk["spec"]).find(|disk| disk["serial"] == serial);
    Ok(disk.and_then(|disk| disk["devPath"].as_str()).with_context(|| format!("there is no {serial}"))?.to_owned())
}

pub fn reset_erases_only_what_it_is_given(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Provisioner::Qemu, "--extra-disks 2 --config-patch @off.yaml", |cluster| {
        let [system, named, other] = &cluster.node().disks[..] else { anyhow::bail!("expected three disks") };
        for disk in [named, other] {
            Program::new("mkfs.ext4").words("-q -F").arg(disk).arg("64m").run()?;
        }
        let written = |disk: &Path| anyhow::Ok(disk.metadata()?.modified()?);
        let (named_before, other_before) = (written(named)?, written(other)?);
        let state = Table::read(&mut File::open(system)?, 512)?.get(Role::State)?;
        let state_is_zeroes = || {
            let mut bytes = vec![0; state.size.try_into()?];
            File::open(system)?.read_exact_at(&mut bytes, state.offset)?;
            anyhow::Ok(bytes.iter().all(|byte| *byte == 0))
        };

        step("bad requests are refused", || {
            refusals(cluster)?;
            let system = device_with_serial(cluster, "disk0")?;
            cluster.osctl("reset --yes --user-disks-to-wipe").arg(system).fails_with(&["is the system disk"])
        })?;
        step("osctl reset keeps the OS and overwrites STATE", || {
            ensure!(!state_is_zeroes()?, "STATE is empty to begin with");
            cluster.osctl("reset --yes").run()?;
            ensure!(contents(system)? == Contents::Unconfigured, "the disk holds {}", contents(system)?);
            ensure!(state_is_zeroes()?, "STATE was not overwritten");
            ensure!(written(named)? == named_before, "a disk that was not named was written to");
            configure(cluster)
        })?;
        step("STATE goes alone if that is asked for, and is made again", || {
            let earlier = "asks to reset the node";
            cluster.osctl("reset --yes --system-labels-to-wipe STATE").run()?;
            configure(cluster)?;
            cluster.eventually(|| cluster.osctl("logs machined").prints(&[earlier]))
        })?;
        step("talosctl's default erases the system disk, and the one user disk that it names", || {
            let device = device_with_serial(cluster, "disk1")?;
            cluster.talosctl("reset --timeout 10m --user-disks-to-wipe").arg(device).run()?;
            wait_until_off(cluster)?;
            for disk in [system, named] {
                ensure!(contents(disk)? == Contents::Blank, "{} holds {}", disk.display(), contents(disk)?);
            }
            ensure!(state_is_zeroes()?, "STATE was not overwritten");
            ensure!(written(other)? == other_before, "a disk that was not named was written to");
            Ok(())
        })
    })
}
