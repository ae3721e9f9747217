//! Bonds and their options, under each name that an option has.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::{LinkMatch, Mac};

/// In the order of the kernel's numbers, like each list of choices here.
pub(crate) const BOND_MODES: &[&str] =
    &["balance-rr", "active-backup", "balance-xor", "broadcast", "802.3ad", "balance-tlb", "balance-alb"];
pub(crate) const HASH_POLICIES: &[&str] = &["layer2", "layer3+4", "layer2+3", "encap2+3", "encap3+4"];
pub(crate) const LACP_RATES: &[&str] = &["slow", "fast"];
pub(crate) const ARP_VALIDATIONS: &[&str] =
    &["none", "active", "backup", "all", "filter", "filter-active", "filter-backup"];
pub(crate) const ARP_QUORUMS: &[&str] = &["any", "all"];
pub(crate) const RESELECTIONS: &[&str] = &["always", "better", "failure"];
pub(crate) const AGGREGATOR_CHOICES: &[&str] = &["stable", "bandwidth", "count"];
pub(crate) const MAC_FAILOVERS: &[&str] = &["none", "active", "follow"];
pub(crate) const OFF_ON: &[&str] = &["off", "on"];

/// The kernel's own default is no monitor at all, with which a bond keeps sending on a dead link.
const DEFAULT_MIIMON: u32 = 100;
const MOST_TARGETS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bond {
    pub members: Vec<LinkMatch>,
    /// With the kernel's numbers for values.
    pub options: BTreeMap<BondOption, u32>,
    /// What the ARP monitor asks for, by ARP or by neighbour solicitation.
    pub targets: Vec<IpAddr>,
    pub primary: Option<String>,
    pub actor_system: Option<Mac>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BondOption {
    Mode,
    Miimon,
    UpDelay,
    DownDelay,
    PeerNotifyDelay,
    UseCarrier,
    ArpInterval,
    ArpValidate,
    ArpAllTargets,
    MissedMax,
    PrimaryReselect,
    FailOverMac,
    HashPolicy,
    ResendIgmp,
    PeerNotifications,
    AllMembersActive,
    MinLinks,
    LearningInterval,
    PacketsPerMember,
    LacpRate,
    LacpActive,
    AggregatorChoice,
    ActorPriority,
    UserPortKey,
    DynamicBalancing,
}

#[derive(Clone, Copy)]
pub(crate) enum Values {
    UpTo(u32),
    OneOf(&'static [&'static str]),
}

impl Values {
    /// A choice may be given by its number too, as the kernel allows.
    pub fn parse(self, text: &str) -> Result<u32, String> {
        let (names, most, expected) = match self {
            Self::UpTo(most) => (&[][..], most, format!("expected a whole number from 0 to {most}")),
            Self::OneOf(names) => (
                names,
                (0..).zip(names).last().map_or(0, |last| last.0),
                format!("expected one of: {}", names.join(", ")),
            ),
        };
        let named = (0..).zip(names).find(|(_, name)| **name == text.replace('_', "-")).map(|(number, _)| number);
        named.or(text.parse().ok().filter(|number| *number <= most)).ok_or(expected)
    }
}

