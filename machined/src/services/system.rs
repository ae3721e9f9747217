//! The services that run on every node, with or without a config: apid and udevd.

use std::path::Path;

use corten_node::{accounts, paths};

use super::{Privileges, Probe, Program, Service, ServiceSpec, is_ready};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Runtime, Wiring};
use crate::tool;

pub const APID: &str = "apid";
const UDEVD: &str = "udevd";
const RULES: &str = "/run/udev/rules.d/99-corten.rules";
/// Holds the config's rules that the devices last went through.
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
/// It does so again whenever the config's rules change.
struct Coldplug;

impl Controller for Coldplug {
    const NAME: &'static str = "devices";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<super::ServiceStatus>().input::<MachineConfig>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let rules = MachineConfig::active(pass).map(|it| it.config.machine.host.udev_rules.clone()).unwrap_or_default();
        let done = std::fs::read_to_string(COLDPLUG_DONE).ok();
        if done.as_ref() == Some(&rules) {
            return Ok(());
        }
        std::fs::create_dir_all("/run/udev/rules.d")?;
        corten_node::fs::ensure(Path::new(RULES), rules.as_bytes(), 0o644, None)?;
        if !is_ready(pass, UDEVD) {
            pass.waiting("udevd to be ready");
            return Ok(());
        }
        if done.is_some() || !rules.is_empty() {
            tool::run("udevadm", &["control", "--reload"], "").await?;
        }
        // Network cards come first, since the API waits for them.
        tool::run("udevadm", &["trigger", "--action=add", "--prioritized-subsystem=virtio,pci,net,block"], "").await?;
        // A rule can rename a link, which must happen before the config is confirmed. A slow device is no failure.
        if done.is_some() {
            let _ = tool::run("udevadm", &["settle", "--timeout=10"], "").await;
        }
        Ok(std::fs::write(COLDPLUG_DONE, rules)?)
    }
}
