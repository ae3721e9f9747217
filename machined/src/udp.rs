//! One question and its answer over UDP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::UdpSocket;

/// Asks from a new port, which the kernel picks at random, and waits for a reply that `accept` takes.
/// The caller sets the deadline.
pub async fn ask<T>(
    server: SocketAddr,
    packet: &[u8],
    largest_reply: usize,
    accept: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(packet).await?;
    let mut reply = vec![0; largest_reply];
    loop {
        let length = socket.recv(&mut reply).await?;
        if let Some(accepted) = accept(&reply[..length]) {
            return Ok(accepted);
        }
    }
}

#[cfg(test)]
pub mod tests {
    /// With a few bytes changed, and perhaps cut short.
    pub fn damaged(packet: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut packet = packet.to_vec();
        for _ in 0..random.usize(1..4) {
            let place = random.usize(..packet.len());
            packet[place] = [0, 0xff, 0xc0, random.u8(..)][random.usize(..4)];
        }
        packet.truncate(random.usize(..packet.len() * 8));
        packet
    }
}
