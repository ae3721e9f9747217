//! From planned actions to netlink requests.

use std::io;
use std::net::IpAddr;

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressProtocol};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::{Netlink, PROTOCOL};
use crate::network::kernel::{Address, Route};
use crate::network::plan::Action;

impl Netlink {
    pub async fn apply(&self, action: Action) -> io::Result<()> {
        let (message, flags) = match action {
            Action::SetMtu { link, mtu } => (Message::SetLink(LinkUnspec::new_with_index(link).mtu(mtu).build()), 0),
            Action::SetUp { link } => (Message::SetLink(LinkUnspec::new_with_index(link).up().build()), 0),
            Action::AddAddress(address) => (Message::NewAddress(address_message(address)), NLM_F_CREATE | NLM_F_EXCL),
            Action::RemoveAddress(address) => (Message::DelAddress(address_message(address)), 0),
            // Appending neither replaces nor shadows another program's route with the same destination and metric.
            Action::AddRoute(route) => (Message::NewRoute(route_message(route)), NLM_F_CREATE | NLM_F_APPEND),
            Action::RemoveRoute(route) => (Message::DelRoute(route_message(route)), 0),
        };
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        let mut replies = self.handle.clone().request(request).map_err(io::Error::other)?;
        while let Some(reply) = replies.next().await {
            if let NetlinkPayload::Error(error) = reply.payload {
                return Err(error.to_io());
            }
        }
        Ok(())
    }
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
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Other(PROTOCOL),
        scope: if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link },
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    message.attributes = vec![
        RouteAttribute::Destination(route.destination.addr().into()),
        RouteAttribute::Oif(route.link),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message.attributes.extend(route.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])));
    message
}
