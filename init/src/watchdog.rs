//! The hardware watchdog, which resets a machine whose kernel or init has hung.

use std::fs::File;
use std::io::Write;

use crate::console;

/// Longer than the steps of a shutdown together.
const TIMEOUT_SECONDS: i32 = 120;

#[derive(Default)]
pub struct Watchdog {
    device: Option<File>,
}

impl Watchdog {
    /// Also arms a watchdog that has appeared since the last call.
    pub fn feed(&mut self) {
        if self.device.is_none() && !corten_node::in_sandbox() {
            self.device = arm();
        }
        if let Some(device) = &mut self.device {
            let _ = device.write_all(b"\0");
        }
    }

    pub fn disarm(self) {
        if let Some(mut device) = self.device {
            // Closing stops the timer only after this letter.
            let _ = device.write_all(b"V");
        }
    }
}

fn arm() -> Option<File> {
    let device = File::options().write(true).open("/dev/watchdog0").ok()?;
    match corten_sys::watchdog::set_timeout(&device, TIMEOUT_SECONDS) {
        Ok(()) => console::info(format_args!("armed the watchdog for {TIMEOUT_SECONDS} seconds")),
        Err(error) => console::info(format_args!("armed the watchdog with its own timeout: {error}")),
    }
    Some(device)
}
