//! The kernel's log, from `/dev/kmsg`.

use std::fs::OpenOptions;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, SystemTime};

use corten_sys::async_fd::Readable;
use nix::time::{ClockId, clock_gettime};
use tokio::io::Interest;

const FACILITIES: [&str; 12] =
    ["kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp"];
const PRIORITIES: [&str; 8] = ["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"];
/// The kernel refuses a read that cannot take a whole record.
const MAX_RECORD_BYTES: usize = 8192;

pub struct KernelLog {
    device: Readable,
    booted: SystemTime,
    follow: bool,
}

pub(super) struct KernelRecord {
    pub facility: &'static str,
    pub priority: &'static str,
    pub sequence: u64,
    /// Since the boot.
    pub microseconds: u64,
    pub time: jiff::Timestamp,
    pub text: String,
}

impl KernelRecord {
    /// A record is `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT`, and further lines that we leave out.
    fn parse(record: &str, booted: SystemTime) -> Option<Self> {
        let (header, text) = record.lines().next()?.split_once(';')?;
        let mut header = header.split(',');
        let priority: usize = header.next()?.parse().ok()?;
        let (sequence, microseconds) = (header.next()?.parse().ok()?, header.next()?.parse().ok()?);
        let time = jiff::Timestamp::try_from(booted.checked_add(Duration::from_micros(microseconds))?).ok()?;
        let (facility, priority) = (FACILITIES.get(priority / 8).unwrap_or(&"local"), PRIORITIES[priority % 8]);
        Some(Self { facility, priority, sequence, microseconds, time, text: text.to_owned() })
    }

    fn render(self) -> String {
        format!("{}: {:>7}: [{:.6}]: {}\n", self.facility, self.priority, self.time, self.text)
    }
}

impl KernelLog {
    pub fn open(follow: bool, only_new: bool) -> io::Result<Self> {
        let mut device = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open("/dev/kmsg")?;
        if only_new {
            device.seek(SeekFrom::End(0))?;
        }
        let booted = SystemTime::now() - Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
        Ok(Self { device: Readable::new(device.into())?, booted, follow })
    }

    pub async fn next(&mut self) -> io::Result<Option<String>> {
        Ok(self.next_record().await?.map(KernelRecord::render))
    }

    pub(super) async fn next_record(&mut self) -> io::Result<Option<KernelRecord>> {
        let mut record = vec![0; MAX_RECORD_BYTES];
        loop {
            let mut read = |device: &OwnedFd| Ok(rustix::io::read(device, &mut record[..])?);
            let read = match self.follow {
                true => self.device.async_io(Interest::READABLE, read).await,
                false => read(self.device.get_ref()),
            };
            match read {
                Ok(0) => return Ok(None),
                Ok(length) => {
                    if let Some(parsed) = KernelRecord::parse(&String::from_utf8_lossy(&record[..length]), self.booted)
                    {
                        return Ok(Some(parsed));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                // The ring has overwritten our place; the next read gives its oldest record.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gets_its_facility_priority_and_wall_time() {
        let render = |record, booted| KernelRecord::parse(record, booted).map(KernelRecord::render);
        let line = render("30,12,1500000,-;hello; world\n SUBSYSTEM=pci\n", SystemTime::UNIX_EPOCH);
        assert_eq!(line.unwrap(), "daemon:    info: [1970-01-01T00:00:01.500000Z]: hello; world\n");
        assert_eq!(render("no header", SystemTime::UNIX_EPOCH), None);
    }
}
