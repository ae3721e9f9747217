//! What tests ask of a node about its releases.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corten_disk::{Role, Table};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{Cluster, Env, Program, Provisioner, Release, WITHOUT_KUBERNETES};

/// A forwarded port takes connections while nothing answers behind it.
pub const POLL_LIMIT: Duration = Duration::from_secs(2);

/// A line of `osctl get upgrades`.
#[derive(Debug, Deserialize)]
pub struct Upgrade {
    pub to: String,
    pub state: String,
    pub cause: Option<String>,
    pub reason: String,
}

impl Env {
    /// Runs `body` on a virtual machine that starts from `release`, with Kubernetes off.
    pub fn with_bare_node(
        &self,
        release: &Release,
        flags: &str,
        body: impl FnOnce(&Cluster) -> Result<()>,
    ) -> Result<()> {
        self.write("off.yaml", WITHOUT_KUBERNETES)?;
        let flags = format!("{} --memory 1024 --config-patch @off.yaml {flags}", release.images_flag());
        self.with_cluster(Provisioner::Qemu, &flags, |cluster| {
            cluster.eventually(|| cluster.expect_ready())?;
            body(cluster)
        })
    }
}

impl Cluster<'_> {
    pub fn upgrade_to(&self, release: &Release) -> Program {
        self.osctl("upgrade --file").arg(release.file())
    }

    pub fn expect_ready(&self) -> Result<()> {
        let status = self.osctl("get machinestatus").within(POLL_LIMIT).json()?;
        ensure!(status["spec"]["status"]["ready"] == true, "the node is not ready: {}", status["spec"]);
        Ok(())
    }

    pub fn running_version(&self) -> Result<String> {
        let node = self.eventually(|| self.osctl("version").within(POLL_LIMIT).json())?;
        let node = node.as_array().and_then(|all| all.last()).unwrap_or(&node);
        Ok(node["version"].as_str().context("the node has no version")?.to_owned())
    }

    pub fn expect_running(&self, release: &Release) -> Result<()> {
        let running = self.running_version()?;
        ensure!(running == release.version, "the node runs {running}, not {}", release.version);
        Ok(())
    }

    /// Oldest first.
    pub fn upgrades(&self) -> Result<Vec<Upgrade>> {
        let documents = self.eventually(|| self.osctl("get upgrades").within(POLL_LIMIT).documents())?;
        Ok(serde_json::from_value(documents.into_iter().map(|mut document| document["spec"].take()).collect())?)
    }

    /// Waits until the latest upgrade has ended.
    pub fn outcome(&self) -> Result<Upgrade> {
        self.eventually(|| {
            let last = self.upgrades()?.pop().context("there has been no upgrade")?;
            ensure!(["prepared", "succeeded", "fellBack", "failed"].contains(&last.state.as_str()), "it is {last:?}");
            Ok(last)
        })
    }

    /// Checks that the latest upgrade or rollback went to `release`, and is there to stay.
    pub fn expect_arrived(&self, release: &Release) -> Result<()> {
        let last = self.outcome()?;
        ensure!(last.state == "succeeded" && last.to == release.version, "the upgrade is {last:?}");
        self.expect_running(release)
    }

    pub fn machine_config(&self) -> Result<String> {
        Ok(self.osctl("get machineconfig").json()?["spec"].to_string())
    }

    pub fn read_file(&self, path: &str) -> Result<String> {
        self.talosctl("read").arg(path).run()
    }

    pub fn boot_id(&self) -> Result<String> {
        self.read_file("/proc/sys/kernel/random/boot_id")
    }

    /// What the node has received from the host since it booted, by its kernel's count.
    pub fn bytes_received(&self) -> Result<u64> {
        Ok(self.read_file("/sys/class/net/eth1/statistics/rx_bytes")?.trim().parse()?)
    }

    /// The hash of a partition of the disk image, as far as any test's release fills it.
    pub fn partition_hash(&self, role: Role) -> Result<String> {
        let mut disk = File::open(&self.node().disks[0])?;
        let partition = Table::read(&mut disk, 512)?.get(role)?;
        disk.seek(SeekFrom::Start(partition.offset))?;
        let mut content = Vec::new();
        io::copy(&mut disk.take(partition.size.min(128 << 20)), &mut content)?;
        Ok(hex::encode(Sha256::digest(content)))
    }
}
