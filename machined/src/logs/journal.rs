//! The journal socket, which speaks systemd's native protocol.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::time::SystemTime;

use corten_node::accounts;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::{Logs, locked};

/// The rest of a larger record is dropped.
const MAX_RECORD_BYTES: usize = 64 * 1024;
const LEVELS: [&str; 8] = ["EMERG", "ALERT", "CRIT", "ERROR", "WARN", "INFO", "DEBUG", "TRACE"];
/// For records of programs that are no service of ours. Senders cannot make logs of their own.
const OTHER_LOG: &str = "journal";

/// Splits a record into names and values. A field that is cut short keeps what there is of it.
fn fields(mut record: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (name, rest) = record.split_at(record.iter().position(|byte| b"=\n".contains(byte))?);
        let (length, rest) = match rest.split_first()? {
            (b'=', rest) => (rest.iter().take_while(|byte| **byte != b'\n').count(), rest),
            (_, rest) => {
                let (length, rest) = rest.split_first_chunk()?;
                (usize::try_from(u64::from_le_bytes(*length)).unwrap_or(usize::MAX), rest)
            }
        };
        let (value, rest) = rest.split_at(length.min(rest.len()));
        record = rest.get(1..).unwrap_or_default();
        Some((name, value))
    })
}

/// The sender's name for itself, and the record as one line.
fn render(record: &[u8], now: SystemTime) -> (String, String) {
    let (mut identifier, mut level, mut message, mut details) = (String::new(), "INFO", String::new(), String::new());
    for (name, value) in fields(record) {
        let value = String::from_utf8_lossy(value);
        match name {
            b"SYSLOG_IDENTIFIER" => identifier = value.into_owned(),
            b"PRIORITY" => level = value.parse().ok().and_then(|at: usize| LEVELS.get(at).copied()).unwrap_or(level),
            b"MESSAGE" => message = value.into_owned(),
            [b'F', b'_', name @ ..] => details += &format!(" {}={value}", String::from_utf8_lossy(name).to_lowercase()),
            _ => {}
        }
    }
    let time = jiff::Timestamp::try_from(now).unwrap_or_default();
    // Text from a caller must not be able to pass for a record of its own.
    (identifier, format!("{time:.3} {level} {message}{details}").replace('\n', "\\n"))
}

/// Looks at the next record without taking it. Returns its length and the sender's user id.
fn peek(socket: &UnixDatagram, record: &mut [u8]) -> io::Result<(usize, Option<u32>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1), ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let mut length = recvmsg(socket, &mut [IoSliceMut::new(record)], &mut control, flags)?.bytes;
    let mut sender = None;
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials.uid.as_raw()),
            // A record too large for a datagram comes as a memfd. Only those have seals.
            RecvAncillaryMessage::ScmRights(files) => {
                for file in files.map(File::from).filter(|file| rustix::fs::fcntl_get_seals(file).is_ok()) {
                    length = file.read_at(record, 0).unwrap_or(0);
                }
            }
            _ => {}
        }
    }
    Ok((length, sender))
}

pub fn collect(socket: UnixDatagram, logs: Logs) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    rustix::net::sockopt::set_socket_passcred(&socket, true)?;
    let mut record = vec![0; MAX_RECORD_BYTES];
    let run = move || {
        loop {
            match peek(&socket, &mut record) {
                Ok((length, sender)) => store(&logs, &record[..length], sender),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(_) => {}
            }
            let _ = socket.recv(&mut []);
        }
    };
    std::thread::Builder::new().name("log-journal".to_owned()).spawn(run).map(drop)
}

fn store(logs: &Logs, record: &[u8], sender: Option<u32>) {
    let now = SystemTime::now();
    let (identifier, line) = render(record, now);
    let is_entitled = sender == Some(accounts::ROOT.id)
        || accounts::ALL.iter().any(|account| Some(account.id) == sender && account.name == identifier);
    let own_log = locked(&logs.0).logs.get(&identifier).filter(|_| is_entitled).cloned();
    let _ = match own_log {
        Some(log) => locked(&log.writer).append_record(&line, now),
        None => logs.open(OTHER_LOG).and_then(|log| {
            locked(&log.writer).append_record(&format!("{}: {line}", identifier.escape_default()), now)
        }),
    };
}

#[cfg(test)]
mod tests {
    use std::io::{IoSlice, Write};
    use std::os::fd::AsFd;

    use proptest::prelude::*;
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    use super::*;

    #[test]
    fn a_record_becomes_one_line() {
        let record = b"PRIORITY=4\nMESSAGE\n\x03\0\0\0\0\0\0\0a\nb\nSYSLOG_IDENTIFIER=apid\nF_PEER=::1\nCODE_LINE=7\n";
        let (identifier, line) = render(record, SystemTime::UNIX_EPOCH);
        assert_eq!(identifier, "apid");
        assert_eq!(line, "1970-01-01T00:00:00.000Z WARN a\\nb peer=::1");
    }

    #[test]
    fn a_record_in_a_memfd_is_read_and_stays_queued() {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let mut memfd = File::from(rustix::fs::memfd_create("record", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap());
        memfd.write_all(b"MESSAGE=large\n").unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [memfd.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&sender, &[IoSlice::new(&[])], &mut control, SendFlags::empty()).unwrap();

        for _ in 0..2 {
            let mut record = [0; 64];
            let (length, _) = peek(&receiver, &mut record).unwrap();
            assert_eq!(&record[..length], b"MESSAGE=large\n");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_bytes_give_one_line(record in prop::collection::vec(prop::sample::select(b"MESSAGE=\n\0\x02\xffF_".to_vec()), 0..60)) {
            prop_assert!(!render(&record, SystemTime::UNIX_EPOCH).1.contains('\n'));
        }
    }
}
