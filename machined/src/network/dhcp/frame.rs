//! The Ethernet, IPv4 and UDP headers around a DHCP message, for a link that has no address yet.

use std::net::Ipv4Addr;

use corten_config::Mac;

pub const SERVER_PORT: u16 = 67;
pub const CLIENT_PORT: u16 = 68;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const UDP: u8 = 17;
const ETHERNET_HEADER: usize = 14;
const IP_HEADER: u16 = 20;
const UDP_HEADER: u16 = 8;
const TTL: u8 = 64;

/// `None` if the payload does not fit in a datagram.
pub fn broadcast(mac: Mac, source: Ipv4Addr, payload: &[u8]) -> Option<Vec<u8>> {
    let ip_length = u16::try_from(payload.len()).ok()?.checked_add(IP_HEADER + UDP_HEADER)?;
    let udp_length = (ip_length - IP_HEADER).to_be_bytes();
    let addresses = [source.octets(), Ipv4Addr::BROADCAST.octets()].concat();

    let mut ip = [&[0x45, 0][..], &ip_length.to_be_bytes(), &[0, 0, 0, 0, TTL, UDP, 0, 0], &addresses].concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum.to_be_bytes());

    let mut udp = [&CLIENT_PORT.to_be_bytes()[..], &SERVER_PORT.to_be_bytes(), &udp_length, &[0, 0], payload].concat();
    let sum = checksum(&[&addresses[..], &[0, UDP], &udp_length, &udp].concat());
    // Zero would mean that there is no checksum.
    udp[6..8].copy_from_slice(&(if sum == 0 { u16::MAX } else { sum }).to_be_bytes());

    Some([&[0xff; 6][..], &mac, &ETHERTYPE_IPV4.to_be_bytes(), &ip, &udp].concat())
}

/// The payload of a whole UDP datagram to the client port.
///
/// The UDP checksum is not verified: virtual links leave it to an offload that never happens.
pub fn payload(frame: &[u8]) -> Option<&[u8]> {
    let word = |bytes: &[u8], at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let packet = frame.get(ETHERNET_HEADER..)?;
    let packet = packet.get(..usize::from(word(packet, 2)?))?;
    let (ip, udp) = packet.split_at_checked(usize::from(packet.first()? & 0x0f) * 4)?;
    let is_fragment = word(ip, 6)? & 0x3fff != 0;
    let is_sound = ip.len() >= usize::from(IP_HEADER) && ip[0] >> 4 == 4 && ip[9] == UDP && checksum(ip) == 0;
    if !is_sound || is_fragment || word(udp, 2)? != CLIENT_PORT {
        return None;
    }
    udp.get(usize::from(UDP_HEADER)..usize::from(word(udp, 4)?))
}

/// The Internet checksum of RFC 1071.
fn checksum(bytes: &[u8]) -> u16 {
    !bytes.chunks(2).fold(0_u16, |sum, pair| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]));
        sum + u16::from(carry)
    })
}
