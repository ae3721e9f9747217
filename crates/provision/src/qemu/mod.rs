//! Nodes as virtual machines that boot the real image through UEFI. Nothing here needs root.
//!
//! Each node's first NIC is on the cluster's [`switch`]. Its second only carries connections
//! from the host, and to its [`relay`]ed ports. Keepers run in their folders and use relative
//! paths, which keeps socket paths short and the state folder's name out of QEMU's option syntax.

mod dhcp;
pub(crate) mod machine;
pub(crate) mod qmp;
pub(crate) mod relay;
pub(crate) mod switch;

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};

use crate::{Cluster, Node, Provisioner, Record, Request, files};

pub(crate) const SWITCH: &str = "switch";
/// QEMU's user-mode network on a port of the switch: the way out.
pub(crate) const GATEWAY: &str = "gateway";
pub(crate) const MACHINE: &str = "machine";

const ISO: &str = "image.iso";
const FIRMWARE_VARIABLES: &str = "uefi-variables.fd";

pub(crate) fn disks(record: &Record) -> impl Iterator<Item = String> {
    (0..=record.hardware.extra_disks).map(|index| format!("disk{index}.raw"))
}

fn disk_bytes(request: &Request) -> u64 {
    u64::from(request.hardware.disk_gib) << 30
}

pub(crate) struct Qemu;

impl Provisioner for Qemu {
    fn check(&self, request: &Request) -> Result<()> {
        machine::program()?;
        machine::Firmware::find()?;
        let least = corten_disk::MIN_DISK_SIZE.max(request.image().metadata()?.len());
        ensure!(disk_bytes(request) >= least, "--disk must be at least {} GiB", least.div_ceil(1 << 30));
        Ok(())
    }

    fn prepare(&self, cluster: &Cluster, request: &Request) -> Result<()> {
        if request.iso {
            files::copy_sparse(&request.image(), &cluster.folder.join(ISO))?;
        }
        let variables = fs::read(machine::Firmware::find()?.variables)?;
        for node in &cluster.record.nodes {
            fs::write(cluster.node_folder(node).join(FIRMWARE_VARIABLES), &variables)?;
            for (index, path) in cluster.disks(node).iter().enumerate() {
                let has_image = index == 0 && !request.iso;
                let disk = if has_image { files::copy_sparse(&request.image(), path)? } else { File::create(path)? };
                disk.set_len(disk_bytes(request)).with_context(|| format!("growing {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn start_network(&self, cluster: &Cluster) -> Result<()> {
        let switch = cluster.keeper(SWITCH);
        switch.start(|| switch.has_announced())?;
        if cluster.record.isolated {
            return Ok(());
        }
        cluster.keeper(GATEWAY).start(|| qmp::execute(&cluster.folder, "query-status").is_ok())
    }

    fn power_on(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        cluster.node_keeper(node, MACHINE).start(|| qmp::execute(&cluster.node_folder(node), "query-status").is_ok())
    }

    fn press_power_button(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        qmp::execute(&cluster.node_folder(node), "system_powerdown")
    }

    fn cut_power(&self, cluster: &Cluster, node: &Node) -> Result<()> {
        cluster.node_keeper(node, MACHINE).kill()
    }

    fn update_partitions(&self, _: &Cluster) -> Result<()> {
        // The switch asks for each frame.
        Ok(())
    }

    fn release(&self, cluster: &Cluster) -> Result<()> {
        cluster.keeper(GATEWAY).kill()?;
        cluster.keeper(SWITCH).kill()
    }
}
