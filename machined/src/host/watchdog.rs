//! Tells init, which feeds the watchdog, what the config asks of it.

use anyhow::ensure;
use corten_node::init_request::{InitRequest, WatchdogSetting};

use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring};

pub struct Watchdog;

impl Controller for Watchdog {
    const NAME: &'static str = "watchdog";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(wanted) = MachineConfig::active(pass).and_then(|active| active.config.machine.host.watchdog) else {
            return Ok(InitRequest::Watchdog(None).send()?);
        };
        let (number, timeout_seconds) = (wanted.number, wanted.timeout.as_secs().try_into()?);
        InitRequest::Watchdog(Some(WatchdogSetting { number, timeout_seconds })).send()?;
        let read = |file: &str| std::fs::read_to_string(format!("/sys/class/watchdog/watchdog{number}/{file}"));
        if corten_node::in_sandbox() || read("dev").is_err() {
            pass.waiting(format!("/dev/watchdog{number} to appear"));
        } else if let Some(most @ 1..) = read("max_timeout").ok().and_then(|text| text.trim().parse().ok()) {
            ensure!(timeout_seconds <= most, "/dev/watchdog{number} takes a timeout of at most {most} s");
        }
        Ok(())
    }
}
