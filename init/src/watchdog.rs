//! The hardware watchdog, which resets a machine whose kernel or init has hung.

use std::fs::File;
use std::io::Write;

use corten_node::init_request::WatchdogSetting;

use crate::console;

/// Its timeout is longer than the steps of a shutdown together.
const DEFAULT: WatchdogSetting = WatchdogSetting { number: 0, timeout_seconds: 120 };

#[derive(Default)]
pub struct Watchdog {
    wanted: Option<WatchdogSetting>,
    armed: Option<(File, WatchdogSetting)>,
}

impl Watchdog {
    pub fn set(&mut self, wanted: Option<WatchdogSetting>) {
        self.wanted = wanted;
        self.feed();
    }

    /// Nothing feeds it during a shutdown.
    pub fn allow_for_shutdown(&mut self) {
        self.set(self.armed.as_ref().map(|(_, armed)| WatchdogSetting { number: armed.number, ..DEFAULT }));
    }

    /// Also arms a watchdog that has appeared since the last call. Until then the old one stays armed.
    pub fn feed(&mut self) {
        let wanted = self.wanted.unwrap_or(DEFAULT);
        match &mut self.armed {
            Some((_, armed)) if *armed == wanted => {}
            Some((device, armed)) if armed.number == wanted.number => *armed = set_timeout(device, wanted),
            _ if corten_node::in_sandbox() => {}
            _ => {
                if let Ok(device) = File::options().write(true).open(format!("/dev/watchdog{}", wanted.number)) {
                    let setting = set_timeout(&device, wanted);
                    self.disarm();
                    self.armed = Some((device, setting));
                }
            }
        }
        if let Some((device, _)) = &mut self.armed {
            let _ = device.write_all(b"\0");
        }
    }

    pub fn disarm(&mut self) {
        if let Some((mut device, _)) = self.armed.take() {
            // Closing stops the timer only after this letter.
            let _ = device.write_all(b"V");
        }
    }
}

fn set_timeout(device: &File, setting: WatchdogSetting) -> WatchdogSetting {
    match corten_sys::watchdog::set_timeout(device, setting.timeout_seconds) {
        Ok(()) => console::info(format_args!("armed the watchdog for {} seconds", setting.timeout_seconds)),
        Err(error) => console::info(format_args!("armed the watchdog with its own timeout: {error}")),
    }
    setting
}
