//! init's messages. They go to the kernel's log, which reaches every console and `osctl dmesg`.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{Write, stderr};

pub fn info(message: Arguments<'_>) {
    write(6, message);
}

/// Shown on the console even under `quiet`.
pub fn error(message: Arguments<'_>) {
    write(2, message);
}

fn write(level: u8, message: Arguments<'_>) {
    // Opening it for each message escapes the rate limit, which is per open file.
    let to_kernel =
        || File::options().write(true).open("/dev/kmsg")?.write_all(format!("<{level}>init: {message}\n").as_bytes());
    if corten_node::in_sandbox() || to_kernel().is_err() {
        let _ = writeln!(stderr(), "init: {message}");
    }
}
