//! `osctl cluster` itself, when things go wrong.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount, umount};

use crate::harness::Provisioner::Sandbox;
use crate::harness::{Env, Program, host, step};

const CREATE: &str = "create --provisioner sandbox --isolated";

pub fn bad_requests_create_nothing(env: &Env) -> Result<()> {
    env.write("typo.yaml", "machine:\n  certSAMs: [a.test]\n")?;
    env.write("corten-vm.raw", "not an image")?;
    let cases = [
        ("../escape", "", "name"),
        ("bad", "--controlplanes 0", "--controlplanes"),
        ("bad", "--controlplanes 200 --workers 200 --skip-config", "250"),
        ("bad", "--iso", "--provisioner qemu"),
        ("bad", "--images absent", "make dist"),
        ("bad", "--images .", "not a Corten disk image"),
        ("bad", "--config-patch @absent.yaml", "absent.yaml"),
        ("bad", "--config-patch @typo.yaml", "machine.certSAMs"),
    ];
    for (name, flags, reason) in cases {
        env.cluster_command(name, CREATE).words(flags).fails_with(&[reason])?;
        host::expect_no_trace(env, name, None)?;
    }
    env.cluster_command("bad", "show").fails_with(&["no cluster bad"])?;

    step("a folder that is no cluster is left alone", || {
        let folder = env.state().join("photos");
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("one.jpg"), "")?;
        let refusals = [(CREATE, "exists already"), ("destroy", "left alone")]
            .map(|(words, reason)| env.cluster_command("photos", words).fails_with(&[reason]).map(drop));
        fs::remove_file(folder.join("one.jpg"))?;
        refusals.into_iter().collect::<Result<()>>()
    })?;
    env.with_cluster(Sandbox, "--skip-config", |cluster| {
        cluster.command(CREATE).fails_with(&["exists already"])?;
        cluster.command("node kill nobody").fails_with(&[&cluster.node().name])?;
        cluster.command(CREATE).words("--skip-config --reuse").run()?;
        ensure!(cluster.show()?[0].pid == cluster.node().pid, "the existing cluster was disturbed");
        Ok(())
    })
}

/// Kills `create` as soon as each of its stages has begun.
pub fn a_killed_create_is_destroyed(env: &Env) -> Result<()> {
    let folder = env.state().join("killed");
    let in_node = |file| format!("killed-controlplane-1/{file}");
    let stages = ["", "bridge.lock", "bridge.process", "image.raw", "osconfig"].map(str::to_owned);
    let stages = stages.into_iter().chain(["supervisor.lock", "cgroups.json", "init.lock", "init.ready"].map(in_node));
    for stage in stages.chain([in_node("var/lib/etcd/member")]) {
        let mut create = env.cluster_command("killed", CREATE).spawn(Stdio::null())?;
        while !folder.join(&stage).exists() {
            ensure!(create.try_wait()?.is_none(), "create ended before it made {stage}");
            std::thread::sleep(Duration::from_micros(200));
        }
        create.kill()?;
        create.wait()?;
        let shown = env.cluster_command("killed", "show").json().unwrap_or_default();
        env.cluster_command("killed", "destroy").run()?;
        host::expect_no_trace(env, "killed", shown["id"].as_str())?;
    }
    let network = Program::new("ip").arg("link").run()? + &Program::new("nft").words("list tables").run()?;
    ensure!(!network.contains("corten"), "the host still has:\n{network}");
    Ok(())
}

pub fn destroy_stops_at_a_mount_point(env: &Env) -> Result<()> {
    env.write("precious", "")?;
    env.with_cluster(Sandbox, "--skip-config", |cluster| {
        let shared = cluster.file("shared");
        fs::create_dir(&shared)?;
        mount(Some(&env.home()), &shared, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        let refused = cluster.command("destroy").fails_with(&["mount point"]);
        umount(&shared)?;
        refused.and_then(|_| env.read("precious").map(drop))
    })
}
