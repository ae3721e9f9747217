//! Cuts the power of a virtual machine during upgrades. A seed fixes the phase, and how far into it.

use std::fs::File;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corten_disk::slots::{self, Slot, Slots, State};
use corten_disk::{Role, Table};

use super::Seeds;
use crate::harness::{Cluster, Env, PATIENCE, Program, Release, step};

pub const NAME: &str = "power_cuts";

const DATA_FILE: &str = "kept-by-the-soak";

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Phase {
    Transfer,
    SlotWrite,
    Switch,
    Reboot,
    Trial,
    Over,
}

const PHASES: [Phase; 5] = [Phase::Transfer, Phase::SlotWrite, Phase::Switch, Phase::Reboot, Phase::Trial];

/// The index of a phase, and a share of its length. Any five seeds in a row cover all phases.
fn plan(seed: u64) -> (usize, f64) {
    let (index, share) = (usize::try_from(seed % 5).unwrap_or_default(), fastrand::Rng::with_seed(seed).f64());
    // The writes of the switch come first, and the rest of that phase is a shutdown.
    (index, if PHASES[index] == Phase::Switch { share.powi(3) } else { share })
}

/// Follows one upgrade from outside, by the disk image and the console, which costs the node nothing.
struct Observer<'a> {
    cluster: &'a Cluster<'a>,
    slots: Slots<File>,
    earlier_upgrade: u32,
    earlier_restarts: usize,
}

fn restarts(cluster: &Cluster) -> usize {
    cluster.node().console_text().matches("reboot: Restarting system").count()
}

impl<'a> Observer<'a> {
    fn new(cluster: &'a Cluster<'a>) -> Result<Self> {
        let mut disk = File::open(&cluster.node().disks[0])?;
        let table = Table::read(&mut disk, 512)?;
        let mut slots = Slots::new(disk, table, Slot::A);
        let earlier_upgrade = slots.ledger()?.upgrades.last().map_or(0, |last| last.number);
        Ok(Self { cluster, slots, earlier_upgrade, earlier_restarts: restarts(cluster) })
    }

    fn phase(&mut self) -> Result<Phase> {
        let upgrade = self.slots.ledger()?.upgrades.pop().filter(|last| last.number > self.earlier_upgrade);
        Ok(match upgrade.map(|slots::Upgrade { state, .. }| state) {
            None => Phase::Transfer,
            Some(State::Writing) => Phase::SlotWrite,
            Some(State::Rebooting) if restarts(self.cluster) > self.earlier_restarts => Phase::Reboot,
            Some(State::Draining | State::Rebooting) => Phase::Switch,
            Some(State::Trial) => Phase::Trial,
            Some(_) => Phase::Over,
        })
    }

    fn wait_for(&mut self, phase: Phase) -> Result<Instant> {
        let started = Instant::now();
        // A read can meet a write half done.
        while !self.phase().is_ok_and(|now| now >= phase) {
            ensure!(started.elapsed() < PATIENCE, "the upgrade never reached {phase:?}");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Instant::now())
    }
}

/// Runs `watch` while osctl upgrades the node.
fn during_upgrade<T>(cluster: &Cluster, to: &Release, watch: impl FnOnce(&mut Observer) -> Result<T>) -> Result<T> {
    let mut observer = Observer::new(cluster)?;
    let mut osctl = cluster.upgrade_to(to).arg("--wait=false").spawn(Stdio::null())?;
    let outcome = watch(&mut observer);
    osctl.kill()?;
    osctl.wait()?;
    outcome
}

fn measure_phases(cluster: &Cluster, to: &Release) -> Result<Vec<Duration>> {
    let starts: Vec<_> = during_upgrade(cluster, to, |observer| {
        PHASES.into_iter().chain([Phase::Over]).map(|phase| observer.wait_for(phase)).collect()
    })?;
    cluster.expect_arrived(to)?;
    Ok(starts.windows(2).map(|pair| pair[1] - pair[0]).collect())
}

/// Without Kubernetes nothing can store a file in EPHEMERAL, so this does while the node is off.
fn plant_data(cluster: &Cluster) -> Result<String> {
    let (data, disk) = (format!("{:032x}\n", fastrand::u128(..)).repeat(4096), &cluster.node().disks[0]);
    cluster.env.write(DATA_FILE, &data)?;
    cluster.power("stop")?;
    let offset = Table::read(&mut File::open(disk)?, 512)?.get(Role::Ephemeral)?.offset;
    let debugfs = Program::new("debugfs").at_home(&cluster.env.home()).words("-w -R");
    debugfs.arg(format!("write {DATA_FILE} {DATA_FILE}")).arg(format!("{}?offset={offset}", disk.display())).run()?;
    cluster.power("start")?;
    cluster.eventually(|| cluster.expect_ready()).map(|()| data)
}

pub fn run(env: &Env, seeds: &Seeds) -> Result<()> {
    let build = |number| env.lean_draft(&format!("1.{number}.0"))?.with_new_programs(number)?.build();
    let releases: Vec<_> = (1..=3).map(build).collect::<Result<_>>()?;
    env.with_bare_node(&releases[0], "", |cluster| {
        let (data, config) = (step("the node gets data", || plant_data(cluster))?, cluster.machine_config()?);
        let lengths = step("an upgrade is timed", || measure_phases(cluster, &releases[1]))?;
        // The releases in the two slots.
        let (mut running, mut idle) = (1, 0);
        println!("| Seed | Cut in | After | Back on | Record | Round |\n|---|---|---|---|---|---|");
        seeds.each(NAME, |seed| {
            let (started, (index, share)) = (Instant::now(), plan(seed));
            // The later phases are reached sooner by a retry, which mends the idle slot only if it must.
            let target = if PHASES[index] <= Phase::SlotWrite { 3 - running - idle } else { idle };
            let (delay, records) = (lengths[index].mul_f64(share), Observer::new(cluster)?.earlier_upgrade);
            let phase = during_upgrade(cluster, &releases[target], |observer| {
                observer.wait_for(PHASES[index])?;
                std::thread::sleep(delay);
                cluster.power("kill")?;
                observer.phase()
            })?;
            cluster.power("start")?;
            cluster.eventually(|| cluster.expect_ready())?;
            let (last, is_recorded) = (cluster.outcome()?, Observer::new(cluster)?.earlier_upgrade > records);
            let has_moved = is_recorded && last.state == "succeeded";
            if has_moved {
                (running, idle) = (target, running);
            } else if is_recorded {
                ensure!(!last.reason.is_empty(), "the upgrade has no reason: {last:?}");
                idle = target;
            }
            cluster.expect_running(&releases[running])?;
            ensure!(cluster.machine_config()? == config, "the config has changed");
            let found = cluster.read_file(&format!("/var/{DATA_FILE}")).context("the data is gone")?;
            ensure!(found == data, "the data has changed");
            let (slot, record) =
                (if has_moved { "new" } else { "old" }, if is_recorded { &last.state } else { "none" });
            println!("| {seed} | {phase:?} | {delay:.2?} | {slot} | {record} | {:.0?} |", started.elapsed());
            Ok(())
        })?;
        let last = &releases[3 - running - idle];
        step("an upgrade still succeeds", || cluster.upgrade_to(last).run().and_then(|_| cluster.expect_arrived(last)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifty_seeds_reach_both_halves_of_every_phase() {
        for (phase, is_late) in (0..PHASES.len()).flat_map(|phase| [(phase, false), (phase, true)]) {
            assert!((0..50).map(plan).any(|(index, share)| index == phase && (share > 0.5) == is_late));
        }
    }
}
