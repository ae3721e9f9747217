//! The options of bonds, bridges and VLANs, as netlink carries them.

use std::net::IpAddr;

use corten_config::{Bond, BondOption, VirtualLink};
use rtnetlink::packet_route::link::{BridgeStpState, InfoBond, InfoBridge, InfoData, InfoVlan, VlanProtocol};

/// A bridge gets its options afterwards, so that one that the kernel lacks does not cost the link.
pub fn at_creation(made: &VirtualLink) -> Option<InfoData> {
    match made {
        VirtualLink::Bond(bond) => Some(InfoData::Bond(bond_options(bond))),
        VirtualLink::Vlan(vlan) => {
            let protocol = if vlan.service_tag { VlanProtocol::Ieee8021Ad } else { VlanProtocol::Ieee8021Q };
            Some(InfoData::Vlan(vec![InfoVlan::Id(vlan.id), InfoVlan::Protocol(protocol)]))
        }
        _ => None,
    }
}

/// The options in which a link differs from what is wanted. `primary` is the index of a bond's primary member.
pub fn lacking(made: &VirtualLink, primary: Option<u32>, seen: Option<&InfoData>) -> Option<InfoData> {
    match (made, seen?) {
        (VirtualLink::Bond(bond), InfoData::Bond(seen)) => {
            let wanted = bond_options(bond).into_iter().chain(primary.map(InfoBond::Primary));
            let lacking: Vec<_> = wanted.filter(|option| !seen.contains(option)).collect();
            (!lacking.is_empty()).then_some(InfoData::Bond(lacking))
        }
        (VirtualLink::Bridge(bridge), InfoData::Bridge(seen)) => {
            let stp = if bridge.stp { BridgeStpState::KernelStp } else { BridgeStpState::Disabled };
            let stp = (bridge.stp == seen.contains(&InfoBridge::StpState(BridgeStpState::Disabled)))
                .then_some(InfoBridge::StpState(stp));
            let filtering = (bridge.vlan_filtering != seen.contains(&InfoBridge::VlanFiltering(true)))
                .then_some(InfoBridge::VlanFiltering(bridge.vlan_filtering));
            let lacking: Vec<_> = stp.into_iter().chain(filtering).collect();
            (!lacking.is_empty()).then_some(InfoData::Bridge(lacking))
        }
        _ => None,
    }
}

fn bond_options(bond: &Bond) -> Vec<InfoBond> {
    let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
    for target in &bond.targets {
        match *target {
            IpAddr::V4(target) => ipv4.push(target),
            IpAddr::V6(target) => ipv6.push(target),
        }
    }
    let lists = [
        (!ipv4.is_empty()).then_some(InfoBond::ArpIpTarget(ipv4)),
        (!ipv6.is_empty()).then_some(InfoBond::NsIp6Target(ipv6)),
        bond.actor_system.map(InfoBond::AdActorSystem),
    ];
    bond.options.iter().map(|(option, value)| bond_option(*option, *value)).chain(lists.into_iter().flatten()).collect()
}

/// The config has checked that each value fits its option.
fn bond_option(option: BondOption, value: u32) -> InfoBond {
    let (byte, short) = (u8::try_from(value).unwrap_or(u8::MAX), u16::try_from(value).unwrap_or(u16::MAX));
    match option {
        BondOption::Mode => InfoBond::Mode(byte.into()),
        BondOption::Miimon => InfoBond::MiiMon(value),
        BondOption::UpDelay => InfoBond::UpDelay(value),
        BondOption::DownDelay => InfoBond::DownDelay(value),
        BondOption::PeerNotifyDelay => InfoBond::PeerNotifDelay(value),
        BondOption::UseCarrier => InfoBond::UseCarrier(value != 0),
        BondOption::ArpInterval => InfoBond::ArpInterval(value),
        BondOption::ArpValidate => InfoBond::ArpValidate(value.into()),
        BondOption::ArpAllTargets => InfoBond::ArpAllTargets(value.into()),
        BondOption::MissedMax => InfoBond::MissedMax(byte),
        BondOption::PrimaryReselect => InfoBond::PrimaryReselect(byte.into()),
        BondOption::FailOverMac => InfoBond::FailOverMac(byte.into()),
        BondOption::HashPolicy => InfoBond::XmitHashPolicy(byte.into()),
        BondOption::ResendIgmp => InfoBond::ResendIgmp(value),
        BondOption::PeerNotifications => InfoBond::NumPeerNotif(byte),
        BondOption::AllMembersActive => InfoBond::AllPortsActive(byte.into()),
        BondOption::MinLinks => InfoBond::MinLinks(value),
        BondOption::LearningInterval => InfoBond::LpInterval(value),
        BondOption::PacketsPerMember => InfoBond::PacketsPerPort(value),
        BondOption::LacpRate => InfoBond::AdLacpRate(byte.into()),
        BondOption::LacpActive => InfoBond::AdLacpActive(value != 0),
        BondOption::AggregatorChoice => InfoBond::AdSelect(byte.into()),
        BondOption::ActorPriority => InfoBond::AdActorSysPrio(short),
        BondOption::UserPortKey => InfoBond::AdUserPortKey(short),
        BondOption::DynamicBalancing => InfoBond::TlbDynamicLb(value != 0),
    }
}
