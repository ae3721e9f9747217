//! DHCPv4.

mod client;
mod frame;
mod message;
mod socket;
#[cfg(test)]
mod tests;

use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;

pub use message::Lease;

use super::session::{Identity, Protocol};
use super::since_boot;
use client::Client;
use socket::Sockets;

pub struct Dhcp4 {
    link: u32,
    client: Client,
    sockets: Option<Sockets>,
}

impl Protocol for Dhcp4 {
    const NAME: &'static str = "DHCP";
    type Lease = Lease;

    fn new(link: u32, identity: &Identity, lease: Option<Lease>) -> Self {
        Self { link, client: Client::new(identity.mac, lease, fastrand::Rng::new()), sockets: None }
    }

    fn lease(&self) -> Option<&Lease> {
        self.client.lease()
    }

    fn address(lease: &Lease) -> String {
        format!("{} from {}", lease.address, lease.server)
    }

    fn set_carrier(&mut self, carrier: bool, now: Duration) {
        self.client.set_carrier(carrier, now);
    }

    fn deadline(&self) -> Option<Duration> {
        self.client.deadline()
    }

    /// Binding or closing a packet socket sleeps in the kernel, so both happen off machined's one thread.
    async fn act(&mut self, identity: &Identity) -> Result<()> {
        let (request, link) = (self.client.poll(since_boot()), self.link);
        if !self.client.awaits_reply() {
            self.close();
        }
        let Some(request) = request else { return Ok(()) };
        let sockets = match self.sockets.take() {
            Some(sockets) => sockets,
            None => spawn_blocking(move || Sockets::open(link)).await??,
        };
        self.sockets.insert(sockets).send(&request, identity)
    }

    async fn receive(&mut self) -> Result<()> {
        let Some(sockets) = &self.sockets else { return pending().await };
        sockets.receive().await.map(|payload| self.client.receive(&payload, since_boot()))
    }

    fn close(&mut self) {
        if let Some(sockets) = self.sockets.take() {
            spawn_blocking(move || drop(sockets));
        }
    }
}
