//! What machined asks of init: one JSON datagram each, with no reply.
//!
//! In the other direction, init sends machined `SIGPWR` when the power button is pressed.

use std::io;
use std::os::unix::net::UnixDatagram;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PowerAction {
    Reboot,
    PowerOff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchdogSetting {
    /// The N of `/dev/watchdogN`.
    pub number: u8,
    pub timeout_seconds: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InitRequest {
    /// Hold this FIFO of [`crate::paths::LOG_PIPES`] open, so its content outlives machined.
    KeepPipe { name: String },
    /// End every process, unmount and act, at the latest after this long. machined sends a
    /// deadline before it stops anything, and 0 when it has finished. The earliest deadline holds.
    Power { action: PowerAction, within_seconds: u32 },
    /// The running slot is blessed, or was never on trial: no deadline holds for it.
    EndTrial,
    /// Feed this watchdog from now on. `None` means the default.
    Watchdog(Option<WatchdogSetting>),
}

impl InitRequest {
    pub fn send(&self) -> io::Result<()> {
        UnixDatagram::unbound()?.send_to(&serde_json::to_vec(self)?, crate::paths::INIT_SOCKET).map(drop)
    }

    pub fn decode(datagram: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_slice(datagram)?)
    }
}
