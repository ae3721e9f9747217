//! Starting machined, and holding what must outlive it: the journal socket and the log pipes.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_node::{SANDBOX_ENV, cmdline, in_sandbox, paths};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, mkfifo};
use rustix::fs::{Mode, OFlags};

use crate::console;

const OWN_PIPE: &str = "machined";
/// How many records can wait while machined restarts. It applies to sockets made afterwards, and
/// only in this network namespace.
const QUEUE_LENGTH: (&str, &str) = ("/proc/sys/net/unix/max_dgram_qlen", "2048");

pub struct Launcher {
    journal: UnixDatagram,
    output: File,
    kept_pipes: BTreeMap<String, File>,
}

impl Launcher {
    pub fn new() -> Result<Self> {
        if let Err(error) = fs::write(QUEUE_LENGTH.0, QUEUE_LENGTH.1) {
            console::info(format_args!("writing {}: {error}", QUEUE_LENGTH.0));
        }
        let journal = bind(paths::JOURNAL_SOCKET, 0o666)?;
        let pipe = Path::new(paths::LOG_PIPES).join(OWN_PIPE);
        mkfifo(&pipe, nix::sys::stat::Mode::from_bits_truncate(0o600)).context("making machined's log pipe")?;
        Ok(Self { journal, output: open_pipe(OWN_PIPE, OFlags::empty())?, kept_pipes: BTreeMap::new() })
    }

    pub fn start(&self) -> Result<Pid> {
        let mut files = PosixSpawnFileActions::init()?;
        files.add_dup2(self.journal.as_raw_fd(), 0)?;
        files.add_dup2(self.output.as_raw_fd(), 1)?;
        files.add_dup2(self.output.as_raw_fd(), 2)?;
        // `Command` would pass on the signals that init has blocked.
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        attributes.set_flags(PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK)?;

        let mut environment = vec![CString::new(format!("PATH={}", paths::SEARCH_PATH))?];
        for name in [SANDBOX_ENV.0, cmdline::SANDBOX_ENV].into_iter().filter(|_| in_sandbox()) {
            if let Ok(value) = std::env::var(name) {
                environment.push(CString::new(format!("{name}={value}"))?);
            }
        }
        Ok(posix_spawn(paths::MACHINED, &files, &attributes, &[CString::new(paths::MACHINED)?], &environment)?)
    }

    pub fn keep_pipe(&mut self, name: String) -> Result<()> {
        let pipe = open_pipe(&name, OFlags::NONBLOCK)?;
        self.kept_pipes.insert(name, pipe);
        Ok(())
    }

    /// machined reads its own pipe, so when it cannot stay up nobody else would see why.
    pub fn show_unread_output(&self) {
        let mut output = Vec::new();
        // The read ends with an error once the pipe is empty.
        let _ = open_pipe(OWN_PIPE, OFlags::NONBLOCK).map(|pipe| pipe.take(1 << 20).read_to_end(&mut output));
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().filter(|line| !line.is_empty()).collect();
        for line in &lines[lines.len().saturating_sub(10)..] {
            console::error(format_args!("machined: {line:.800}"));
        }
    }
}

pub fn bind(path: &str, mode: u32) -> Result<UnixDatagram> {
    let attempt = || {
        Path::new(path).parent().map(fs::create_dir_all).transpose()?;
        let socket = UnixDatagram::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| socket)
    };
    attempt().with_context(|| format!("binding {path}"))
}

/// Open at both ends, a pipe never blocks an open, ends a read or breaks a write.
fn open_pipe(name: &str, flags: OFlags) -> Result<File> {
    ensure!(!name.contains('/'), "{name:?} is not the name of a log pipe");
    let path = Path::new(paths::LOG_PIPES).join(name);
    let pipe = rustix::fs::open(&path, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    Ok(pipe.with_context(|| format!("opening {}", path.display()))?.into())
}
