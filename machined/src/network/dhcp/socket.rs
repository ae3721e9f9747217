//! The sockets of one DHCP exchange. They are closed in between, so they cost other traffic nothing.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::net::UdpSocket;

use super::frame::{self, CLIENT_PORT, ETHERTYPE_IPV4, SERVER_PORT, UDP};
use super::message::{Question, Request};
use crate::network::session::Identity;

/// Room for the longest reply that we allow, and for its headers.
const FRAME_BUFFER: usize = 2048;

/// Classic BPF for "UDP to the client port".
const FILTER: [SockFilter; 7] = [
    SockFilter::new(0x30, 0, 0, 23),                 // load the IP protocol
    SockFilter::new(0x15, 0, 4, UDP as u32),         // drop unless UDP
    SockFilter::new(0xb1, 0, 0, 14),                 // find the IP header's length
    SockFilter::new(0x48, 0, 0, 16),                 // load the destination port
    SockFilter::new(0x15, 0, 1, CLIENT_PORT as u32), // drop unless ours
    SockFilter::new(0x06, 0, 0, u32::MAX),           // accept
    SockFilter::new(0x06, 0, 0, 0),                  // drop
];

pub struct Sockets {
    link: u32,
    /// Takes every reply. It sits below IP, where reverse-path filtering would drop a server we have no route to.
    /// It is a packet socket: `UdpSocket` is only tokio's safe wrapper for sending and receiving datagrams.
    packet: UdpSocket,
    /// Sends renewals. It stays open so that the kernel does not answer the reply with "port unreachable".
    unicast: Option<Socket>,
}

impl Sockets {
    pub fn open(link: u32) -> Result<Self> {
        let address = nix::ifaddrs::getifaddrs()?
            .filter_map(|interface| interface.address?.as_link_addr().copied())
            .find(|address| u32::try_from(address.ifindex()) == Ok(link))
            .context("the link is gone")?;
        let protocol = i32::from(ETHERTYPE_IPV4.to_be()).into();
        let packet = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
        packet.attach_filter(&FILTER)?;
        nix::sys::socket::bind(packet.as_raw_fd(), &address)?;
        Ok(Self { link, packet: UdpSocket::from_std(packet.into())?, unicast: None })
    }

    pub fn send(&mut self, request: &Request, identity: &Identity) -> Result<()> {
        let payload = request.encode(identity)?;
        if let Question::Renew { address, server } = request.question {
            let socket = self.unicast.insert(unicast_socket(self.link, address)?);
            socket.send_to(&payload, &SocketAddrV4::new(server, SERVER_PORT).into())?;
        } else {
            let frame = frame::broadcast(identity.mac, request.client_address(), &payload);
            SockRef::from(&self.packet).send(&frame.context("the request is too long")?)?;
        }
        Ok(())
    }

    /// The next UDP payload. Cancel safe.
    pub async fn receive(&self) -> Result<Vec<u8>> {
        let mut buffer = vec![0; FRAME_BUFFER];
        loop {
            let length = self.packet.recv(&mut buffer).await?;
            if let Some(payload) = frame::payload(&buffer[..length]) {
                return Ok(payload.to_vec());
            }
        }
    }
}

fn unicast_socket(link: u32, address: Ipv4Addr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind_device_by_index_v4(NonZeroU32::new(link))?;
    socket.bind(&SocketAddrV4::new(address, CLIENT_PORT).into())?;
    Ok(socket)
}
