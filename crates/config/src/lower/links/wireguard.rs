//! A WireGuard link's keys and peers. No message here repeats a key.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use corten_pki::Secret;
use jiff::SignedDuration;

use crate::cursor::Cursor;
use crate::lower::values::prefix;
use crate::{VirtualLink, Wireguard, WireguardPeer};

pub(super) fn wireguard(cursor: &Cursor) -> Option<VirtualLink> {
    let private_key = key(cursor.get("privateKey").required()).map(|mut key| {
        // The kernel stores it clamped, as RFC 7748 says.
        key[0] &= 0xf8;
        key[31] = key[31] & 0x7f | 0x40;
        Secret::new(BASE64_STANDARD.encode(key))
    });
    // The kernel gives a range to the last peer that claims it.
    let (mut peers, mut keys, mut ranges) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for item in cursor.get("peers").items().iter().rev() {
        let Some(mut peer) = peer(item) else { continue };
        if !keys.insert(peer.public_key.clone()) {
            item.get("publicKey").error("a later peer has the same key; keep one");
        }
        peer.allowed_ips.retain(|range| {
            let is_free = ranges.insert(*range);
            if !is_free {
                item.get("allowedIPs").warn(format_args!("{range} goes to a later peer, which has it too"));
            }
            is_free
        });
        peers.push(peer);
    }
    peers.reverse();
    let listen_port = cursor.get("listenPort").nonzero(0..=65535);
    let firewall_mark = cursor.get("firewallMark").integer(0..=u32::MAX.into()).unwrap_or(0);
    Some(VirtualLink::Wireguard(Wireguard { private_key: private_key?, listen_port, firewall_mark, peers }))
}

fn peer(cursor: &Cursor) -> Option<WireguardPeer> {
    Some(WireguardPeer {
        preshared_key: key(&cursor.get("presharedKey"))
            .filter(|key| *key != [0; 32])
            .map(|key| Secret::new(BASE64_STANDARD.encode(key))),
        endpoint: cursor.get("endpoint").parse_with(endpoint),
        keepalive_seconds: cursor.get("persistentKeepaliveInterval").parse_with(keepalive).unwrap_or(0),
        allowed_ips: cursor.get("allowedIPs").list(prefix).iter().map(|range| range.trunc()).collect(),
        public_key: BASE64_STANDARD.encode(key(cursor.get("publicKey").required())?),
    })
}

fn key(cursor: &Cursor) -> Option<[u8; 32]> {
    cursor.parse_with(|text| {
        let key = BASE64_STANDARD.decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        key.ok_or("expected a WireGuard key: 32 bytes in base64, as `wg genkey` prints")
    })
}

fn endpoint(text: &str) -> Result<(String, u16), &'static str> {
    let named = || {
        let (host, port) = text.rsplit_once(':').filter(|(host, _)| corten_pki::is_dns_name(host))?;
        Some((host.to_owned(), port.parse().ok()?))
    };
    let endpoint =
        text.parse::<SocketAddr>().ok().map(|address| (address.ip().to_string(), address.port())).or_else(named);
    endpoint
        .filter(|(_, port)| *port != 0)
        .ok_or("expected a host and a port, such as vpn.example:51820 or [fd00::1]:51820")
}

fn keepalive(text: &str) -> Result<u16, &'static str> {
    let interval = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    let seconds = interval.filter(|interval| interval.is_zero() || interval.as_secs() > 0);
    seconds
        .and_then(|interval| interval.as_secs().try_into().ok())
        .ok_or("expected a duration from 1s to 18h, such as 25s")
}
