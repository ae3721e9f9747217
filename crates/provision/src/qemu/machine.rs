//! QEMU's command lines.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use corten_node::cmdline;

use super::{FIRMWARE_VARIABLES, ISO, qmp, relay, switch};
use crate::addresses::FORWARDED_PORTS;
use crate::{Cluster, Node, find_program};

/// OVMF's code and blank variables on Debian and Ubuntu, on Fedora and on Arch.
const FIRMWARE: [(&str, &str); 3] = [
    ("/usr/share/OVMF/OVMF_CODE_4M.fd", "/usr/share/OVMF/OVMF_VARS_4M.fd"),
    ("/usr/share/edk2/ovmf/OVMF_CODE.fd", "/usr/share/edk2/ovmf/OVMF_VARS.fd"),
    ("/usr/share/edk2/x64/OVMF_CODE.4m.fd", "/usr/share/edk2/x64/OVMF_VARS.4m.fd"),
];

/// x86-64-v2 from AMD. On an Intel model the kernel isolates its page tables, and each system call flushes QEMU's TLB.
const EMULATED_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt";

pub(super) struct Firmware {
    code: &'static str,
    pub variables: &'static str,
}

impl Firmware {
    pub fn find() -> Result<Self> {
        let mut known = FIRMWARE.into_iter().map(|(code, variables)| Self { code, variables });
        known.find(|firmware| Path::new(firmware.code).exists()).context("UEFI firmware is missing: install ovmf")
    }
}

pub(super) fn program() -> Result<PathBuf> {
    find_program("qemu-system-x86_64", "qemu-system-x86")
}

/// `/dev/kvm` can open on a machine whose CPU cannot run a guest.
fn has_kvm() -> bool {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpus.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// Under emulation, a second CPU can run stale code while the kernel patches itself, and crash it.
pub fn default_cpus() -> u16 {
    if has_kvm() { 2 } else { 1 }
}

struct Qemu(Command);

impl Qemu {
    fn new() -> Result<Self> {
        let mut command = Command::new(program()?);
        command.args(["-nodefaults", "-no-user-config", "-display", "none"]);
        command.args(["-qmp", &format!("unix:{},server=on,wait=off", qmp::SOCKET)]);
        let port = format!("stream,id=cluster,server=off,addr.type=unix,addr.path={}", switch::SOCKET);
        command.args(["-netdev", &port]);
        Ok(Self(command))
    }

    fn set(&mut self, option: &str, value: impl AsRef<str>) {
        self.0.args([option, value.as_ref()]);
    }

    fn run(mut self) -> Result<()> {
        Err(self.0.exec()).context("starting QEMU")
    }
}

pub(crate) fn become_gateway(cluster: &Cluster) -> Result<()> {
    let record = &cluster.record;
    let (network, gateway, name_server) = (record.network(), record.gateway(), record.name_server());
    let mut qemu = Qemu::new()?;
    qemu.set("-machine", "none");
    qemu.set("-netdev", format!("user,id=outside,ipv6=off,net={network},host={gateway},dns={name_server}"));
    qemu.set("-netdev", "hubport,id=inner,hubid=0,netdev=cluster");
    qemu.set("-netdev", "hubport,id=outer,hubid=0,netdev=outside");
    qemu.run()
}

pub(crate) fn become_node(cluster: &Cluster, node: &Node) -> Result<()> {
    let record = &cluster.record;
    let mut qemu = Qemu::new()?;
    qemu.set("-name", &node.name);
    qemu.set("-uuid", uuid::Uuid::from_u64_pair(record.id.into(), node.cluster_address.to_bits().into()).to_string());
    qemu.set("-machine", "q35,smm=off,sata=off,usb=off,vmport=off");
    let (accelerator, cpu) = if has_kvm() { ("kvm", "host") } else { ("tcg,thread=multi,tb-size=1024", EMULATED_CPU) };
    qemu.set("-accel", accelerator);
    qemu.set("-cpu", cpu);
    qemu.set("-smp", record.hardware.cpus.to_string());
    qemu.set("-m", record.hardware.memory_mib.to_string());
    qemu.set("-chardev", "file,id=console,path=console.log,append=on");
    qemu.set("-serial", "chardev:console");
    qemu.set("-device", "i6300esb");
    qemu.set("-device", "virtio-rng-pci");

    qemu.set("-drive", format!("if=pflash,format=raw,readonly=on,file={}", Firmware::find()?.code));
    qemu.set("-drive", format!("if=pflash,format=raw,file={FIRMWARE_VARIABLES}"));
    // OVMF takes this as the time to wait for a key.
    qemu.set("-boot", "menu=on,splash-time=0");
    let argument = format!("{}={}", cmdline::EXTERNAL_ADDRESS, node.address);
    qemu.set("-smbios", format!("type=11,value=io.systemd.stub.kernel-cmdline-extra={argument}"));

    qemu.set("-device", "virtio-scsi-pci,id=scsi");
    for (index, disk) in super::disks(record).enumerate() {
        qemu.set("-drive", format!("if=none,id=disk{index},format=raw,discard=unmap,file={disk}"));
        qemu.set("-device", format!("scsi-hd,drive=disk{index},serial=disk{index},bootindex={index}"));
    }
    if record.iso {
        // After the disks, so that it boots only until one of them can.
        qemu.set("-drive", format!("if=none,id=iso,format=raw,media=cdrom,readonly=on,file=../{ISO}"));
        qemu.set("-device", "scsi-cd,drive=iso,bootindex=256");
    }

    // With no option ROM, the firmware tries no network boot.
    qemu.set("-device", format!("virtio-net-pci,netdev=cluster,romfile=,mac={}", node.mac_text()));
    let forwards = FORWARDED_PORTS.map(|port| format!("hostfwd=tcp:{}:{port}-:{port}", node.address));
    let forwards = [&forwards[..], &relay::options(&record.host_ports)?].concat();
    qemu.set("-netdev", format!("user,id=management,restrict=on,ipv6=off,{}", forwards.join(",")));
    qemu.set("-device", "virtio-net-pci,netdev=management,romfile=");
    let number = record.nodes.iter().take_while(|other| other.name != node.name).count() + 1;
    qemu.0.args(record.qemu_arguments.iter().map(|argument| argument.replace("{node}", &number.to_string())));
    qemu.run()
}
