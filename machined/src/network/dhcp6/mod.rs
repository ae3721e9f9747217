//! DHCPv6, for one address per link. Routes and the subnet come from router advertisements.

mod client;
mod message;
#[cfg(test)]
mod tests;

use std::future::pending;
use std::io::{self, ErrorKind};
use std::net::{Ipv6Addr, SocketAddrV6};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::UdpSocket;

pub use message::Lease6;

use super::session::{Identity, Protocol};
use super::since_boot;
use client::Client;

const CLIENT_PORT: u16 = 546;
const SERVER_PORT: u16 = 547;
const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
const LONGEST_REPLY: usize = 4096;

pub struct Dhcp6 {
    link: u32,
    client: Client,
    socket: Option<UdpSocket>,
}

impl Protocol for Dhcp6 {
    const NAME: &'static str = "DHCPv6";
    type Lease = Lease6;

    fn new(link: u32, identity: &Identity, lease: Option<Lease6>) -> Self {
        Self { link, client: Client::new(identity.clone(), lease, fastrand::Rng::new()), socket: None }
    }

    fn lease(&self) -> Option<&Lease6> {
        self.client.lease()
    }

    fn address(lease: &Lease6) -> String {
        lease.address.to_string()
    }

    fn set_carrier(&mut self, carrier: bool, now: Duration) {
        self.client.set_carrier(carrier, now);
    }

    fn deadline(&self) -> Option<Duration> {
        self.client.deadline()
    }

    async fn act(&mut self, identity: &Identity) -> Result<()> {
        let request = self.client.poll(since_boot());
        if !self.client.awaits_reply() {
            self.close();
        }
        let Some(request) = request else { return Ok(()) };
        let socket = self.socket.take().map_or_else(|| open(self.link), Ok)?;
        let servers = SocketAddrV6::new(ALL_SERVERS, SERVER_PORT, 0, self.link).into();
        match SockRef::from(&*self.socket.insert(socket)).send_to(&request.encode(identity), &servers) {
            // For its first second or two a link has no address to send from. The retry makes up for it.
            Err(error) if !matches!(error.kind(), ErrorKind::AddrNotAvailable | ErrorKind::NetworkUnreachable) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    async fn receive(&mut self) -> Result<()> {
        let Some(socket) = &self.socket else { return pending().await };
        let mut buffer = vec![0; LONGEST_REPLY];
        let length = socket.recv(&mut buffer).await?;
        self.client.receive(&buffer[..length], since_boot());
        Ok(())
    }

    fn close(&mut self) {
        self.socket = None;
    }
}

fn open(link: u32) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV6, Type::DGRAM.nonblocking(), None)?;
    socket.set_only_v6(true)?;
    socket.set_reuse_address(true)?;
    socket.bind_device_by_index_v6(NonZeroU32::new(link))?;
    socket.bind(&SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, CLIENT_PORT, 0, 0).into())?;
    UdpSocket::from_std(socket.into())
}
