//! The services that run on every node, with or without a config: apid and udevd.

use std::path::Path;

use corten_node::{accounts, paths};

use super::{Privileges, Probe, Program, Service, ServiceSpec, is_ready};
use crate::runtime::{Controller, Pass, Runtime, Wiring};
use crate::tool;

pub const APID: &str = "apid";
const UDEVD: &str = "udevd";
const COLDPLUG_DONE: &str = "/run/corten/coldplug-done";

pub fn apid() -> ServiceSpec {
    let program = Program::new(paths::APID, Privileges::of(accounts::APID, &[]), 16);
    Service::new(program, Probe::Tcp(corten_api::PORT)).into()
}

pub fn spawn_udevd(runtime: &Runtime) {
    let mut program = Program::new("/usr/lib/systemd/systemd-udevd", Privileges::Root, 8);
    program.env.insert("SYSTEMD_LOG_TARGET".to_owned(), "console".to_owned());
    runtime.store().put(UDEVD, ServiceSpec::from(Service::new(program, Probe::File("/run/udev/control"))));
    runtime.spawn(Coldplug);
}

/// Tells udevd of the devices that the kernel found before it ran, so that it loads their drivers.
struct Coldplug;

impl Controller for Coldplug {
    const NAME: &'static str = "devices";

    fn wire(wiring: &Wiring) {
        wiring.input::<super::ServiceStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if Path::new(COLDPLUG_DONE).exists() {
            return Ok(());
        }
        if !is_ready(pass, UDEVD) {
            pass.waiting("udevd to be ready");
            return Ok(());
        }
        // Network cards come first, since the API waits for them.
        tool::run("udevadm", &["trigger", "--action=add", "--prioritized-subsystem=virtio,pci,net,block"], "").await?;
        Ok(std::fs::write(COLDPLUG_DONE, "")?)
    }
}
