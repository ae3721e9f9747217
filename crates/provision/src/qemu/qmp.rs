//! QEMU's control protocol: a line of JSON each way.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

pub(super) const SOCKET: &str = "qmp.sock";

pub(super) fn execute(folder: &Path, command: &str) -> Result<()> {
    tell_qemu(folder, command, &json!({}))
}

/// Sends a command to the QEMU that runs in `folder`.
pub fn tell_qemu(folder: &Path, command: &str, arguments: &Value) -> Result<()> {
    // A socket's path has at most 107 bytes, and the folder's may be longer.
    let folder = File::open(folder)?;
    let stream =
        UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())).context("connecting to QEMU")?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut lines = BufReader::new(&stream).lines();
    for (command, arguments) in [("qmp_capabilities", &json!({})), (command, arguments)] {
        (&stream).write_all(format!("{}\n", json!({ "execute": command, "arguments": arguments })).as_bytes())?;
        // The greeting and events come between the replies.
        loop {
            let message: Value = serde_json::from_str(&lines.next().context("QEMU has ended")??)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {}", error["desc"]);
            }
            if message.get("return").is_some() {
                break;
            }
        }
    }
    Ok(())
}
