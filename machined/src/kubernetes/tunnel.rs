//! Makes the kernel's VXLAN link match a [`Tunnel`].

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Context;
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressScope};
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};
use rtnetlink::{LinkVxlan, RouteMessageBuilder};

use super::tunnel_plan::{Entry, Tunnel};
use crate::rtnetlink_session::Session;

const LINK: &str = "corten-pods";
pub const PORT: u16 = 4789;
/// Not 1, which another pod network would most likely want.
pub const NETWORK_ID: u32 = 4244;
/// One above that of the host's own routes, which are thus left to another controller.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(68);

/// Returns the entries that failed, which do not stop the others.
pub async fn ensure(wanted: Option<&Tunnel>, mtu: u32) -> anyhow::Result<Vec<(Entry, anyhow::Error)>> {
    let netlink = Session::open()?;
    let Some((link, wanted)) = ensure_link(&netlink, wanted, mtu).await.context(LINK)?.zip(wanted) else {
        return Ok(Vec::new());
    };
    let present = observe(&netlink, link).await.with_context(|| format!("reading what {LINK} holds"))?;
    let stale = present.iter().rev().filter(|entry| !wanted.entries.contains(entry)).map(|entry| (*entry, false));
    let changes: Vec<_> = stale.chain(wanted.entries.difference(&present).map(|entry| (*entry, true))).collect();
    let mut failures = Vec::new();
    for (entry, is_wanted) in changes {
        failures.extend(change(&netlink, link, entry, is_wanted).await.err().map(|error| (entry, error)));
    }
    Ok(failures)
}

pub fn exists() -> bool {
    nix::net::if_::if_nametoindex(LINK).is_ok()
}

async fn find_link(netlink: &Session) -> anyhow::Result<Option<LinkMessage>> {
    match nix::net::if_::if_nametoindex(LINK) {
        Ok(index) => Ok(netlink.link().get().match_index(index).execute().try_next().await?),
        Err(_) => Ok(None),
    }
}

fn local_address(tunnel: &Tunnel) -> InfoVxlan {
    match tunnel.local {
        IpAddr::V4(address) => InfoVxlan::Local(address),
        IpAddr::V6(address) => InfoVxlan::Local6(address),
    }
}

fn suits(link: &LinkMessage, tunnel: &Tunnel, mtu: u32) -> bool {
    let has_local = |info: &LinkInfo| matches!(info, LinkInfo::Data(InfoData::Vxlan(data)) if data.contains(&local_address(tunnel)));
    link.header.flags.contains(LinkFlags::Up)
        && link.attributes.contains(&LinkAttribute::Mtu(mtu))
        && link.attributes.contains(&LinkAttribute::Address(tunnel.mac.into()))
        && link.attributes.iter().any(|it| matches!(it, LinkAttribute::LinkInfo(info) if info.iter().any(has_local)))
}

/// Returns its index.
async fn ensure_link(netlink: &Session, wanted: Option<&Tunnel>, mtu: u32) -> anyhow::Result<Option<u32>> {
    if let Some(link) = find_link(netlink).await? {
        if wanted.is_some_and(|tunnel| suits(&link, tunnel, mtu)) {
            return Ok(Some(link.header.index));
        }
        netlink.link().del(link.header.index).execute().await.context("removing it")?;
    }
    let Some(tunnel) = wanted else { return Ok(None) };
    let link = LinkVxlan::new(LINK, NETWORK_ID).port(PORT).learning(false).append_info_data(local_address(tunnel));
    let link = link.address(tunnel.mac.into()).mtu(mtu).up().build();
    netlink.link().add(link).execute().await.context("creating it")?;
    Ok(find_link(netlink).await?.map(|link| link.header.index))
}

fn neighbour_entry(message: &NeighbourMessage) -> Option<Entry> {
    let (mut address, mut mac) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok(),
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(IpAddr::V4(*ip)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(IpAddr::V6(*ip)),
            // The forwarding table does not say which family it is.
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let ipv4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                address = ipv4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
            }
            _ => {}
        }
    }
    let is_remote = message.header.family == AddressFamily::Bridge;
    Some(if is_remote { Entry::Remote(mac?, address?) } else { Entry::Neighbour(address?, mac?) })
}

async fn observe(netlink: &Session, link: u32) -> anyhow::Result<BTreeSet<Entry>> {
    let mut entries = BTreeSet::new();
    let mut addresses = netlink.address().get().set_link_index_filter(link).execute();
    while let Some(message) = addresses.try_next().await? {
        entries.extend(message.attributes.iter().filter_map(|attribute| match attribute {
            AddressAttribute::Address(ip) if message.header.scope == AddressScope::Universe => {
                Some(Entry::Address(*ip))
            }
            _ => None,
        }));
    }
    for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
        let mut neighbours = netlink.neighbours().get().set_address_family(family).execute();
        while let Some(message) = neighbours.try_next().await? {
            if message.header.ifindex == link && message.header.state == NeighbourState::Permanent {
                entries.extend(neighbour_entry(&message));
            }
        }
    }
    let mut routes = netlink.route().get(RouteMessage::default()).execute();
    while let Some(RouteMessage { header, attributes, .. }) = routes.try_next().await? {
        let destination = attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::V4(*ip)),
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::V6(*ip)),
            _ => None,
        });
        if let Some(ip) =
            destination.filter(|_| header.protocol == PROTOCOL && attributes.contains(&RouteAttribute::Oif(link)))
        {
            entries.insert(Entry::Route(IpNet::new(ip, header.destination_prefix_length)?));
        }
    }
    Ok(entries)
}

async fn change(netlink: &Session, link: u32, entry: Entry, is_wanted: bool) -> anyhow::Result<()> {
    let mut neighbour = match entry {
        Entry::Address(ip) => {
            let mut request = netlink.address().add(link, ip, IpNet::from(ip).prefix_len());
            request.message_mut().header.flags.set(AddressHeaderFlags::Nodad, ip.is_ipv6());
            let removal = netlink.address().del(request.message_mut().clone());
            return Ok(if is_wanted { request.execute().await } else { removal.execute().await }?);
        }
        Entry::Route(subnet) => {
            let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(subnet.addr(), subnet.prefix_len())?;
            let route = route.gateway(subnet.network())?.output_interface(link).onlink().protocol(PROTOCOL).build();
            let (addition, removal) = (netlink.route().add(route.clone()).replace(), netlink.route().del(route));
            return Ok(if is_wanted { addition.execute().await } else { removal.execute().await }?);
        }
        Entry::Remote(mac, ip) => {
            netlink.neighbours().add_bridge(link, &mac).destination(ip).flags(NeighbourFlags::Own)
        }
        Entry::Neighbour(ip, mac) => netlink.neighbours().add(link, ip).link_layer_address(&mac),
    };
    match is_wanted {
        true => Ok(neighbour.replace().execute().await?),
        false => Ok(netlink.neighbours().del(neighbour.message_mut().clone()).execute().await?),
    }
}
