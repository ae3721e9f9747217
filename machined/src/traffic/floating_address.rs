//! An address that moves between nodes: having it for a while, and telling the neighbours.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;
use ipnet::IpNet;
use rtnetlink::AddressAddRequest;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, CacheInfo};
use socket2::{Domain, Protocol, Socket, Type};

use crate::rtnetlink_session::Session;

type Mac = [u8; 6];

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

pub struct FloatingAddress {
    netlink: Session,
    pub address: IpAddr,
    link: u32,
}

impl FloatingAddress {
    pub fn new(address: IpAddr, link: u32) -> anyhow::Result<Self> {
        Ok(Self { netlink: Session::open()?, address, link })
    }

    fn request(&self) -> AddressAddRequest {
        self.netlink.address().add(self.link, self.address, IpNet::from(self.address).prefix_len())
    }

    /// The kernel takes it away afterwards, whatever has become of machined.
    pub async fn keep_for(&self, time: Duration) -> anyhow::Result<()> {
        // With no preferred lifetime it is never a source address, nor taken for one of the node's own.
        let mut lifetime = CacheInfo::default();
        lifetime.ifa_valid = u32::try_from(time.as_secs())?.max(1);
        let mut request = self.request().replace();
        let message = request.message_mut();
        // The election has shown that nobody else has it, and asking again would cost a second.
        message.header.flags.set(AddressHeaderFlags::Nodad, self.address.is_ipv6());
        message.attributes.push(AddressAttribute::CacheInfo(lifetime));
        request.execute().await.context("adding the address")
    }

    pub async fn remove(&self) {
        // It may have lapsed already, and otherwise it soon will.
        let _ = self.netlink.address().del(self.request().message_mut().clone()).execute().await;
    }

    pub fn announce(&self) -> anyhow::Result<()> {
        let link = nix::ifaddrs::getifaddrs()?
            .filter_map(|interface| interface.address?.as_link_addr().copied())
            .find(|address| u32::try_from(address.ifindex()) == Ok(self.link));
        // A link without a hardware address has no neighbours to tell.
        let Some((link, mac)) = link.and_then(|link| Some((link, link.addr()?))) else { return Ok(()) };
        match self.address {
            IpAddr::V4(address) => {
                let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
                nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
                socket.send(&gratuitous_arp(address, mac))?;
            }
            IpAddr::V6(address) => {
                let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
                // Neighbours believe only what no router has passed on.
                socket.set_multicast_hops_v6(255)?;
                socket.set_multicast_loop_v6(false)?;
                let everyone = SocketAddrV6::new(ALL_NODES, 0, 0, self.link);
                socket.send_to(&neighbour_advertisement(address, mac), &everyone.into())?;
            }
        }
        Ok(())
    }
}

/// A broadcast Ethernet frame with an ARP request from the address for itself.
fn gratuitous_arp(address: Ipv4Addr, mac: Mac) -> Vec<u8> {
    let (ethertype, ethernet_to_ipv4, request) = ([8, 6], [0, 1, 8, 0, 6, 4], [0, 1]);
    let ip = address.octets();
    [&[0xff; 6][..], &mac, &ethertype, &ethernet_to_ipv4, &request, &mac, &ip, &[0; 6], &ip].concat()
}

/// The kernel fills in the checksum.
fn neighbour_advertisement(address: Ipv6Addr, mac: Mac) -> Vec<u8> {
    let (header, overriding, target_link_address) = ([136, 0, 0, 0], [0x20, 0, 0, 0], [2, 1]);
    [&header[..], &overriding, &address.octets(), &target_link_address, &mac].concat()
}
