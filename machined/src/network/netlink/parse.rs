//! From the kernel's messages to plain values.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressProtocol, AddressScope,
};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType,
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
    let kind = find!(attributes, LinkAttribute::LinkInfo).and_then(|info| find!(info, LinkInfo::Kind));
    let kind = kind.map(ToString::to_string);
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
        device: Device::default(),
    }
}

/// `folder` is the link's own in sysfs.
pub fn device(folder: &Path) -> Device {
    let Ok(device) = folder.join("device").canonicalize() else { return Device::default() };
    let name = |path: &Path| path.file_name().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let link_name = |path: &Path| fs::read_link(path).map(|target| name(&target)).unwrap_or_default();
    // A virtio device is the child of the PCI function that people know it by.
    let is_virtio = link_name(&device.join("subsystem")) == "virtio";
    let slot = device.parent().filter(|_| is_virtio).unwrap_or(&device);
    let id = |file| Some(fs::read_to_string(slot.join(file)).ok()?.trim().strip_prefix("0x")?.to_owned());
    Device {
        driver: link_name(&device.join("driver")),
        bus_path: name(slot),
        pci_id: id("vendor").zip(id("device")).map(|(vendor, device)| format!("{vendor}:{device}")).unwrap_or_default(),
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
    if header.table != RouteHeader::RT_TABLE_MAIN || header.kind != RouteType::Unicast {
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
        },
        ours: header.protocol == RouteProtocol::Other(PROTOCOL),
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_virtio_link_is_known_by_its_pci_function() {
        let root = tempfile::tempdir().unwrap();
        let slot = root.path().join("0000:00:03.0");
        let link = slot.join("virtio0/net/eth0");
        fs::create_dir_all(&link).unwrap();
        fs::write(slot.join("vendor"), "0x1af4\n").unwrap();
        fs::write(slot.join("device"), "0x1000\n").unwrap();
        symlink("../../../virtio0", link.join("device")).unwrap();
        symlink("../../bus/virtio", slot.join("virtio0/subsystem")).unwrap();
        symlink("../../bus/virtio/drivers/virtio_net", slot.join("virtio0/driver")).unwrap();
        let expected =
            Device { driver: "virtio_net".into(), bus_path: "0000:00:03.0".into(), pci_id: "1af4:1000".into() };
        assert_eq!(device(&link), expected);
    }
}
