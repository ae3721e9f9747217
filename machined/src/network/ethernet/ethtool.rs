//! The kernel's ethtool interface, with the numbers of `linux/ethtool_netlink.h`.
//! The `ethtool` crate cannot set rings or features.

use std::io;

use anyhow::{Context, Result};
use corten_config::EthernetSettings;
use futures_util::StreamExt;
use genetlink::GenetlinkHandle;
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use rtnetlink::packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_REQUEST,
};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload, NlasIterator, ParseableParametrized};

const HEADER: u16 = 1;
const HEADER_LINK: u16 = 1;
const HEADER_FLAGS: u16 = 3;
const COMPACT_BITSETS: u32 = 1;
const OMIT_REPLY: u32 = 2;
const BITSET_NO_MASK: u16 = 1;
const BITSET_SIZE: u16 = 2;
const BITSET_BITS: u16 = 3;
const BITSET_VALUE: u16 = 4;
const BIT: u16 = 1;
const BIT_NAME: u16 = 2;
const BIT_IS_SET: u16 = 3;
const FEATURES_KNOWN: u16 = 2;
const FEATURES_WANTED: u16 = 3;
const FEATURES_ACTIVE: u16 = 4;
const WAKE_MODES: u16 = 2;

#[derive(Clone, Copy)]
enum Encoding {
    Number,
    /// One byte, which is this for "off" and one more for "on".
    Flag(u8),
}

const RINGS: &[(&str, u16, Encoding)] = &[
    ("rings.rx", 6, Encoding::Number),
    ("rings.rx-mini", 7, Encoding::Number),
    ("rings.rx-jumbo", 8, Encoding::Number),
    ("rings.tx", 9, Encoding::Number),
    ("rings.rx-buf-len", 10, Encoding::Number),
    ("rings.tcp-data-split", 11, Encoding::Flag(1)),
    ("rings.cqe-size", 12, Encoding::Number),
    ("rings.tx-push", 13, Encoding::Flag(0)),
    ("rings.rx-push", 14, Encoding::Flag(0)),
    ("rings.tx-push-buf-len", 15, Encoding::Number),
];
const CHANNELS: &[(&str, u16, Encoding)] = &[
    ("channels.rx", 6, Encoding::Number),
    ("channels.tx", 7, Encoding::Number),
    ("channels.other", 8, Encoding::Number),
    ("channels.combined", 9, Encoding::Number),
];

/// Settings that one message carries. The number is the command that reads them, and the next one writes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    WakeOnLan = 9,
    Features = 11,
    Rings = 15,
    Channels = 17,
}

impl Group {
    pub const ALL: [Self; 4] = [Self::Rings, Self::Channels, Self::Features, Self::WakeOnLan];

    /// What its settings' keys start with.
    pub fn key(self) -> &'static str {
        match self {
            Self::WakeOnLan => "wakeOnLan",
            Self::Features => "features",
            Self::Rings => "rings",
            Self::Channels => "channels",
        }
    }

    fn table(self) -> &'static [(&'static str, u16, Encoding)] {
        if self == Self::Rings { RINGS } else { CHANNELS }
    }

    fn decode(self, reply: &[u8]) -> EthernetSettings {
        let number = |bytes: &[u8]| bytes.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes));
        match self {
            Self::WakeOnLan => {
                let modes = find(reply, WAKE_MODES).and_then(|bitset| number(find(bitset, BITSET_VALUE)?));
                modes.map(|modes| (self.key().to_owned(), modes)).into_iter().collect()
            }
            Self::Features => {
                let names = |kind, value| {
                    let bits = find(reply, kind).and_then(|bitset| find(bitset, BITSET_BITS)).unwrap_or_default();
                    let names = attributes(bits)
                        .filter_map(|(_, bit)| str::from_utf8(find(bit, BIT_NAME)?.strip_suffix(&[0])?).ok());
                    names.filter(|name| !name.is_empty()).map(move |name| (format!("features.{name}"), value))
                };
                names(FEATURES_KNOWN, 0).chain(names(FEATURES_ACTIVE, 1)).collect()
            }
            Self::Rings | Self::Channels => {
                let read = |&(key, kind, encoding): &(&str, u16, Encoding)| {
                    let value = match (encoding, find(reply, kind)?) {
                        (Encoding::Number, bytes) => number(bytes)?,
                        (Encoding::Flag(off), bytes) => u32::from(*bytes.first()? > off),
                    };
                    Some((key.to_owned(), value))
                };
                self.table().iter().filter_map(read).collect()
            }
        }
    }

    /// Empty if none of `settings` is in this group.
    fn encode(self, settings: &EthernetSettings) -> Vec<u8> {
        let parts: Vec<_> = match self {
            Self::WakeOnLan => Vec::from_iter(settings.get(self.key()).map(|modes| {
                let size = attribute(BITSET_SIZE, &u8::BITS.to_ne_bytes());
                nested(
                    WAKE_MODES,
                    &[attribute(BITSET_NO_MASK, &[]), size, attribute(BITSET_VALUE, &modes.to_ne_bytes())],
                )
            })),
            Self::Features => {
                let bit = |(key, value): (&String, &u32)| {
                    let name = attribute(BIT_NAME, format!("{}\0", key.strip_prefix("features.")?).as_bytes());
                    Some(nested(BIT, &[name, if *value == 0 { Vec::new() } else { attribute(BIT_IS_SET, &[]) }]))
                };
                let bits: Vec<_> = settings.iter().filter_map(bit).collect();
                Vec::from_iter((!bits.is_empty()).then(|| nested(FEATURES_WANTED, &[nested(BITSET_BITS, &bits)])))
            }
            Self::Rings | Self::Channels => {
                let write = |&(key, kind, encoding): &(&str, u16, Encoding)| {
                    settings.get(key).map(|value| match encoding {
                        Encoding::Number => attribute(kind, &value.to_ne_bytes()),
                        Encoding::Flag(off) => attribute(kind, &[off + u8::from(*value != 0)]),
                    })
                };
                self.table().iter().filter_map(write).collect()
            }
        };
        parts.concat()
    }
}

