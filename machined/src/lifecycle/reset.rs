//! The part of a reset that follows the stop of services. The API stays up through it, so that a waiting
//! client hears of the end only when the data is gone, and hears why if it is not.

use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::logs::Logs;
use crate::runtime::Store;
use crate::services::{ServiceStatus, system};
use crate::storage::{VolumeStatus, Wipe};

const UNMOUNT_DEADLINE: Duration = Duration::from_secs(45);
/// What a reset adds to init's deadline: the drain, the unmounts, and discarding large disks.
pub const EXTRA_SECONDS: u32 = 30 * 60;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reset {
    /// Whether the node has yet to be drained.
    pub drain: bool,
    pub wipe: Wipe,
}

/// Pod sandboxes and shims outlive containerd, and hold EPHEMERAL.
fn kill_all_but_the_api(store: &Store) -> anyhow::Result<()> {
    let apid = store.get::<ServiceStatus>(system::APID).and_then(|status| status.pid);
    let spared = [Some(1), Some(std::process::id().cast_signed()), apid];
    let others = procfs::process::all_processes()?.flatten().filter(|process| !spared.contains(&Some(process.pid)));
    for pid in others.filter_map(|process| Pid::from_raw(process.pid)) {
        // It may have ended already. Kernel threads ignore the signal.
        let _ = kill_process(pid, Signal::KILL);
    }
    Ok(())
}

pub async fn erase(store: &Store, logs: Logs, wipe: Wipe) -> anyhow::Result<()> {
    // Controllers write to a volume for as long as it has a status.
    store.replace_all::<VolumeStatus>([]);
    let claim = async {
        kill_all_but_the_api(store)?;
        let release = spawn_blocking(move || {
            logs.leave_disk().context("moving the logs to memory")?;
            Wipe::release()?;
            wipe.claim()
        });
        // The thread that is left behind only unmounts.
        let late = |_| anyhow!("a volume did not unmount within {} s", UNMOUNT_DEADLINE.as_secs());
        timeout(UNMOUNT_DEADLINE, release).await.map_err(late)??
    };
    let claim = claim.await.context("nothing was erased")?;
    spawn_blocking(|| claim.erase()).await?
}
