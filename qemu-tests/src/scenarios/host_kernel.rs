//! The config keys that need a kernel of the node's own.

use anyhow::{Result, ensure};

use crate::harness::{Cluster, Env, POLL_LIMIT, Provisioner, WITHOUT_KUBERNETES, expect_text, step};

const SETTINGS: &str = r#"
machine:
  kernel:
    modules: [{name: absent}, {name: nbd, parameters: [nbds_max=3]}, {name: bonding, parameters: [max_bonds=0]}]
  sysctls: {vm.swappiness: "17"}
  sysfs: {kernel.mm.transparent_hugepage.defrag: never}
  udev:
    rules:
      - |
        KERNEL=="sda",
        SYMLINK+="from-the-config"
---
{apiVersion: v1alpha1, kind: WatchdogTimerConfig, device: /dev/watchdog0, timeout: 3m}
---
{apiVersion: v1alpha1, kind: KmsgLogConfig, name: closed, url: "udp://127.0.0.1:9"}
"#;

const CHANGED: [(&str, &str); 3] = [
    ("/proc/sys/vm/swappiness", "17"),
    ("/sys/kernel/mm/transparent_hugepage/defrag", "always defer defer+madvise madvise [never]"),
    ("/sys/class/watchdog/watchdog0/timeout", "180"),
];
const NBD_DEVICES: &str = "/sys/module/nbd/parameters/nbds_max";
const UDEV_RECORD: &str = "/run/udev/data/b8:0";

pub fn kernel_settings_apply_and_bad_arguments_fall_back(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Provisioner::Qemu, "--memory 1024 --config-patch @off.yaml", |cluster| {
        step("settings apply and are undone", || settings(cluster))?;
        arguments(cluster)
    })
}

fn settings(cluster: &Cluster) -> Result<()> {
    let originals = CHANGED.iter().map(|(path, _)| cluster.read_file(path)).collect::<Result<Vec<_>>>()?;
    cluster.apply_patches(&[SETTINGS])?.run()?;
    CHANGED.iter().try_for_each(|(path, value)| cluster.wait_for_file(path, Some(value)))?;
    cluster.wait_for_file(NBD_DEVICES, Some("3"))?;
    cluster.wait_for_condition("kernel", &["Failing", "module absent"])?;
    cluster.eventually(|| expect_text(&cluster.read_file(UDEV_RECORD)?, &["S:from-the-config"]))?;
    // Only a datagram that was sent is refused.
    cluster.wait_for_condition("log-shipping", &["127.0.0.1:9", "refused"])?;

    cluster.apply_patches(&[&SETTINGS.replace("nbds_max=3", "nbds_max=5")])?.run()?;
    cluster.wait_for_file(NBD_DEVICES, Some("5"))?;

    cluster.apply_patches(&[])?.run()?;
    CHANGED.iter().zip(&originals).try_for_each(|((path, _), value)| cluster.wait_for_file(path, Some(value)))?;
    cluster.wait_for_file(NBD_DEVICES, None)?;
    expect_text(&cluster.read_file("/proc/modules")?, &["bonding"])?;
    cluster.eventually(|| {
        ensure!(!cluster.read_file(UDEV_RECORD)?.contains("from-the-config"), "the rule's link is still there");
        cluster.expect_ready()
    })
}

/// Returns the arguments of the boot that comes to answer.
fn reboot_with(cluster: &Cluster, arguments: &str) -> Result<String> {
    let before = cluster.boot_id()?;
    let patch = format!("machine: {{install: {{extraKernelArgs: [{arguments}]}}}}");
    // The arguments must fall back by themselves, without the help of the config's own trial.
    cluster.apply_patches(&[&patch])?.words("--mode reboot --no-revert").run()?;
    cluster.eventually(|| {
        cluster.osctl("version").within(POLL_LIMIT).run()?;
        ensure!(cluster.boot_id()? != before, "the node has not rebooted");
        cluster.read_file("/proc/cmdline")
    })
}

fn arguments(cluster: &Cluster) -> Result<()> {
    step("good arguments stay", || {
        expect_text(&reboot_with(cluster, "loglevel=5, first=1")?, &["corten.root=", "loglevel=5 first=1"])?;
        cluster.wait_for_condition("kernel-arguments", &["Ready"])
    })?;
    step("a bad argument costs one boot", || {
        let running = reboot_with(cluster, "rdinit=/absent")?;
        expect_text(&cluster.node().console_text(), &["Kernel panic"])?;
        ensure!(running.contains("first=1") && !running.contains("absent") && !running.contains("trial"), "{running}");
        cluster.wait_for_condition("kernel-arguments", &["Failing", "extraKernelArgs"])
    })?;
    step("removed arguments are gone", || {
        let running = reboot_with(cluster, "")?;
        ensure!(!running.contains("first=1"), "{running}");
        cluster.wait_for_condition("kernel-arguments", &["Ready"])
    })
}