pub struct Ethtool(GenetlinkHandle);

impl Ethtool {
    pub fn connect() -> Result<Self> {
        let (connection, handle, _) = genetlink::new_connection().context("opening a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Every setting that the driver has.
    pub async fn read(&mut self, link: u32) -> Result<EthernetSettings> {
        let mut settings = EthernetSettings::new();
        for group in Group::ALL {
            // Only the long form of a bitset names its bits.
            let flags = if group == Group::Features { 0 } else { COMPACT_BITSETS };
            match self.request(Message { command: group as u8, attributes: header(link, flags) }, 0).await {
                Ok(reply) => settings.extend(group.decode(&reply)),
                Err(error) if error.raw_os_error() == Some(nix::libc::EOPNOTSUPP) => {}
                Err(error) => return Err(error).with_context(|| format!("reading {}", group.key())),
            }
        }
        Ok(settings)
    }

    /// Writes those of `settings` that are in the group.
    pub async fn write(&mut self, link: u32, group: Group, settings: &EthernetSettings) -> io::Result<()> {
        let body = group.encode(settings);
        if body.is_empty() {
            return Ok(());
        }
        let message = Message { command: group as u8 + 1, attributes: [header(link, OMIT_REPLY), body].concat() };
        self.request(message, NLM_F_ACK).await.map(drop)
    }

    async fn request(&mut self, message: Message, flags: u16) -> io::Result<Vec<u8>> {
        let mut request = NetlinkMessage::from(GenlMessage::from_payload(message));
        request.header.flags = NLM_F_REQUEST | flags;
        let reply = self.0.request(request).await.map_err(io::Error::other)?.next().await;
        match reply.transpose().map_err(io::Error::other)?.map(|reply| reply.payload) {
            Some(NetlinkPayload::InnerMessage(reply)) => Ok(reply.payload.attributes),
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(Vec::new()),
        }
    }
}

fn header(link: u32, flags: u32) -> Vec<u8> {
    nested(HEADER, &[attribute(HEADER_LINK, &link.to_ne_bytes()), attribute(HEADER_FLAGS, &flags.to_ne_bytes())])
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &parts.concat())
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).map(|attribute| {
        let (kind, end) = (attribute.kind(), usize::from(attribute.length()));
        (kind, &attribute.into_inner()[NLA_HEADER_SIZE..end])
    })
}

fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

#[derive(Debug)]
struct Message {
    command: u8,
    attributes: Vec<u8>,
}

impl GenlFamily for Message {
    fn family_name() -> &'static str {
        "ethtool"
    }

    fn command(&self) -> u8 {
        self.command
    }

    fn version(&self) -> u8 {
        1
    }
}

impl Emitable for Message {
    fn buffer_len(&self) -> usize {
        self.attributes.len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        buffer[..self.attributes.len()].copy_from_slice(&self.attributes);
    }
}

impl ParseableParametrized<[u8], GenlHeader> for Message {
    fn parse_with_param(bytes: &[u8], header: GenlHeader) -> Result<Self, DecodeError> {
        Ok(Self { command: header.cmd, attributes: bytes.to_vec() })
    }
}
