//! Upgrades to releases that are broken, each in its own way. Nobody helps the node back.

use anyhow::{Context, Result, ensure};
use corten_disk::Role;

use crate::harness::{Cluster, Env, Release, expect_text, step};

/// What a broken release must leave behind.
struct Verdict<'a> {
    cause: &'a str,
    reason: &'a str,
    /// Shows that it broke in the way that was meant.
    console: &'a str,
}

fn falls_back(cluster: &Cluster, good: &Release, broken: &Release, flags: &str, verdict: &Verdict) -> Result<()> {
    let kept = || anyhow::Ok((cluster.partition_hash(Role::RootA)?, cluster.machine_config()?));
    let (before, seen) = (kept()?, cluster.node().console_text().len());
    cluster.upgrade_to(broken).words(flags).fails_with(&[verdict.reason])?;
    let last = cluster.outcome()?;
    let is_blamed = last.cause.as_deref() == Some(verdict.cause) && last.reason.contains(verdict.reason);
    ensure!(last.state == "fellBack" && last.to == broken.version && is_blamed, "the upgrade is {last:?}");
    cluster.osctl("get upgrades").prints(&[&last.reason])?;
    expect_text(cluster.node().console_text().get(seen..).unwrap_or_default(), &[verdict.console])?;
    cluster.expect_running(good)?;
    cluster.eventually(|| cluster.expect_ready())?;
    ensure!(kept()? == before, "the good slot or the config has changed");
    Ok(())
}

pub fn a_kernel_that_panics_falls_back(env: &Env) -> Result<()> {
    let good = env.lean_draft("1.0.0")?.build()?;
    let broken = env.lean_draft("1.1.0")?.with("--kernel-arg rdinit=/absent").build()?;
    let verdict = Verdict { cause: "kernelFailed", reason: "panicked", console: "Kernel panic" };
    env.with_bare_node(&good, "", |cluster| step("it falls back", || falls_back(cluster, &good, &broken, "", &verdict)))
}

/// All on one node, so that each is also a retry that must spare the good slot.
pub fn broken_upgrades_fall_back(env: &Env) -> Result<()> {
    let good = env.lean_draft("1.0.0")?.build()?;
    let root_size = good.manifest()?["rootSize"].as_u64().context("the manifest has no root size")?;
    let wrong_root = format!("--kernel-arg corten.root={}:{root_size}", "5a".repeat(32));
    // Anywhere but as process 1, init exits at once with an error.
    let cases = [
        (
            env.lean_draft("1.1.0-hangs")?.replacing("machined", "hang")?.with("--kernel-arg corten.test=hang"),
            "",
            Verdict { cause: "watchdog", reason: "watchdog", console: "sysrq triggered crash" },
        ),
        (
            env.lean_draft("1.1.0-bad-root-hash")?.with(&wrong_root),
            "",
            Verdict { cause: "badRoot", reason: "root hash", console: "cannot run this node" },
        ),
        (
            env.lean_draft("1.1.0-machined-crashes")?.replacing("machined", "init")?,
            "",
            Verdict { cause: "machinedCrashed", reason: "machined", console: "machined ended with" },
        ),
        (
            env.lean_draft("1.1.0-has-no-api")?.replacing("apid", "init")?,
            "--health-timeout 20s",
            Verdict { cause: "unhealthy", reason: "apid", console: "waiting for apid" },
        ),
    ];
    let mended = env.lean_draft("1.1.1")?.build()?;
    env.with_bare_node(&good, "", |cluster| {
        for (draft, flags, verdict) in cases {
            let broken = draft.build()?;
            step(&format!("{} falls back", broken.version), || falls_back(cluster, &good, &broken, flags, &verdict))?;
        }
        step("a rollback to the broken slot is refused", || {
            cluster.osctl("rollback").fails_with(&["passed no trial"])
        })?;
        step("a mended release stays", || {
            cluster.upgrade_to(&mended).run().and_then(|_| cluster.expect_arrived(&mended))
        })
    })
}
