//! What an upgrade costs, beside a plain reboot.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Samples, row};
use crate::harness::{Cluster, Env, PATIENCE, Program};

const RUNS: u8 = 3;
const PROBE_LIMIT: Duration = Duration::from_secs(1);
const PROBE_PAUSE: Duration = Duration::from_millis(100);

pub fn run(env: &Env) -> Result<()> {
    let first = env.draft("1.0.0")?.build()?;
    env.with_bare_node(&first, "", |cluster| {
        let (mut reboots, mut upgrades, mut writes, mut most_sent, mut size) = (vec![], vec![], vec![], 0, 0);
        for run in 1..=RUNS {
            let next = env.draft(&format!("1.{run}.0"))?.with_new_programs(run)?.build()?;
            reboots.push(outage(cluster, cluster.osctl("reboot"))?);
            let before = cluster.bytes_received()?;
            writes.push(cluster.upgrade_to(&next).arg("--prepare").succeed()?.took);
            most_sent = most_sent.max(cluster.bytes_received()? - before);
            size = next.file().metadata()?.len();
            upgrades.push(outage(cluster, cluster.upgrade_to(&next))?);
            cluster.expect_arrived(&next)?;
        }
        let share = format!("{}.{}% of {} MiB", most_sent * 100 / size, most_sent * 1000 / size % 10, size >> 20);
        row("qemu: sent for an upgrade of all our programs", &format!("{most_sent} bytes"), &share);
        Samples(writes).print("qemu: sending and writing it, while the API serves");
        let (reboots, upgrades) = (Samples(reboots), Samples(upgrades));
        reboots.print("qemu: without API in a reboot");
        upgrades.print("qemu: without API in an upgrade");
        let ratio = upgrades.median().div_duration_f64(reboots.median());
        row("qemu: upgrade beside reboot", &format!("{ratio:.2}x"), "the target is 1.2x at most");
        Ok(())
    })
}

/// The longest time between two answers of the API, from the start of `command` into the next boot.
fn outage(cluster: &Cluster, command: Program) -> Result<Duration> {
    let boot_id = || cluster.talosctl("read /proc/sys/kernel/random/boot_id").within(PROBE_LIMIT).run();
    let (old_boot, started) = (cluster.eventually(boot_id)?, Instant::now());
    let longest = std::thread::scope(|scope| {
        let mut command = Some(scope.spawn(|| command.arg("--wait=false").run()));
        let (mut answered, mut longest) = (started, Duration::ZERO);
        loop {
            if let Ok(boot) = boot_id() {
                longest = longest.max(std::mem::replace(&mut answered, Instant::now()).elapsed());
                if boot != old_boot {
                    return Ok(longest);
                }
            }
            if let Some(ended) = command.take_if(|command| command.is_finished()) {
                ended.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            ensure!(started.elapsed() < PATIENCE, "the node did not boot again");
            std::thread::sleep(PROBE_PAUSE);
        }
    })?;
    cluster.eventually(|| cluster.expect_ready()).map(|()| longest)
}
