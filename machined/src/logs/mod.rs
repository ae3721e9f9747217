//! One bounded log per service, fed by its output and by the journal socket.
//!
//! Each source has a thread, so that a slow disk never stalls the API. These threads must not use
//! `tracing`: its records come back through the journal socket, which one of them drains.
//!
//! A source is read without being consumed, stored, and only then consumed. If machined dies in
//! between, the next one repeats those lines rather than losing them.

mod journal;
mod kernel;
mod pipe;
mod reader;
mod records;
mod shipping;
mod writer;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use corten_node::paths;
pub use kernel::KernelLog;
pub use reader::LogReader;
pub use shipping::Shipping;
use tokio::sync::watch;
use writer::{Index, Writer};

use crate::runtime::{Controller, Pass, Wiring};
use crate::storage::VolumeStatus;

const IN_MEMORY: &str = "/run/corten/logs";
/// The last part is the format's version.
const ON_DISK: &str = "/var/log/corten/v1";

#[derive(Clone)]
struct Log {
    writer: Arc<Mutex<Writer>>,
    index: watch::Receiver<Index>,
    /// The position of the first line that this machined stored.
    opened_at: u64,
}

struct Shared {
    folder: PathBuf,
    logs: BTreeMap<String, Log>,
    pipes: BTreeMap<String, File>,
}

#[derive(Clone)]
pub struct Logs(Arc<Mutex<Shared>>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Logs {
    /// Starts to drain the journal socket, and the pipes that an earlier machined left.
    pub fn start(journal: UnixDatagram) -> io::Result<Self> {
        // `/var/log/corten` exists only on a mounted EPHEMERAL; a folder in memory is one not moved yet.
        let moved = Path::new(ON_DISK).exists() && Path::new(IN_MEMORY).is_symlink();
        let folder = PathBuf::from(if moved { ON_DISK } else { IN_MEMORY });
        std::fs::create_dir_all(&folder)?;
        let logs = Self(Arc::new(Mutex::new(Shared { folder, logs: BTreeMap::new(), pipes: BTreeMap::new() })));
        for pipe in std::fs::read_dir(paths::LOG_PIPES)? {
            logs.pipe(&pipe?.file_name().to_string_lossy())?;
        }
        journal::collect(journal, logs.clone())?;
        Ok(logs)
    }

    /// Where a service is to write its output.
    pub fn pipe(&self, name: &str) -> io::Result<File> {
        if let Some(pipe) = locked(&self.0).pipes.get(name) {
            return pipe::reopen(pipe);
        }
        let pipe = pipe::create(name)?;
        pipe::collect(pipe.try_clone()?, self.open(name)?.writer)?;
        let for_service = pipe::reopen(&pipe);
        locked(&self.0).pipes.insert(name.to_owned(), pipe);
        for_service
    }

    fn open(&self, name: &str) -> io::Result<Log> {
        let mut shared = locked(&self.0);
        if let Some(log) = shared.logs.get(name) {
            return Ok(log.clone());
        }
        // A full or broken disk must not keep a service from starting.
        let writer = Writer::open(&shared.folder, name).or_else(|_| Writer::open(Path::new(paths::RUN), name))?;
        let opened_at = writer.subscribe().borrow().end;
        let log = Log { index: writer.subscribe(), writer: Arc::new(Mutex::new(writer)), opened_at };
        shared.logs.insert(name.to_owned(), log.clone());
        Ok(log)
    }

    pub fn names(&self) -> Vec<String> {
        locked(&self.0).logs.keys().cloned().collect()
    }

    pub fn reader(&self, name: &str) -> Option<LogReader> {
        locked(&self.0).logs.get(name).map(|log| LogReader::new(log.index.clone()))
    }

    /// Follows a log from where this machined took it up.
    fn follower(&self, name: &str) -> Option<LogReader> {
        locked(&self.0).logs.get(name).map(|log| LogReader::following(log.index.clone(), log.opened_at))
    }

    /// Closes every file on EPHEMERAL, and goes on in memory. The earlier lines stay behind.
    pub fn leave_disk(&self) -> io::Result<()> {
        let mut shared = locked(&self.0);
        if Path::new(IN_MEMORY).is_symlink() {
            std::fs::remove_file(IN_MEMORY)?;
        }
        std::fs::create_dir_all(IN_MEMORY)?;
        shared.folder = IN_MEMORY.into();
        shared.logs.values().try_for_each(|log| locked(&log.writer).start_over_in(Path::new(IN_MEMORY)))
    }

    /// Puts this boot's lines behind those of earlier boots, and writes to the disk from now on.
    fn move_to_disk(&self) -> io::Result<()> {
        std::fs::create_dir_all(ON_DISK)?;
        let logs: Vec<Log> = {
            let mut shared = locked(&self.0);
            shared.folder = ON_DISK.into();
            shared.logs.values().cloned().collect()
        };
        for log in logs {
            locked(&log.writer).move_to(Path::new(ON_DISK))?;
        }
        // A service that has not started in this boot still has a log to read.
        for file in std::fs::read_dir(ON_DISK)? {
            if let Some(name) = file?.file_name().to_string_lossy().strip_suffix(writer::SUFFIX) {
                self.open(name)?;
            }
        }
        if !Path::new(IN_MEMORY).is_symlink() {
            std::fs::remove_dir_all(IN_MEMORY)?;
            std::os::unix::fs::symlink(ON_DISK, IN_MEMORY)?;
        }
        Ok(())
    }
}

impl Controller for Logs {
    const NAME: &'static str = "log-store";

    fn wire(wiring: &Wiring) {
        wiring.input::<VolumeStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        if !crate::facts::ephemeral_is_ready(pass) {
            pass.waiting("EPHEMERAL; logs are kept in memory until then");
        } else if !Path::new(IN_MEMORY).is_symlink() {
            let logs = self.clone();
            tokio::task::spawn_blocking(move || logs.move_to_disk()).await??;
        }
        Ok(())
    }
}