/// Each option with its names as a kernel argument, in Talos 1.11 and in Talos 1.12.
pub(crate) const BOND_OPTIONS: [(BondOption, [&str; 3], Values); 25] = {
    use BondOption::*;
    use Values::{OneOf, UpTo};
    const ANY: Values = UpTo(i32::MAX.unsigned_abs());
    [
        (Mode, ["mode", "mode", "bondMode"], OneOf(BOND_MODES)),
        (Miimon, ["miimon"; 3], ANY),
        (UpDelay, ["updelay"; 3], ANY),
        (DownDelay, ["downdelay"; 3], ANY),
        (PeerNotifyDelay, ["peer_notif_delay", "peerNotifyDelay", "peerNotifDelay"], UpTo(300_000)),
        (UseCarrier, ["use_carrier", "useCarrier", "useCarrier"], UpTo(1)),
        (ArpInterval, ["arp_interval", "arpInterval", "arpInterval"], ANY),
        (ArpValidate, ["arp_validate", "arpValidate", "arpValidate"], OneOf(ARP_VALIDATIONS)),
        (ArpAllTargets, ["arp_all_targets", "arpAllTargets", "arpAllTargets"], OneOf(ARP_QUORUMS)),
        (MissedMax, ["arp_missed_max", "missedMax", "missedMax"], UpTo(255)),
        (PrimaryReselect, ["primary_reselect", "primaryReselect", "primaryReselect"], OneOf(RESELECTIONS)),
        (FailOverMac, ["fail_over_mac", "failOverMac", "failOverMac"], OneOf(MAC_FAILOVERS)),
        (HashPolicy, ["xmit_hash_policy", "xmitHashPolicy", "xmitHashPolicy"], OneOf(HASH_POLICIES)),
        (ResendIgmp, ["resend_igmp", "resendIgmp", "resendIGMP"], UpTo(255)),
        (PeerNotifications, ["num_grat_arp", "numPeerNotif", "numPeerNotif"], UpTo(255)),
        (AllMembersActive, ["all_slaves_active", "allSlavesActive", "allSlavesActive"], UpTo(1)),
        (MinLinks, ["min_links", "minLinks", "minLinks"], ANY),
        (LearningInterval, ["lp_interval", "lpInterval", "lpInterval"], ANY),
        (PacketsPerMember, ["packets_per_slave", "packetsPerSlave", "packetsPerSlave"], UpTo(65535)),
        (LacpRate, ["lacp_rate", "lacpRate", "lacpRate"], OneOf(LACP_RATES)),
        (LacpActive, ["lacp_active", "adLACPActive", "adLACPActive"], OneOf(OFF_ON)),
        (AggregatorChoice, ["ad_select", "adSelect", "adSelect"], OneOf(AGGREGATOR_CHOICES)),
        (ActorPriority, ["ad_actor_sys_prio", "adActorSysPrio", "adActorSysPrio"], UpTo(65535)),
        (UserPortKey, ["ad_user_port_key", "adUserPortKey", "adUserPortKey"], UpTo(1023)),
        (DynamicBalancing, ["tlb_dynamic_lb", "tlbDynamicLb", "tlbLogicalLb"], UpTo(1)),
    ]
};

impl Bond {
    /// 0 if it is not set.
    pub fn get(&self, option: BondOption) -> u32 {
        self.options.get(&option).copied().unwrap_or(0)
    }

    pub(crate) fn mode(&self) -> &'static str {
        BOND_MODES.get(self.get(BondOption::Mode) as usize).copied().unwrap_or_default()
    }

    /// The kernel refuses a whole bond for one option that does not fit. This drops such options, giving the
    /// reason for each that was not 0, and leaves values as the kernel will report them.
    pub(crate) fn settle(&mut self) -> Result<Vec<(BondOption, &'static str)>, &'static str> {
        use BondOption::*;
        let mode = self.mode();
        let (lacp, balances) = (mode == "802.3ad", matches!(mode, "balance-tlb" | "balance-alb"));
        let by_arp = self.get(ArpInterval) != 0 && self.get(Miimon) == 0 && !lacp && !balances;
        if by_arp && self.targets.is_empty() || self.targets.len() > MOST_TARGETS {
            return Err("the ARP monitor needs from 1 to 16 targets");
        }
        let mut dropped = Vec::new();
        self.options.retain(|option, value| {
            let misfit = match option {
                ArpInterval | ArpValidate | ArpAllTargets | MissedMax if !by_arp => {
                    "the ARP monitor needs `arpInterval`, no `miimon`, and a mode other than 802.3ad, balance-tlb and balance-alb"
                }
                Miimon | UpDelay | DownDelay | PeerNotifyDelay if by_arp => "it needs `miimon`, not the ARP monitor",
                LacpRate | LacpActive | ActorPriority | UserPortKey if !lacp => "it needs the mode 802.3ad",
                PacketsPerMember if mode != "balance-rr" => "it needs the mode balance-rr",
                DynamicBalancing if !balances => "it needs the mode balance-tlb or balance-alb",
                // The kernel has no 0 for these.
                MissedMax | LearningInterval | ActorPriority => return *value != 0,
                _ => return true,
            };
            dropped.extend((*value != 0).then_some((*option, misfit)));
            false
        });
        if !by_arp {
            self.targets.clear();
            let miimon = Some(self.get(Miimon)).filter(|miimon| *miimon != 0).unwrap_or(DEFAULT_MIIMON);
            self.options.insert(Miimon, miimon);
            for delay in [UpDelay, DownDelay, PeerNotifyDelay] {
                self.options.entry(delay).and_modify(|delay| *delay -= *delay % miimon);
            }
        }
        self.primary.take_if(|_| !balances && mode != "active-backup");
        self.actor_system.take_if(|_| !lacp);
        Ok(dropped)
    }
}
