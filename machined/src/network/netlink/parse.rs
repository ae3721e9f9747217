//! From the kernel's messages to plain values.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use corten_config::MAIN_TABLE;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressProtocol, AddressScope,
};
use rtnetlink::packet_route::link::{
    InfoBondPort, InfoPortData, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteType,
};

use super::PROTOCOL;
use crate::network::kernel::{Address, Device, Link, ObservedAddress, ObservedRoute, Route};

/// The data of the first attribute of one variant.
macro_rules! find {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| if let $variant(value) = attribute { Some(value) } else { None })
    };
}

pub fn link(message: &LinkMessage, veth_uplinks: bool) -> Link {
    let (header, attributes) = (&message.header, &message.attributes);
    let name = find!(attributes, LinkAttribute::IfName).cloned().unwrap_or_default();
    let info = find!(attributes, LinkAttribute::LinkInfo).map_or(&[][..], Vec::as_slice);
    let kind = find!(info, LinkInfo::Kind).map(ToString::to_string);
    let ours = kind.is_some() && find!(attributes, LinkAttribute::Group) == Some(&PROTOCOL.into());
    let is_uplink = kind.as_ref().is_none_or(|kind| veth_uplinks && kind == "veth" && name.starts_with("eth"));
    let mac = |bytes: &Vec<u8>| bytes.as_slice().try_into().ok();
    Link {
        index: header.index,
        name,
        kind,
        physical: is_uplink && header.link_layer_type == LinkLayerType::Ether,
        loopback: header.flags.contains(LinkFlags::Loopback),
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        carrier_changes: find!(attributes, LinkAttribute::CarrierChanges).copied().unwrap_or(0),
        mtu: find!(attributes, LinkAttribute::Mtu).copied().unwrap_or(0),
        max_mtu: find!(attributes, LinkAttribute::MaxMtu).copied().filter(|mtu| *mtu != 0),
        mac: find!(attributes, LinkAttribute::Address).and_then(mac),
        permanent_mac: find!(attributes, LinkAttribute::PermAddress).and_then(mac),
        mac_before_bond: match find!(info, LinkInfo::PortData) {
            Some(InfoPortData::BondPort(port)) => find!(port, InfoBondPort::PermHwaddr).and_then(mac),
            _ => None,
        },
        multicast: header.flags.contains(LinkFlags::Multicast),
        master: find!(attributes, LinkAttribute::Controller).copied(),
        parent: find!(attributes, LinkAttribute::Link).copied(),
        ours,
        label: find!(attributes, LinkAttribute::IfAlias).cloned().unwrap_or_default(),
        options: find!(info, LinkInfo::Data).filter(|_| ours).cloned(),
        aliases: Vec::new(),
        device: Device::default(),
    }
}

pub fn address(message: &AddressMessage) -> Option<ObservedAddress> {
    let (header, attributes) = (&message.header, &message.attributes);
    // With both present, the second is the far end of a point-to-point link.
    let ip = *find!(attributes, AddressAttribute::Local).or(find!(attributes, AddressAttribute::Address))?;
    let mut unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed | AddressHeaderFlags::Deprecated;
    // For IPv6, this bit means "temporary".
    unusable.set(AddressHeaderFlags::Secondary, ip.is_ipv6());
    let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
    Some(ObservedAddress {
        address: Address { link: header.index, address: IpNet::new(ip, header.prefix_len).ok()? },
        priority: find!(attributes, AddressAttribute::RoutePriority).copied().unwrap_or(0),
        ours: find!(attributes, AddressAttribute::Protocol) == Some(&AddressProtocol::Other(PROTOCOL)),
        usable: header.scope == AddressScope::Universe && !header.flags.intersects(unusable) && !is_link_local,
    })
}

/// One route per next hop: the kernel merges IPv6 routes that differ only in their gateway.
pub fn routes(message: &RouteMessage) -> Vec<ObservedRoute> {
    let (header, attributes) = (&message.header, &message.attributes);
    let everywhere: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return Vec::new(),
    };
    let destination = find!(attributes, RouteAttribute::Destination).and_then(ip).unwrap_or(everywhere);
    let Ok(destination) = IpNet::new(destination, header.destination_prefix_length) else { return Vec::new() };
    let table = find!(attributes, RouteAttribute::Table).copied().unwrap_or(header.table.into());
    let ours = header.protocol == RouteProtocol::Other(PROTOCOL);
    if !(table == MAIN_TABLE || ours) || header.kind != RouteType::Unicast {
        return Vec::new();
    }
    let hop = |link: u32, hop_attributes: &[RouteAttribute]| ObservedRoute {
        route: Route {
            link,
            destination,
            gateway: find!(hop_attributes, RouteAttribute::Gateway).and_then(ip),
            source: find!(attributes, RouteAttribute::PrefSource).and_then(ip),
            metric: find!(attributes, RouteAttribute::Priority).copied().unwrap_or(0),
            mtu: find!(attributes, RouteAttribute::Metrics).and_then(|all| find!(all, RouteMetric::Mtu)).copied(),
            table,
        },
        ours,
    };
    match find!(attributes, RouteAttribute::MultiPath) {
        Some(hops) => hops.iter().map(|next| hop(next.interface_index, &next.attributes)).collect(),
        None => find!(attributes, RouteAttribute::Oif).map(|link| hop(*link, attributes)).into_iter().collect(),
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}
