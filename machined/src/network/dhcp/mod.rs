//! DHCPv4: a task per link connects the state machine to sockets and the clock.

mod client;
mod frame;
mod message;
mod socket;
#[cfg(test)]
mod tests;

use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use message::{Lease, Mac};

use super::kernel::Link;
use super::since_boot;
use crate::runtime::Waker;
use client::Client;
use message::{Identity, Request};
use socket::Sockets;

/// A running client. Dropping it stops the client without releasing the lease.
pub struct Session {
    pub mac: Mac,
    input: watch::Sender<Input>,
    lease: watch::Receiver<Option<Lease>>,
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

impl Session {
    /// `lease` is what an earlier machined held. `waker` hears of each change to it.
    pub fn start(link: &Link, mac: Mac, lease: Option<Lease>, waker: Waker) -> Self {
        let (input, inputs) = watch::channel(Input::default());
        let client = Client::new(mac, lease.clone(), fastrand::Rng::new());
        let (leases, lease) = watch::channel(lease);
        let identity = Identity { mac, hostname: None };
        tokio::spawn(Task { link: link.clone(), identity, client, sockets: None, leases, waker }.run(inputs));
        Self { mac, input, lease }
    }

    /// `hostname` is told to the server, for its DNS.
    pub fn update(&self, link: &Link, hostname: Option<&str>, now: Duration) {
        self.input.send_if_modified(|input| {
            let changes = link.carrier_changes;
            let unbroken = input.carrier.filter(|carrier| carrier.changes == changes);
            let carrier = link.carrier.then(|| unbroken.unwrap_or(Carrier { changes, since: now }));
            let new = Input { carrier, hostname: hostname.map(str::to_owned) };
            std::mem::replace(input, new.clone()) != new
        });
    }

    pub fn lease(&self) -> Option<Lease> {
        self.lease.borrow().clone()
    }

    pub fn carrier_since(&self) -> Option<Duration> {
        self.input.borrow().carrier.map(|carrier| carrier.since)
    }
}

struct Task {
    link: Link,
    identity: Identity,
    client: Client,
    sockets: Option<Sockets>,
    leases: watch::Sender<Option<Lease>>,
    waker: Waker,
}

impl Task {
    async fn run(mut self, mut inputs: watch::Receiver<Input>) {
        loop {
            let request = self.client.poll(since_boot());
            self.publish_lease();
            if let Some(request) = request
                && let Err(error) = self.send(&request).await
            {
                self.report(&error);
            }
            if !self.client.awaits_reply() {
                self.close_sockets();
            }
            let pause = self.client.deadline().map_or(Duration::MAX, |deadline| deadline.saturating_sub(since_boot()));
            let reply = async {
                match &self.sockets {
                    Some(sockets) => sockets.receive().await,
                    None => pending().await,
                }
            };
            // Cancel safety: no branch takes anything until it completes.
            tokio::select! {
                changed = inputs.changed() => {
                    if changed.is_err() {
                        return self.close_sockets();
                    }
                    let input = inputs.borrow_and_update().clone();
                    self.identity.hostname = input.hostname;
                    // This also asks anew, which is how the server learns of a new hostname.
                    self.client.set_carrier(input.carrier.is_some(), since_boot());
                }
                reply = reply => match reply {
                    Ok(payload) => self.client.receive(&payload, since_boot()),
                    Err(error) => self.report(&error),
                },
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    fn publish_lease(&self) {
        let (name, lease) = (&self.link.name, self.client.lease());
        let old = self.leases.borrow().clone();
        if old.as_ref() == lease {
            return;
        }
        match (old.map(|old| old.address), lease) {
            (old, Some(new)) if old != Some(new.address) => {
                tracing::info!("{name}: leased {} from {}", new.address, new.server)
            }
            (Some(old), None) => tracing::warn!("{name}: the lease on {old} has ended"),
            _ => {}
        }
        self.leases.send_replace(lease.cloned());
        self.waker.wake();
    }

    /// Binding or closing a packet socket sleeps in the kernel, so both happen off machined's one thread.
    async fn send(&mut self, request: &Request) -> Result<()> {
        let index = self.link.index;
        let sockets = match self.sockets.take() {
            Some(sockets) => sockets,
            None => spawn_blocking(move || Sockets::open(index)).await??,
        };
        self.sockets.insert(sockets).send(request, &self.identity)
    }

    fn close_sockets(&mut self) {
        if let Some(sockets) = self.sockets.take() {
            spawn_blocking(move || drop(sockets));
        }
    }

    /// The client's next retry starts over with fresh sockets.
    fn report(&mut self, error: &anyhow::Error) {
        tracing::warn!("{}: DHCP: {error:#}", self.link.name);
        self.close_sockets();
    }
}
