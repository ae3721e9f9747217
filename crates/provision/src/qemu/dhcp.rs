//! The switch's DHCP server. A port always gets its node's address, so it keeps no state.

use std::net::Ipv4Addr;

use dhcproto::v4::{DhcpOption, Message, MessageType, Opcode, OptionCode};
use dhcproto::{Decodable, Encodable};

use crate::{Node, Record};

const SERVER_MAC: [u8; 6] = [0x02, 0xc0, 0, 0, 0, 1];
const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
const UDP: u8 = 17;
const SERVER_PORT: [u8; 2] = 67u16.to_be_bytes();
const CLIENT_PORT: [u8; 2] = 68u16.to_be_bytes();
/// The lease never ends: an isolated cluster has nothing at the server's address to renew with.
const FOREVER: u32 = u32::MAX;

/// The DHCP message in a frame that is meant for a server.
pub(super) fn request_in(frame: &[u8]) -> Option<&[u8]> {
    let packet = frame.get(12..)?.strip_prefix(&ETHERTYPE_IPV4)?;
    let datagram = packet.get(usize::from(packet.first()? & 0x0f) * 4..)?;
    let is_first_fragment = u16::from_be_bytes([*packet.get(6)? & 0x1f, *packet.get(7)?]) == 0;
    (*packet.get(9)? == UDP && is_first_fragment && datagram.get(2..4)? == SERVER_PORT).then_some(datagram.get(8..)?)
}

/// The frame that answers a request, if it takes one.
pub(super) fn answer(record: &Record, node: &Node, request: &[u8]) -> Option<Vec<u8>> {
    // Other clients behind the port, such as pods on a bridge, get no address.
    let request = Message::from_bytes(request).ok().filter(|request| request.hlen() == 6)?;
    if request.chaddr() != node.mac() {
        return None;
    }
    let wanted = match request.opts().get(OptionCode::RequestedIpAddress) {
        Some(DhcpOption::RequestedIpAddress(address)) => *address,
        _ => request.ciaddr(),
    };
    let kind = match request.opts().msg_type()? {
        MessageType::Discover => MessageType::Offer,
        MessageType::Request if wanted == node.cluster_address => MessageType::Ack,
        MessageType::Request => MessageType::Nak,
        _ => return None,
    };
    let mut reply = Message::default();
    reply.set_opcode(Opcode::BootReply).set_xid(request.xid()).set_flags(request.flags()).set_chaddr(&node.mac());
    let mut options = vec![DhcpOption::MessageType(kind), DhcpOption::ServerIdentifier(record.gateway())];
    if kind != MessageType::Nak {
        reply.set_yiaddr(node.cluster_address);
        options.extend([
            DhcpOption::AddressLeaseTime(FOREVER),
            DhcpOption::SubnetMask(Ipv4Addr::new(255, 255, 255, 0)),
            DhcpOption::Hostname(node.name.clone()),
        ]);
        if !record.isolated {
            options.push(DhcpOption::Router(vec![record.gateway()]));
            options.push(DhcpOption::DomainNameServer(vec![record.name_server()]));
        }
    }
    reply.set_opts(options.into_iter().collect());
    frame(node.mac(), record.gateway(), &reply.to_vec().ok()?)
}

fn frame(client: [u8; 6], server: Ipv4Addr, message: &[u8]) -> Option<Vec<u8>> {
    let length = |headers: usize| u16::try_from(headers + message.len()).ok().map(u16::to_be_bytes);
    let mut ip = [&[0x45, 0][..], &length(28)?, &[0, 0, 0, 0, 64, UDP, 0, 0], &server.octets(), &[0xff; 4]].concat();
    let checksum = checksum(&ip);
    ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    // A UDP checksum of zero means that there is none.
    let udp = [SERVER_PORT, CLIENT_PORT, length(8)?, [0, 0]].concat();
    Some([&client[..], &SERVER_MAC, &ETHERTYPE_IPV4, &ip, &udp, message].concat())
}

fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Hardware, ProvisionerKind, Role};

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 5, 0, 2);

    fn ask(isolated: bool, options: &[DhcpOption]) -> Message {
        let node =
            Node { name: "a".into(), role: Role::Worker, address: Ipv4Addr::LOCALHOST, cluster_address: ADDRESS };
        let record = Record {
            name: "a".parse().unwrap(),
            id: 1,
            provisioner: ProvisionerKind::Qemu,
            isolated,
            iso: false,
            qemu_arguments: Vec::new(),
            host_ports: Vec::new(),
            hardware: Hardware { cpus: 1, memory_mib: 1, disk_gib: 1, extra_disks: 0 },
            subnet: 0,
            nodes: Vec::new(),
        };
        let mut request = Message::default();
        request.set_chaddr(&node.mac()).set_opts(options.iter().cloned().collect());
        let reply = answer(&record, &node, &request.to_vec().unwrap()).unwrap();
        assert_eq!(checksum(&reply[14..34]), 0);
        Message::from_bytes(&reply[42..]).unwrap()
    }

    #[test]
    fn only_a_cluster_with_a_way_out_is_offered_a_router() {
        for isolated in [false, true] {
            let offer = ask(isolated, &[DhcpOption::MessageType(MessageType::Discover)]);
            assert_eq!(offer.yiaddr(), ADDRESS);
            assert_eq!(offer.opts().get(OptionCode::Router).is_none(), isolated);
        }
    }

    #[test]
    fn a_request_for_another_address_is_refused() {
        for (address, kind) in [(ADDRESS, MessageType::Ack), (Ipv4Addr::new(10, 5, 0, 3), MessageType::Nak)] {
            let request = [DhcpOption::MessageType(MessageType::Request), DhcpOption::RequestedIpAddress(address)];
            assert_eq!(ask(true, &request).opts().msg_type(), Some(kind));
        }
    }

    #[test]
    fn a_truncated_frame_holds_no_request() {
        let mut whole = frame([0xff; 6], Ipv4Addr::UNSPECIFIED, b"message").unwrap();
        assert_eq!(request_in(&whole), None);
        whole[36..38].copy_from_slice(&SERVER_PORT);
        assert_eq!(request_in(&whole), Some(&b"message"[..]));
        assert!((0..42).all(|length| request_in(&whole[..length]).is_none()));
    }
}
