//! DHCPv6 messages (RFC 8415), to and from bytes. `dhcproto` is not used: short options overflow its arithmetic.

use std::net::Ipv6Addr;
use std::time::Duration;

use corten_config::ClientId;
use serde::{Deserialize, Serialize};

use crate::network::dns_name::DnsName;
use crate::network::session::{Identity, SHORTEST_LEASE_SECONDS};

pub const ADVERTISE: u8 = 2;
pub const REPLY: u8 = 7;

pub const CLIENT_ID: u16 = 1;
pub const SERVER_ID: u16 = 2;
pub const ASSOCIATION: u16 = 3;
pub const ADDRESS: u16 = 5;
const REQUESTED: u16 = 6;
const ELAPSED: u16 = 8;
pub const STATUS: u16 = 13;
const DNS_SERVERS: u16 = 23;
const SEARCH_LIST: u16 = 24;
const SNTP_SERVERS: u16 = 31;
const FQDN: u16 = 39;
const NTP_SERVER: u16 = 56;
const NTP_SERVER_ADDRESS: u16 = 1;

pub const NO_BINDING: u16 = 3;
pub const NOT_ON_LINK: u16 = 4;
/// A DUID of the kind "link-layer address", for Ethernet.
const DUID_FROM_MAC: [u8; 4] = [0, 3, 0, 1];
/// Asks the server to put the name into DNS.
const SERVER_UPDATES_DNS: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Question {
    Solicit,
    Request { address: Ipv6Addr, server: Vec<u8> },
    Confirm { address: Ipv6Addr },
    Renew { address: Ipv6Addr, server: Vec<u8> },
    Rebind { address: Ipv6Addr },
}

impl Question {
    pub fn address(&self) -> Option<Ipv6Addr> {
        match *self {
            Self::Solicit => None,
            Self::Request { address, .. }
            | Self::Confirm { address }
            | Self::Renew { address, .. }
            | Self::Rebind { address } => Some(address),
        }
    }

    pub fn server(&self) -> Option<&[u8]> {
        match self {
            Self::Request { server, .. } | Self::Renew { server, .. } => Some(server),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub question: Question,
    pub xid: [u8; 3],
    pub elapsed: Duration,
}

impl Request {
    pub fn encode(&self, identity: &Identity) -> Vec<u8> {
        let kind = match self.question {
            Question::Solicit => 1,
            Question::Request { .. } => 3,
            Question::Confirm { .. } => 4,
            Question::Renew { .. } => 5,
            Question::Rebind { .. } => 6,
        };
        // A client leaves the timers and lifetimes at 0.
        let address =
            self.question.address().map(|address| option(ADDRESS, &[&address.octets()[..], &[0; 8]].concat()));
        let hundredths = u16::try_from(self.elapsed.as_millis() / 10).unwrap_or(u16::MAX);
        let mut parts = vec![
            [&[kind][..], &self.xid].concat(),
            option(CLIENT_ID, &duid(identity)),
            self.question.server().map(|server| option(SERVER_ID, server)).unwrap_or_default(),
            option(ASSOCIATION, &[&identity.association()[..], &[0; 8], &address.unwrap_or_default()].concat()),
            option(ELAPSED, &hundredths.to_be_bytes()),
        ];
        if !matches!(self.question, Question::Confirm { .. }) {
            let wanted = [DNS_SERVERS, SEARCH_LIST, SNTP_SERVERS, FQDN, NTP_SERVER];
            parts.push(option(REQUESTED, wanted.map(u16::to_be_bytes).as_flattened()));
            // With no name in it, this option asks for one (RFC 4704).
            let label = identity
                .hostname
                .as_ref()
                .and_then(|name| Some([&[u8::try_from(name.len()).ok()?][..], name.as_bytes()].concat()));
            parts.push(option(FQDN, &[vec![SERVER_UPDATES_DNS], label.unwrap_or_default()].concat()));
        }
        parts.concat()
    }
}

/// One from the hardware address needs no storage, and so is the same in maintenance mode and after a reset.
pub fn duid(identity: &Identity) -> Vec<u8> {
    match &identity.client_id {
        ClientId::Duid(duid) => duid.clone(),
        ClientId::Mac | ClientId::None => [&DUID_FROM_MAC[..], &identity.mac].concat(),
    }
}

pub fn option(code: u16, data: &[u8]) -> Vec<u8> {
    [&code.to_be_bytes()[..], &u16::try_from(data.len()).unwrap_or(u16::MAX).to_be_bytes(), data].concat()
}

/// What a server granted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease6 {
    pub address: Ipv6Addr,
    /// Its DUID.
    #[serde(with = "hex")]
    pub server: Vec<u8>,
    pub dns_servers: Vec<Ipv6Addr>,
    pub search_domains: Vec<DnsName>,
    pub time_servers: Vec<Ipv6Addr>,
    pub hostname: Option<DnsName>,
    /// Seconds after boot, like the next two.
    pub renew_at: u64,
    pub rebind_at: u64,
    pub expires_at: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    pub kind: u8,
    pub server: Vec<u8>,
    /// Of the message, or else of our association. 0 is success.
    pub status: u16,
    pub lease: Option<Lease6>,
    /// The address that was asked about is given a lifetime of 0.
    pub withdrawn: bool,
}

impl Reply {
    /// `None` for anything but a well-formed answer to this request. A lease counts from `asked_at`.
    pub fn decode(
        bytes: &[u8],
        identity: &Identity,
        xid: [u8; 3],
        held: Option<Ipv6Addr>,
        asked_at: Duration,
    ) -> Option<Self> {
        let (&[kind, ref answered @ ..], rest) = bytes.split_first_chunk::<4>()?;
        let all = Options::parse(rest)?;
        let server = all.get(SERVER_ID).filter(|duid| (3..=130).contains(&duid.len()))?.to_vec();
        if *answered != xid || all.get(CLIENT_ID)? != duid(identity) {
            return None;
        }
        let ours = all.each(ASSOCIATION).find_map(|data| data.strip_prefix(&identity.association()));
        let (timers, inner) = ours.unwrap_or(&[0; 8]).split_first_chunk::<8>()?;
        let inner = Options::parse(inner)?;
        let status = Some(all.status()?).filter(|status| *status != 0).or(inner.status())?;

        let granted: Vec<_> = inner.each(ADDRESS).filter_map(granted_address).collect();
        let withdrawn = granted.iter().any(|&(address, _, valid)| Some(address) == held && valid == 0);
        // The address in use stays for as long as the server prefers it.
        let usable = granted.iter().filter(|(.., valid)| *valid >= SHORTEST_LEASE_SECONDS);
        let best = usable.min_by_key(|(address, preferred, _)| (*preferred == 0, Some(*address) != held));
        let [renew, rebind] = pair(*timers);
        let lease =
            best.filter(|_| status == 0 && (rebind == 0 || renew <= rebind)).map(|&(address, preferred, valid)| {
                let life = u64::from(if preferred >= SHORTEST_LEASE_SECONDS { preferred } else { valid });
                let timer = |given: u32, limit: u64| Some(u64::from(given)).filter(|time| (2..limit).contains(time));
                let rebind = timer(rebind, valid.into()).unwrap_or(life * 4 / 5);
                let renew = timer(renew, rebind).unwrap_or(rebind.min(life / 2));
                let ntp =
                    all.each(NTP_SERVER).filter_map(Options::parse).filter_map(|inner| inner.get(NTP_SERVER_ADDRESS));
                let hostname = all.get(FQDN).and_then(|data| names(data.get(1..)?).pop());
                Lease6 {
                    address,
                    server: server.clone(),
                    dns_servers: all.each(DNS_SERVERS).flat_map(addresses).collect(),
                    search_domains: all.each(SEARCH_LIST).flat_map(names).collect(),
                    time_servers: ntp.chain(all.each(SNTP_SERVERS)).flat_map(addresses).collect(),
                    hostname: hostname.filter(|name| name.split().0 != "localhost"),
                    renew_at: asked_at.as_secs() + renew,
                    rebind_at: asked_at.as_secs() + rebind,
                    expires_at: asked_at.as_secs() + u64::from(valid),
                }
            });
        Some(Self { kind, server, status, lease, withdrawn })
    }
}

pub struct Options<'a>(Vec<(u16, &'a [u8])>);

