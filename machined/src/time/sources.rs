//! Asking time servers and PTP clocks.

use std::collections::HashMap;
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use corten_config::TimeSource;
use nix::time::ClockId;
use tokio::time::timeout;

use super::floor::EARLIEST;
use super::sntp::{self, Refusal, Sample};
use super::{nanoseconds, now};
use crate::udp;

const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// Of one name.
const MOST_ADDRESSES: usize = 4;
const FIRST_REST: Duration = Duration::from_secs(128);
const LONGEST_REST: Duration = Duration::from_hours(24);

/// The servers that have asked to be left alone: why, since when and for how long.
type Resting = HashMap<SocketAddr, (Refusal, Instant, Duration)>;

/// Clones share what they know of servers.
#[derive(Clone, Default)]
pub struct Asker(Arc<Mutex<Resting>>);

fn elapsed(since: Instant) -> i64 {
    nanoseconds(UNIX_EPOCH + since.elapsed())
}

fn read_ptp(path: &str) -> Result<Sample> {
    let device = File::open(path)?;
    // This is how Linux names the clock behind a descriptor.
    let clock = ClockId::from_raw(!device.as_raw_fd() << 3 | 3);
    let (before, started) = (now(), Instant::now());
    let (theirs, delay) = (nanoseconds(UNIX_EPOCH + Duration::from(clock.now()?)), elapsed(started));
    ensure!(theirs >= EARLIEST, "nothing has set that clock");
    Ok(Sample { offset: theirs - (before + delay / 2), delay })
}

impl Asker {
    /// The sample of the first source that gives one.
    pub async fn first_of(&self, sources: &[TimeSource]) -> Result<(TimeSource, Sample)> {
        let mut failures = Vec::new();
        for source in sources {
            match self.ask(source).await {
                Ok(sample) => return Ok((source.clone(), sample)),
                Err(error) => failures.push(format!("{source}: {error:#}")),
            }
        }
        bail!(failures.join("; "))
    }

    async fn ask(&self, source: &TimeSource) -> Result<Sample> {
        let addresses = match source {
            TimeSource::Ptp(path) => return read_ptp(path),
            TimeSource::Ntp { host, port } => tokio::net::lookup_host((host.as_str(), *port)).await?,
        };
        let mut outcome = Err(anyhow!("it has no address"));
        for address in addresses.take(MOST_ADDRESSES) {
            outcome = self.ask_server(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn resting(&self) -> MutexGuard<'_, Resting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn ask_server(&self, server: SocketAddr) -> Result<Sample> {
        let earlier = self.resting().get(&server).copied();
        if let Some((refusal, ..)) = earlier.filter(|(_, since, rest)| since.elapsed() < *rest) {
            bail!(refusal);
        }
        let mut nonce = sntp::Nonce::default();
        rustls::crypto::aws_lc_rs::default_provider().secure_random.fill(&mut nonce).ok().context("no random bytes")?;
        let (request, sent, started) = (sntp::request(nonce), now(), Instant::now());
        let reply = udp::ask(server, &request, sntp::PACKET_BYTES, |it| sntp::reply(it, nonce, sent, elapsed(started)));
        let reply = timeout(ANSWER_WITHIN, reply).await.ok().context("no answer")??;
        match reply {
            Err(refusal @ Refusal::Denied) => self.resting().insert(server, (refusal, started, Duration::MAX)),
            Err(refusal @ Refusal::SlowDown) => {
                let rest = earlier.map_or(FIRST_REST, |(.., rest)| (rest * 2).min(LONGEST_REST));
                self.resting().insert(server, (refusal, started, rest))
            }
            _ => self.resting().remove(&server),
        };
        Ok(reply?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UdpSocket;

    use super::*;

    #[tokio::test]
    async fn a_server_that_sent_a_kiss_of_death_is_not_asked_again() {
        for (code, reason) in [(b"RATE", "fewer requests"), (b"DENY", "denies access")] {
            let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
            let (asker, sources) = (Asker::default(), [server.local_addr().unwrap().to_string().parse().unwrap()]);
            let mut packet = [0; sntp::PACKET_BYTES];
            let serve = async {
                let (_, client) = server.recv_from(&mut packet).await.unwrap();
                let kiss = [&[0xe4][..], &[0; 11], code, &[0; 8], &packet[40..], &[0; 16]].concat();
                server.send_to(&kiss[..20], client).await.unwrap();
                server.send_to(&kiss, client).await.unwrap();
            };
            let (first, ()) = tokio::join!(asker.first_of(&sources), serve);
            for outcome in [first, asker.first_of(&sources).await] {
                assert!(outcome.unwrap_err().to_string().contains(reason));
            }
            assert!(server.into_std().unwrap().recv(&mut packet).is_err());
        }
    }

    #[tokio::test]
    async fn a_missing_ptp_clock_is_named() {
        let error = Asker::default().first_of(&["/dev/ptp_absent".parse().unwrap()]).await.unwrap_err();
        assert!(error.to_string().starts_with("/dev/ptp_absent: No such file"), "{error}");
    }
}
