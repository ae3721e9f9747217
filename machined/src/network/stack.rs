//! The steps that make, join and remove bonds, bridges, VLANs, dummy and WireGuard links.
//!
//! A step needs the indexes of the links beneath, so a stack grows by one layer for each round of planning.

use std::collections::BTreeSet;
use std::fmt;

use corten_config::{Bond, BondOption, Interface, Mac, VirtualLink};
use rtnetlink::packet_route::link::InfoData;
use sha2::{Digest, Sha256};

use super::kernel::{Link, Observed, mac_text};
use super::netlink::options;
use super::resolve::Resolved;

const RECIPE_PREFIX: &str = "corten ";
/// The value of `failOverMac` with which a bond's address follows its active member.
const MAC_FOLLOWS_MEMBER: u32 = 1;

/// What to do to the link of this name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub name: String,
    /// 0 for a link that does not exist yet.
    pub index: u32,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Remove,
    Leave,
    Make { kind: &'static str, mac: Option<Mac>, parent: Option<u32>, options: Option<InfoData> },
    Label(String),
    SetMac(Mac),
    Join(u32),
    Tune { kind: &'static str, options: InfoData },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name)?;
        match &self.change {
            Change::Remove => write!(f, "removing the link"),
            Change::Leave => write!(f, "leaving its bond or bridge"),
            Change::Make { kind, .. } => write!(f, "making a {kind} link"),
            Change::Label(_) => write!(f, "labelling the link"),
            Change::SetMac(mac) => write!(f, "setting the hardware address {}", mac_text(Some(*mac))),
            Change::Join(_) => write!(f, "joining its bond or bridge"),
            Change::Tune { kind, .. } => write!(f, "setting the {kind}'s options"),
        }
    }
}

/// The steps of the earliest stage that has any left. `joined` are the links that we made members.
pub fn next_steps(wanted: &Resolved, observed: &Observed, joined: &BTreeSet<u32>, tried: &[Step]) -> Vec<Step> {
    let step = |link: &Link, change| Step { name: link.name.clone(), index: link.index, change };
    let entry = |link: &Link| wanted.entries.get(&link.name).filter(|entry| entry.made.is_some() && !entry.ignore);
    let own = || observed.links.iter().filter(|link| link.ours);

    let stale = own().filter(|link| entry(link).is_none_or(|entry| !fits(link, entry, observed)));
    let removals = stale.map(|link| step(link, Change::Remove));
    let strays = observed.links.iter().filter(|link| {
        // Add-ons put links of their own into our bridges.
        let is_our_doing = |master: &Link| joined.contains(&link.index) || master.ours && (link.physical || link.ours);
        !wanted.masters.contains_key(&link.name)
            && link.master.and_then(|index| observed.link(index)).is_some_and(is_our_doing)
    });
    let absent = wanted.entries.iter().filter(|(name, entry)| !entry.ignore && observed.named(name).is_none());
    let creations = absent.filter_map(|(name, entry)| {
        let made = entry.made.as_ref()?;
        let (mac, parent) = (best_mac(name, entry, observed), parent(made, observed));
        let change = Change::Make { kind: made.kind(), mac, parent, options: options::at_creation(made) };
        Some(Step { name: name.clone(), index: 0, change })
    });
    let adjustments = own().flat_map(|link| {
        let changes = entry(link).map(|entry| adjustments(link, entry, observed)).unwrap_or_default();
        changes.into_iter().map(move |change| step(link, change))
    });
    let joins = wanted.masters.iter().filter_map(|(member, master)| {
        let (member, master) = (observed.named(member)?, observed.named(master)?.index);
        (member.master != Some(master)).then(|| step(member, Change::Join(master)))
    });

    let stages: [Vec<_>; 4] = [
        removals.collect(),
        strays.map(|link| step(link, Change::Leave)).collect(),
        creations.collect(),
        adjustments.chain(joins).collect(),
    ];
    let untried = |stage: Vec<Step>| Vec::from_iter(stage.into_iter().filter(|step| !tried.contains(step)));
    stages.into_iter().map(untried).find(|stage| !stage.is_empty()).unwrap_or_default()
}

