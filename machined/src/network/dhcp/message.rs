//! DHCP messages, to and from bytes. Nothing that a server sends passes here unchecked.

use std::net::Ipv4Addr;
use std::time::Duration;

use corten_config::{ClientId, Mac};
use dhcproto::Encodable;
use dhcproto::error::EncodeResult;
use dhcproto::v4::borrowed::{self, DhcpOptionIterator};
use dhcproto::v4::{DhcpOption, DhcpOptions, HType, Message, MessageType, Opcode, OptionCode};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::network::dns_name::DnsName;
use crate::network::session::{Identity, SHORTEST_LEASE_SECONDS};

const REQUESTED_OPTIONS: [OptionCode; 12] = [
    OptionCode::SubnetMask,
    // RFC 3442 wants this one ahead of the router.
    OptionCode::ClasslessStaticRoute,
    OptionCode::Router,
    OptionCode::DomainNameServer,
    OptionCode::Hostname,
    OptionCode::DomainName,
    OptionCode::InterfaceMtu,
    OptionCode::DomainSearch,
    OptionCode::NtpServers,
    OptionCode::AddressLeaseTime,
    OptionCode::Renewal,
    OptionCode::Rebinding,
];
const PROTOCOL_OPTIONS: [OptionCode; 3] =
    [OptionCode::MessageType, OptionCode::ServerIdentifier, OptionCode::OptionOverload];

/// Some relays drop anything shorter than a BOOTP message.
const SHORTEST_MESSAGE: usize = 300;
const LONGEST_REPLY: u16 = 1500;
const SMALLEST_MTU: u16 = 576;

/// What a client can ask, with the fields that table 4 of RFC 2131 gives each case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Discover,
    Select { address: Ipv4Addr, server: Ipv4Addr },
    Recheck { address: Ipv4Addr },
    Renew { address: Ipv4Addr, server: Ipv4Addr },
    Rebind { address: Ipv4Addr },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub question: Question,
    pub xid: u32,
    pub seconds: u16,
}

impl Request {
    /// The address that the client already uses, which is also the packet's source.
    pub fn client_address(&self) -> Ipv4Addr {
        match self.question {
            Question::Renew { address, .. } | Question::Rebind { address } => address,
            _ => Ipv4Addr::UNSPECIFIED,
        }
    }

    pub fn encode(&self, identity: &Identity) -> EncodeResult<Vec<u8>> {
        let none = Ipv4Addr::UNSPECIFIED;
        let mut message = Message::new_with_id(self.xid, self.client_address(), none, none, none, &identity.mac);
        message.set_secs(self.seconds);
        let kind = if self.question == Question::Discover { MessageType::Discover } else { MessageType::Request };
        let options = message.opts_mut();
        options.insert(DhcpOption::MessageType(kind));
        options.insert(DhcpOption::ParameterRequestList(REQUESTED_OPTIONS.to_vec()));
        options.insert(DhcpOption::MaxMessageSize(LONGEST_REPLY));
        if let Question::Select { address, .. } | Question::Recheck { address } = self.question {
            options.insert(DhcpOption::RequestedIpAddress(address));
        }
        if let Question::Select { server, .. } = self.question {
            options.insert(DhcpOption::ServerIdentifier(server));
        }
        let client_id = match &identity.client_id {
            ClientId::None => None,
            ClientId::Mac => Some([&[HType::Eth.into()][..], &identity.mac].concat()),
            // RFC 4361
            ClientId::Duid(duid) => Some([&[u8::MAX][..], &identity.association(), duid].concat()),
        };
        if let Some(client_id) = client_id {
            options.insert(DhcpOption::ClientIdentifier(client_id));
        }
        if let Some(hostname) = &identity.hostname {
            options.insert(DhcpOption::Hostname(hostname.clone()));
        }
        let mut bytes = message.to_vec()?;
        bytes.resize(bytes.len().max(SHORTEST_MESSAGE), 0);
        Ok(bytes)
    }
}

/// What a server granted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub address: Ipv4Net,
    pub server: Ipv4Addr,
    /// Destinations and their gateways. One without a gateway is on the link.
    pub routes: Vec<(Ipv4Net, Option<Ipv4Addr>)>,
    pub dns_servers: Vec<Ipv4Addr>,
    pub search_domains: Vec<DnsName>,
    pub time_servers: Vec<Ipv4Addr>,
    pub hostname: Option<DnsName>,
    pub mtu: Option<u32>,
    /// Seconds after boot, like the next two.
    pub renew_at: u64,
    pub rebind_at: u64,
    pub expires_at: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Offer { address: Ipv4Addr, server: Ipv4Addr },
    Ack(Lease),
    Nak { server: Option<Ipv4Addr> },
}

/// The data of the option named by an identifier that `OptionCode` and `DhcpOption` share.
macro_rules! option {
    ($options:expr, $name:ident) => {
        match $options.get(OptionCode::$name) {
            Some(DhcpOption::$name(value)) => Some(value),
            _ => None,
        }
    };
}

