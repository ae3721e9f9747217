//! The FIFOs that take each service's output.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use corten_node::init_request::InitRequest;
use corten_node::paths;
use nix::errno::Errno;
use nix::sys::stat::Mode;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, tee};

use super::locked;
use super::writer::Writer;

/// Room for what a service writes while machined restarts. When it is full the service waits.
const CAPACITY: usize = 1024 * 1024;
const BATCH_BYTES: usize = 16 * 1024;

/// A writer that can also read never gets `SIGPIPE`, which would end a Go service.
fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

pub fn create(name: &str) -> io::Result<File> {
    let path = Path::new(paths::LOG_PIPES).join(name);
    match nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR) {
        Ok(()) | Err(Errno::EEXIST) => {}
        Err(error) => return Err(error.into()),
    }
    let pipe = open(&path)?;
    // Neither is needed while machined lives, so neither may keep a service from starting.
    let _ = fcntl_setpipe_size(&pipe, CAPACITY);
    let _ = InitRequest::KeepPipe { name: name.to_owned() }.send();
    Ok(pipe)
}

/// A copy with flags of its own, so that a service cannot make the collector's end non-blocking.
pub fn reopen(pipe: &File) -> io::Result<File> {
    open(Path::new(&format!("/proc/self/fd/{}", pipe.as_raw_fd())))
}

pub fn collect(mut pipe: File, writer: Arc<Mutex<Writer>>) -> io::Result<()> {
    let (mut copy, copy_input) = io::pipe()?;
    let mut batch = vec![0; BATCH_BYTES];
    let mut move_batch = move || -> io::Result<()> {
        let length = tee(&pipe, &copy_input, BATCH_BYTES, SpliceFlags::empty())?;
        copy.read_exact(&mut batch[..length])?;
        // When the disk takes nothing, dropping lines is better than stalling the service.
        let _ = locked(&writer).append(&batch[..length], SystemTime::now());
        pipe.read_exact(&mut batch[..length])
    };
    let run = move || while move_batch().err().is_none_or(|error| error.kind() == io::ErrorKind::Interrupted) {};
    std::thread::Builder::new().name("log-pipe".to_owned()).spawn(run).map(drop)
}