impl<'a> Options<'a> {
    /// `None` unless the options fill the bytes exactly.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut options = Vec::new();
        while !bytes.is_empty() {
            let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
            let data;
            (data, bytes) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
            options.push((u16::from_be_bytes([a, b]), data));
        }
        Some(Self(options))
    }

    fn each(&self, wanted: u16) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(code, _)| *code == wanted).map(|(_, data)| *data)
    }

    pub fn get(&self, code: u16) -> Option<&'a [u8]> {
        self.each(code).next()
    }

    fn status(&self) -> Option<u16> {
        self.get(STATUS).unwrap_or(&[0, 0]).first_chunk().copied().map(u16::from_be_bytes)
    }
}

fn pair([a, b, c, d, second @ ..]: [u8; 8]) -> [u32; 2] {
    [[a, b, c, d], second].map(u32::from_be_bytes)
}

/// With its preferred and its valid lifetime.
fn granted_address(data: &[u8]) -> Option<(Ipv6Addr, u32, u32)> {
    let (address, rest) = data.split_at_checked(16)?;
    let [preferred, valid] = pair(*rest.first_chunk()?);
    Some((addresses(address).next().filter(|_| preferred <= valid)?, preferred, valid))
}

/// A link-local one is left out too: without its link it means nothing.
fn addresses(data: &[u8]) -> impl Iterator<Item = Ipv6Addr> {
    data.as_chunks::<16>().0.iter().map(|octets| Ipv6Addr::from(*octets)).filter(|address| {
        !(address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || address.is_unicast_link_local())
            && address.to_ipv4_mapped().is_none()
    })
}

/// DHCPv6 never compresses names, and the last may lack its final 0.
fn names(mut data: &[u8]) -> Vec<DnsName> {
    let (mut names, mut labels) = (Vec::new(), Vec::new());
    while let Some((label, rest)) =
        data.split_first().and_then(|(length, rest)| rest.split_at_checked((*length).into()))
    {
        labels.extend((!label.is_empty()).then(|| String::from_utf8_lossy(label)));
        if label.is_empty() || rest.is_empty() {
            names.extend(DnsName::parse(&std::mem::take(&mut labels).join(".")));
        }
        data = rest;
    }
    names
}