fn parent(made: &VirtualLink, observed: &Observed) -> Option<u32> {
    let VirtualLink::Vlan(vlan) = made else { return None };
    Some(observed.named(vlan.parent.name()?)?.index)
}

/// Whether the link can become what the entry says without being made anew.
fn fits(link: &Link, entry: &Interface, observed: &Observed) -> bool {
    let Some(made) = &entry.made else { return false };
    link.kind.as_deref() == Some(made.kind())
        && parent(made, observed).is_none_or(|parent| link.parent == Some(parent))
        && (!link.label.starts_with(RECIPE_PREFIX) || link.label == recipe(entry))
}

/// A digest of the settings that a live link cannot change, or cannot go back from. It is kept as the link's label.
fn recipe(entry: &Interface) -> String {
    let fixed = match &entry.made {
        Some(VirtualLink::Bond(Bond { options, targets, primary, actor_system, .. })) => {
            format!("{options:?} {targets:?} {} {actor_system:?}", primary.is_some())
        }
        Some(VirtualLink::Vlan(vlan)) => format!("{} {}", vlan.id, vlan.service_tag),
        Some(VirtualLink::Wireguard(wireguard)) => wireguard.listen_port.is_some().to_string(),
        _ => String::new(),
    };
    let digest = Sha256::digest(format!("{fixed} {}", entry.hardware_addr.is_some()));
    format!("{RECIPE_PREFIX}{}", hex::encode(&digest[..8]))
}

fn adjustments(link: &Link, entry: &Interface, observed: &Observed) -> Vec<Change> {
    let Some(made) = &entry.made else { return Vec::new() };
    let label = Some(recipe(entry)).filter(|recipe| *recipe != link.label).map(Change::Label);

    // A member that is unplugged leaves its address behind, so that leases and neighbours' tables stay right.
    let is_anothers = observed.links.iter().any(|other| {
        other.index != link.index && other.own_mac() == link.mac && (other.physical || other.master == Some(link.index))
    });
    let may_change =
        entry.hardware_addr.is_some() || is_anothers || link.mac == Some(derived_mac(&link.name, observed));
    let mac = best_mac(&link.name, entry, observed).filter(|mac| may_change && link.mac != Some(*mac));

    let primary = match made {
        VirtualLink::Bond(Bond { primary: Some(name), .. }) => observed.named(name),
        _ => None,
    };
    let primary = primary.filter(|member| member.master == Some(link.index)).map(|member| member.index);
    let options = options::lacking(made, primary, link.options.as_ref());
    let tuning = options.map(|options| Change::Tune { kind: made.kind(), options });
    [label, mac.map(Change::SetMac), tuning].into_iter().flatten().collect()
}

/// The kernel would pick at random, or by which member came first, and DHCP would see a new machine at each boot.
fn best_mac(name: &str, entry: &Interface, observed: &Observed) -> Option<Mac> {
    let members = match entry.made.as_ref()? {
        VirtualLink::Vlan(_) | VirtualLink::Wireguard(_) => return None,
        VirtualLink::Bond(bond) if bond.get(BondOption::FailOverMac) == MAC_FOLLOWS_MEMBER => return None,
        made => made.members(),
    };
    let listed = members.iter().filter_map(|member| observed.named(member.name()?));
    let index = observed.named(name).map(|link| link.index);
    let others = observed.links.iter().filter(|link| link.physical && index.is_some() && link.master == index);
    let first_member = listed.chain(others).filter(|link| !link.loopback).find_map(Link::own_mac);
    Some(entry.hardware_addr.or(first_member).unwrap_or_else(|| derived_mac(name, observed)))
}

/// A locally administered address that is the same at each boot, and differs between machines.
fn derived_mac(name: &str, observed: &Observed) -> Mac {
    let card = observed.links.iter().find(|link| link.physical).and_then(|link| link.permanent_mac.or(link.own_mac()));
    let digest = Sha256::digest(format!("{} {name}", mac_text(card)));
    [0x02, digest[0], digest[1], digest[2], digest[3], digest[4]]
}
