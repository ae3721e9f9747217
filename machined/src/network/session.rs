//! A task per link and DHCP version, which connects a state machine to sockets and the clock.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use corten_config::{ClientId, Dhcp, Mac};
use tokio::sync::watch;

use super::kernel::Link;
use super::since_boot;
use crate::runtime::Waker;

/// Far below the RFCs' one and four seconds: the first packet on a new link is often lost, and boot waits for this.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(16);
const SHORTEST_RENEWAL_RETRY: Duration = Duration::from_secs(10);
/// A shorter lease would keep the node busy renewing.
pub const SHORTEST_LEASE_SECONDS: u32 = 10;

/// The jitter spreads out a rack of machines that were powered on together.
pub fn back_off(attempts: u32, random: &mut fastrand::Rng) -> Duration {
    FIRST_RETRY.saturating_mul(2_u32.saturating_pow(attempts)).min(LONGEST_RETRY) * random.u32(75..=125) / 100
}

/// The pause before a renewal is repeated. `end` is in seconds after boot.
pub fn half_way_to(end: u64, now: Duration) -> Duration {
    (Duration::from_secs(end).saturating_sub(now) / 2).max(SHORTEST_RENEWAL_RETRY)
}

/// How the client presents itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub mac: Mac,
    pub client_id: ClientId,
    pub hostname: Option<String>,
}

impl Identity {
    /// Tells a server which of the machine's links asks.
    pub fn association(&self) -> [u8; 4] {
        let [_, _, tail @ ..] = self.mac;
        tail
    }
}

/// A client with its sockets. Every time is a duration since boot.
pub trait Protocol: Send + 'static {
    const NAME: &'static str;
    type Lease: Clone + PartialEq + Send + Sync;

    fn new(link: u32, identity: &Identity, lease: Option<Self::Lease>) -> Self;
    fn lease(&self) -> Option<&Self::Lease>;
    fn address(lease: &Self::Lease) -> String;
    /// This also asks anew, which is how the server learns of a new hostname.
    fn set_carrier(&mut self, carrier: bool, now: Duration);
    fn deadline(&self) -> Option<Duration>;
    /// Acts on the timers that have run out, and sends what is due.
    fn act(&mut self, identity: &Identity) -> impl Future<Output = Result<()>> + Send;
    /// Takes one packet. Cancel safe.
    fn receive(&mut self) -> impl Future<Output = Result<()>> + Send;
    /// The next request opens fresh sockets.
    fn close(&mut self);
}

/// The running clients of one protocol, by link index.
pub struct Sessions<P: Protocol>(BTreeMap<u32, Session<P>>);

impl<P: Protocol> Sessions<P> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Starts, informs and stops the clients. `leases` goes in as the last known, and comes out as the current ones.
    pub fn run<'a>(
        &mut self,
        links: impl Iterator<Item = (&'a Link, &'a Dhcp)>,
        hostname: Option<&str>,
        leases: &mut BTreeMap<u32, P::Lease>,
        waker: &Waker,
    ) {
        let mut running = std::mem::take(&mut self.0);
        for (link, dhcp) in links {
            let Some(mac) = link.mac else { continue };
            let identity = Identity { mac, client_id: dhcp.client_id.clone(), hostname: None };
            let session = running.remove(&link.index).filter(|session| session.identity == identity);
            let session =
                session.unwrap_or_else(|| Session::start(link, identity, leases.remove(&link.index), waker.clone()));
            session.update(link, hostname, since_boot());
            self.0.insert(link.index, session);
        }
        *leases = self.0.iter().filter_map(|(link, session)| Some((*link, session.lease.borrow().clone()?))).collect();
    }

    /// Each link that has a carrier or is about to, and since when.
    pub fn hopeful(&self) -> impl Iterator<Item = (u32, Duration)> {
        self.0.iter().filter_map(|(link, session)| {
            Some((*link, session.input.borrow().carrier.map(|carrier| carrier.since).or(session.made_at)?))
        })
    }
}

/// Dropping it stops the client without releasing the lease.
struct Session<P: Protocol> {
    identity: Identity,
    /// Set for a link that we made. A new bond or bridge gets its carrier a moment later.
    made_at: Option<Duration>,
    input: watch::Sender<Input>,
    lease: watch::Receiver<Option<P::Lease>>,
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Input {
    carrier: Option<Carrier>,
    hostname: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Carrier {
    changes: u32,
    since: Duration,
}

impl<P: Protocol> Session<P> {
    /// `waker` hears of each change to the lease.
    fn start(link: &Link, identity: Identity, lease: Option<P::Lease>, waker: Waker) -> Self {
        let (input, inputs) = watch::channel(Input::default());
        let client = P::new(link.index, &identity, lease.clone());
        let (leases, lease) = watch::channel(lease);
        tokio::spawn(Task { link: link.name.clone(), identity: identity.clone(), client, leases, waker }.run(inputs));
        Self { identity, made_at: link.ours.then(since_boot), input, lease }
    }

    /// `hostname` is told to the server, for its DNS.
    fn update(&self, link: &Link, hostname: Option<&str>, now: Duration) {
        self.input.send_if_modified(|input| {
            let changes = link.carrier_changes;
            let unbroken = input.carrier.filter(|carrier| carrier.changes == changes);
            let carrier = link.carrier.then(|| unbroken.unwrap_or(Carrier { changes, since: now }));
            let new = Input { carrier, hostname: hostname.map(str::to_owned) };
            std::mem::replace(input, new.clone()) != new
        });
    }
}

struct Task<P: Protocol> {
    link: String,
    identity: Identity,
    client: P,
    leases: watch::Sender<Option<P::Lease>>,
    waker: Waker,
}

impl<P: Protocol> Task<P> {
    async fn run(mut self, mut inputs: watch::Receiver<Input>) {
        loop {
            let sent = self.client.act(&self.identity).await;
            self.report(sent);
            self.publish_lease();
            let pause = self.client.deadline().map_or(Duration::MAX, |deadline| deadline.saturating_sub(since_boot()));
            // Cancel safety: no branch takes anything until it completes.
            tokio::select! {
                changed = inputs.changed() => {
                    if changed.is_err() {
                        return self.client.close();
                    }
                    let input = inputs.borrow_and_update().clone();
                    self.identity.hostname = input.hostname;
                    self.client.set_carrier(input.carrier.is_some(), since_boot());
                }
                received = self.client.receive() => self.report(received),
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    fn publish_lease(&self) {
        let (name, lease) = (&self.link, self.client.lease());
        let old = self.leases.borrow().clone();
        if old.as_ref() == lease {
            return;
        }
        match (old.as_ref().map(P::address), lease.map(P::address)) {
            (old, Some(new)) if old.as_ref() != Some(&new) => tracing::info!("{name}: leased {new}"),
            (Some(old), None) => tracing::warn!("{name}: the lease on {old} has ended"),
            _ => {}
        }
        self.leases.send_replace(lease.cloned());
        self.waker.wake();
    }

    fn report(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            tracing::warn!("{}: {}: {error:#}", self.link, P::NAME);
            self.client.close();
        }
    }
}
