//! The machine's disks. `osctl get disks` and the install selector both see this one description.

use std::fmt;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use corten_disk::block::{BlockDisk, SYS_BLOCK};
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use tokio::net::UdpSocket;

use super::system_disk;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Waker, Wiring};
use crate::task::OwnedTask;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskType {
    #[default]
    Ssd,
    Hdd,
    Nvme,
    Sd,
    Cd,
}

/// Its id is the kernel's name, such as `sda`. Text that the device does not give is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// Such as `/dev/sda`.
    pub dev_path: String,
    pub size: u64,
    pub pretty_size: String,
    pub sector_size: u64,
    #[serde(rename = "type")]
    pub kind: DiskType,
    /// The product name of an SD card.
    pub name: String,
    pub model: String,
    pub serial: String,
    pub modalias: String,
    pub uuid: String,
    pub wwid: String,
    pub bus_path: String,
    pub subsystem: String,
    pub readonly: bool,
    pub system_disk: bool,
}

impl Resource for Disk {
    const DEFINITION: Definition = Definition::new("runtime", "Disks.block.talos.dev", "Disk").columns(&[
        ("Size", "{.prettySize}"),
        ("Type", "{.type}"),
        ("Read Only", "{.readonly}"),
        ("System", "{.systemDisk}"),
        ("Model", "{.model}"),
        ("Serial", "{.serial}"),
        ("WWID", "{.wwid}"),
    ]);
}

impl Disk {
    pub(super) fn describe(block: &BlockDisk) -> Self {
        let read = |file: &str| fs::read(block.sysfs.join(file)).ok();
        let text = |files: &[&str]| printable(&files.iter().find_map(|file| read(file)).unwrap_or_default());
        let link = |file: &str| block.sysfs.join(file).canonicalize().unwrap_or_default().display().to_string();
        let kind = match &block.name {
            name if name.starts_with("sr") => DiskType::Cd,
            name if name.starts_with("nvme") => DiskType::Nvme,
            name if name.starts_with("mmcblk") => DiskType::Sd,
            _ if text(&["queue/rotational"]) == "1" => DiskType::Hdd,
            _ => DiskType::Ssd,
        };
        // A SCSI disk gives its serial number in a page that has a four-byte header.
        let scsi_serial = read("device/vpd_pg80").and_then(|page| Some(printable(page.get(4..)?)));
        Self {
            dev_path: block.path().display().to_string(),
            size: block.size,
            pretty_size: pretty_size(block.size),
            sector_size: block.sector_size,
            kind,
            name: text(&["device/name"]),
            model: text(&["device/model"]),
            serial: scsi_serial.unwrap_or_else(|| text(&["serial", "device/serial"])),
            modalias: text(&["device/modalias"]),
            uuid: text(&["uuid"]),
            wwid: text(&["wwid", "device/wwid"]),
            bus_path: link("device").trim_start_matches("/sys/devices").to_owned(),
            subsystem: link("subsystem"),
            readonly: kind == DiskType::Cd || text(&["ro"]) == "1",
            system_disk: false,
        }
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = format!("{:?}", self.kind).to_lowercase();
        write!(formatter, "{} ({} {kind}", self.dev_path, self.pretty_size)?;
        for (key, value) in [("model", &self.model), ("serial", &self.serial)] {
            if !value.is_empty() {
                write!(formatter, ", {key} {value}")?;
            }
        }
        formatter.write_str(")")
    }
}

/// Firmware pads these strings, and they end up on terminals.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, "").trim().to_owned()
}

/// In the decimal units that disks are sold in.
pub(super) fn pretty_size(bytes: u64) -> String {
    let units = [(1_000_000_000_000, "TB"), (1_000_000_000, "GB")];
    let (unit, name) = units.into_iter().find(|(unit, _)| bytes >= *unit).unwrap_or((1_000_000, "MB"));
    let tenths = (bytes + unit / 20) / (unit / 10);
    format!("{}.{} {name}", tenths / 10, tenths % 10)
}

#[derive(Default)]
pub(super) struct DiskController {
    hot_plug: Option<OwnedTask>,
}

impl Controller for DiskController {
    const NAME: &'static str = "disks";

    fn wire(wiring: &Wiring) {
        // The first config may choose the system disk.
        wiring.input::<MachineConfig>().output::<Disk>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        if corten_node::in_sandbox() {
            return Ok(());
        }
        if self.hot_plug.is_none() {
            let events = device_events().context("listening for new disks")?;
            self.hot_plug = Some(OwnedTask::spawn(wake_on_block_events(events, pass.waker())));
        }
        pass.replace_all(tokio::task::spawn_blocking(list).await??);
        Ok(())
    }
}

fn list() -> Result<Vec<(String, Disk)>> {
    let system = system_disk::find()?;
    let entry = |block: BlockDisk| {
        let system_disk = system.as_ref().is_some_and(|system| system.name == block.name);
        (block.name.clone(), Disk { system_disk, ..Disk::describe(&block) })
    };
    Ok(BlockDisk::list(Path::new(SYS_BLOCK))?.into_iter().map(entry).collect())
}

fn device_events() -> std::io::Result<UdpSocket> {
    const KERNEL_GROUP: u32 = 1;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    // tokio's safe way to wait on a datagram socket. Only `recv` is used, which suits any family.
    UdpSocket::from_std(socket.into())
}

async fn wake_on_block_events(events: UdpSocket, waker: Waker) {
    let mut event = vec![0; 2048];
    loop {
        let read = events.recv(&mut event).await;
        // An error means that events were dropped, and one may have been a disk's.
        if read.map_or(true, |length| event[..length].split(|byte| *byte == 0).any(|field| field == b"DEVTYPE=disk")) {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_gives_real_disks_one_type_each() {
        let sys = tempfile::tempdir().unwrap();
        let add = |name: &str, files: &[(&str, &str)]| {
            for (file, content) in [("size", "20971520\n"), ("queue/logical_block_size", "512\n")].iter().chain(files) {
                let path = sys.path().join(name).join(file);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, content).unwrap();
            }
        };
        add("loop0", &[]);
        add("nvme0c0n1", &[("device/serial", "N1\n"), ("hidden", "1\n")]);
        add("nvme0n1", &[("device/serial", "N1  \n"), ("queue/rotational", "0\n")]);
        add(
            "sda",
            &[("device/model", "Big\x1b Disk  \n"), ("device/vpd_pg80", "\0\0\0  S1"), ("queue/rotational", "1\n")],
        );
        add("sdb", &[("device/model", "Empty reader\n"), ("size", "0\n")]);
        add("sr0", &[("device/model", "DVD\n"), ("queue/rotational", "1\n")]);
        add("vda", &[("device/modalias", "virtio\n"), ("serial", "V1"), ("queue/rotational", "0\n")]);

        let disks = BlockDisk::list(sys.path()).unwrap();
        let shown: Vec<_> = disks.iter().map(|block| Disk::describe(block).to_string()).collect();
        let expected = [
            "/dev/nvme0n1 (10.7 GB nvme, serial N1)",
            "/dev/sda (10.7 GB hdd, model Big Disk, serial S1)",
            "/dev/sr0 (10.7 GB cd, model DVD)",
            "/dev/vda (10.7 GB ssd, serial V1)",
        ];
        assert_eq!(shown, expected);
    }
}
