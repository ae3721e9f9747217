//! The node's only catch-all wait.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use corten_node::paths;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

pub enum Reaped {
    Child(Pid, ExitStatus),
    NoneEnded,
    NoChildren,
}

pub fn reap_one() -> Reaped {
    match corten_sys::child::peek_ended() {
        Ok(Some((pid, status))) => {
            // Recorded while the process is still a zombie: once it is gone, its status can be read.
            // The file exists only for the processes that machined asked about.
            let record = File::options().write(true).open(Path::new(paths::EXIT_STATUSES).join(pid.to_string()));
            let _ = record.and_then(|mut record| record.write_all(status.to_string().as_bytes()));
            let _ = waitpid(pid, None);
            Reaped::Child(pid, ExitStatus::from_raw(status))
        }
        Ok(None) => Reaped::NoneEnded,
        Err(_) => Reaped::NoChildren,
    }
}
