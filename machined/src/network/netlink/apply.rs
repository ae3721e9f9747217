//! From planned actions to netlink requests.

use std::io;
use std::net::IpAddr;

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressProtocol};
use rtnetlink::packet_route::link::{InfoData, InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::{Handle, LinkUnspec};

use super::{Netlink, PROTOCOL};
use crate::network::kernel::{Address, Route};
use crate::network::plan::Action;
use crate::network::stack::{Change, Step};

impl Netlink {
    pub async fn apply(&self, action: Action) -> io::Result<()> {
        let (message, flags) = match action {
            Action::SetMtu { link, mtu } => (Message::SetLink(LinkUnspec::new_with_index(link).mtu(mtu).build()), 0),
            Action::SetUp { link, up } => (set_flag(link, LinkFlags::Up, up), 0),
            Action::SetMulticast { link, on } => (set_flag(link, LinkFlags::Multicast, on), 0),
            Action::AddAddress(address, priority) => (new_address(address, priority), NLM_F_CREATE | NLM_F_EXCL),
            Action::SetPriority(address, priority) => (new_address(address, priority), NLM_F_REPLACE),
            Action::RemoveAddress(address) => (Message::DelAddress(address_message(address)), 0),
            // Appending neither replaces nor shadows another program's route with the same destination and metric.
            Action::AddRoute(route) => (Message::NewRoute(route_message(route)), NLM_F_CREATE | NLM_F_APPEND),
            Action::RemoveRoute(route) => (Message::DelRoute(route_message(route)), 0),
        };
        self.request(message, flags).await
    }

    pub async fn take(&self, step: &Step) -> io::Result<()> {
        let mut link = LinkUnspec::new_with_index(step.index).build();
        let info = |kind: &str, options: Option<&InfoData>| {
            let kind = LinkInfo::Kind(InfoKind::Other(kind.to_owned()));
            LinkAttribute::LinkInfo([kind].into_iter().chain(options.cloned().map(LinkInfo::Data)).collect())
        };
        link.attributes = match &step.change {
            Change::Remove => {
                // A VLAN goes with its parent.
                let is_gone = |error: &io::Error| error.raw_os_error() == Some(nix::libc::ENODEV);
                return self
                    .request(Message::DelLink(link), 0)
                    .await
                    .or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) });
            }
            Change::Make { kind, mac, parent, options } => {
                let always = [
                    LinkAttribute::IfName(step.name.clone()),
                    LinkAttribute::Group(PROTOCOL.into()),
                    info(kind, options.as_ref()),
                ];
                let mac = mac.map(|mac| LinkAttribute::Address(mac.into()));
                link.attributes = always.into_iter().chain(mac).chain(parent.map(LinkAttribute::Link)).collect();
                return make(link).await;
            }
            Change::Join(master) => {
                // A bond takes only links that are down, and a bridge's port sheds its SLAAC addresses this way.
                link.header.change_mask = LinkFlags::Up;
                vec![LinkAttribute::Controller(*master)]
            }
            Change::Leave => vec![LinkAttribute::Controller(0)],
            Change::Label(label) => vec![LinkAttribute::IfAlias(label.clone())],
            Change::SetMac(mac) => vec![LinkAttribute::Address(mac.into())],
            Change::Tune { kind, options } => vec![info(kind, Some(options))],
        };
        self.request(Message::NewLink(link), 0).await
    }

    async fn request(&self, message: Message, flags: u16) -> io::Result<()> {
        request(self.handle.clone(), message, flags).await
    }
}

/// The first link of a kind makes the kernel load a module inside the system call, so this has a thread of its own.
async fn make(link: LinkMessage) -> io::Result<()> {
    let work = async move {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        request(handle, Message::NewLink(link), NLM_F_CREATE | NLM_F_EXCL).await
    };
    tokio::task::spawn_blocking(|| tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(work))
        .await?
}

async fn request(mut handle: Handle, message: Message, flags: u16) -> io::Result<()> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut replies = handle.request(request).map_err(io::Error::other)?;
    while let Some(reply) = replies.next().await {
        if let NetlinkPayload::Error(error) = reply.payload {
            return Err(error.to_io());
        }
    }
    Ok(())
}

fn set_flag(link: u32, flag: LinkFlags, on: bool) -> Message {
    let mut message = LinkUnspec::new_with_index(link).build();
    message.header.change_mask = flag;
    message.header.flags.set(flag, on);
    Message::SetLink(message)
}

fn new_address(address: Address, priority: u32) -> Message {
    let mut message = address_message(address);
    message.attributes.push(AddressAttribute::RoutePriority(priority));
    Message::NewAddress(message)
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn address_message(Address { link, address }: Address) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(address.addr());
    message.header.prefix_len = address.prefix_len();
    message.header.index = link;
    message.attributes = vec![
        AddressAttribute::Local(address.addr()),
        AddressAttribute::Address(address.addr()),
        AddressAttribute::Protocol(AddressProtocol::Other(PROTOCOL)),
    ];
    if let IpNet::V4(subnet) = address
        && subnet.prefix_len() < 31
    {
        message.attributes.push(AddressAttribute::Broadcast(subnet.broadcast()));
    }
    message
}

fn route_message(route: Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: family(route.destination.addr()),
        destination_prefix_length: route.destination.prefix_len(),
        protocol: RouteProtocol::Other(PROTOCOL),
        scope: if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link },
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    message.attributes = vec![
        RouteAttribute::Destination(route.destination.addr().into()),
        RouteAttribute::Table(route.table),
        RouteAttribute::Oif(route.link),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message.attributes.extend(route.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])));
    message
}