impl Reply {
    /// `None` for anything but a usable answer to this client's transaction. A lease counts from `asked_at`.
    pub fn decode(bytes: &[u8], mac: Mac, xid: u32, asked_at: Duration) -> Option<Self> {
        let message = borrowed::Message::new(bytes).ok()?;
        // `chaddr` slices by the length that the packet claims, so that is checked first.
        let is_for_us = usize::from(message.hlen()) == mac.len() && message.chaddr() == mac && message.xid() == xid;
        if message.opcode() != Opcode::BootReply || !is_for_us {
            return None;
        }
        let options = options(&message, bytes);
        let server = option!(options, ServerIdentifier).copied().filter(is_unicast);
        let address = Some(message.yiaddr()).filter(is_unicast);
        match options.msg_type()? {
            MessageType::Offer => Some(Self::Offer { address: address?, server: server? }),
            MessageType::Ack => lease(address?, server?, &options, asked_at).map(Self::Ack),
            MessageType::Nak => Some(Self::Nak { server }),
            _ => None,
        }
    }
}

/// Decodes only the options that we use, one by one. The codec's whole-message decoder gives up at
/// the first bad option, and overflows on the lengths of some that we never ask for.
fn options(message: &borrowed::Message<'_>, bytes: &[u8]) -> DhcpOptions {
    let known = |field: DhcpOptionIterator<'_>| -> Vec<DhcpOption> {
        field
            .filter(|option| REQUESTED_OPTIONS.contains(&option.code()) || PROTOCOL_OPTIONS.contains(&option.code()))
            .filter_map(|option| option.into_option().ok())
            .collect()
    };
    let mut options: DhcpOptions = known(message.opts()).into_iter().collect();
    // Options that did not fit continue in the `file` and `sname` fields.
    let overload = option!(options, OptionOverload).copied().unwrap_or(0);
    for (bit, field) in [(1, 108..236), (2, 44..108)] {
        if overload & bit != 0 {
            for option in known(DhcpOptionIterator::new(&bytes[field])) {
                options.insert(option);
            }
        }
    }
    options
}

fn lease(address: Ipv4Addr, server: Ipv4Addr, options: &DhcpOptions, asked_at: Duration) -> Option<Lease> {
    let address = subnet(address, option!(options, SubnetMask).copied())?;
    let seconds = u64::from(*option!(options, AddressLeaseTime).filter(|time| **time >= SHORTEST_LEASE_SECONDS)?);
    let timer =
        |given: Option<&u32>, limit: u64| given.map(|time| u64::from(*time)).filter(|time| (2..limit).contains(time));
    let rebind = timer(option!(options, Rebinding), seconds).unwrap_or(seconds * 7 / 8);
    let renew = timer(option!(options, Renewal), rebind).unwrap_or(rebind.min(seconds / 2));

    // Some servers end text with a NUL, and some list several domains in option 15.
    let words = |text: Option<&String>| text.map_or("", |text| text.trim_end_matches('\0')).to_owned();
    let domains: Vec<_> = words(option!(options, DomainName)).split(' ').filter_map(DnsName::parse).collect();
    let hostname = DnsName::parse(&words(option!(options, Hostname))).filter(|name| name.split().0 != "localhost");
    let hostname = hostname.map(|name| match (name.split().1, domains.first()) {
        (None, Some(domain)) => DnsName::parse(&format!("{name}.{domain}")).unwrap_or(name),
        _ => name,
    });
    let searched = option!(options, DomainSearch).into_iter().flatten();
    let searched: Vec<_> = searched.filter_map(|name| DnsName::parse(&name.to_ascii())).collect();

    Some(Lease {
        address,
        server,
        routes: routes(address.addr(), options),
        dns_servers: option!(options, DomainNameServer).into_iter().flatten().copied().filter(is_unicast).collect(),
        search_domains: if searched.is_empty() { domains } else { searched },
        time_servers: option!(options, NtpServers).into_iter().flatten().copied().filter(is_unicast).collect(),
        hostname,
        mtu: option!(options, InterfaceMtu).filter(|mtu| **mtu >= SMALLEST_MTU).map(|mtu| u32::from(*mtu)),
        renew_at: asked_at.as_secs() + renew,
        rebind_at: asked_at.as_secs() + rebind,
        expires_at: asked_at.as_secs() + seconds,
    })
}

fn subnet(address: Ipv4Addr, mask: Option<Ipv4Addr>) -> Option<Ipv4Net> {
    let class_mask = match address.octets()[0] {
        ..128 => Ipv4Addr::new(255, 0, 0, 0),
        128..192 => Ipv4Addr::new(255, 255, 0, 0),
        192.. => Ipv4Addr::new(255, 255, 255, 0),
    };
    let subnet = Ipv4Net::with_netmask(address, mask.unwrap_or(class_mask)).ok()?;
    let is_reserved = subnet.prefix_len() < 31 && (address == subnet.network() || address == subnet.broadcast());
    (subnet.prefix_len() > 0 && !is_reserved).then_some(subnet)
}

/// Classless routes replace the router option (RFC 3442).
fn routes(address: Ipv4Addr, options: &DhcpOptions) -> Vec<(Ipv4Net, Option<Ipv4Addr>)> {
    let classless = option!(options, ClasslessStaticRoute).filter(|routes| !routes.is_empty()).cloned();
    let router = option!(options, Router).into_iter().flatten().copied().find(is_unicast);
    let routes = classless.unwrap_or_else(|| router.map(|router| (Ipv4Net::default(), router)).into_iter().collect());
    routes
        .into_iter()
        .filter(|(_, gateway)| gateway.is_unspecified() || is_unicast(gateway))
        .map(|(to, gateway)| (to.trunc(), Some(gateway).filter(|via| !via.is_unspecified() && *via != address)))
        .collect()
}

fn is_unicast(address: &Ipv4Addr) -> bool {
    !(address.octets()[0] == 0 || address.is_loopback() || address.is_multicast() || address.is_broadcast())
}
