//! The rules between links: what can be a member of what, and what can lie on top of what.

use std::collections::{BTreeMap, BTreeSet};

use super::Described;
use crate::cursor::Cursor;
use crate::{Interface, LinkAlias, LinkMatch, VirtualLink};

/// The kernel's limit on links that lie on one another.
const TALLEST_STACK: usize = 8;

/// `upper` is a VLAN on `lower`, or else its bond or bridge.
struct Layer<'a> {
    upper: &'a str,
    lower: &'a LinkMatch,
    is_vlan: bool,
    cursor: &'a Cursor<'a>,
}

pub(super) fn check<'a>(all: &'a [Described<'a>], aliases: &[LinkAlias]) {
    let all: Vec<_> = all.iter().filter(|(interface, _)| !interface.ignore).collect();
    let (mut made, mut vlans) = (BTreeMap::new(), BTreeSet::new());
    for (interface, cursor) in &all {
        let Some(link) = &interface.made else { continue };
        if let VirtualLink::Vlan(vlan) = link
            && !vlans.insert((&vlan.parent, vlan.id, vlan.service_tag))
        {
            cursor.error(format_args!("the parent already has VLAN {}; keep one", vlan.id));
        } else if let Some(name) = interface.link.name()
            && (made.insert(name, interface).is_some() || aliases.iter().any(|alias| alias.name == name))
        {
            cursor.error(format_args!("another link or an alias is named {name}; rename one"));
        }
    }
    let kind = |name: Option<&str>| Some(made.get(name?)?.made.as_ref()?.kind());

    let layers: Vec<_> = all.iter().flat_map(|(interface, cursor)| layers(interface, cursor)).collect();
    let mut masters = BTreeMap::new();
    for Layer { upper, lower, is_vlan, cursor } in &layers {
        let name = lower.name().unwrap_or("a selected link");
        match (kind(Some(upper)), kind(lower.name())) {
            (_, Some("wireguard")) => {
                cursor.error(format_args!("{name} is a WireGuard link, which carries no Ethernet frames"))
            }
            (Some("bridge"), Some("bridge")) => {
                cursor.error(format_args!("{name} is a bridge, which cannot be a port of another"))
            }
            _ => {}
        }
        if let Some(other) = (!is_vlan).then(|| masters.insert(*lower, *upper)).flatten().filter(|other| other != upper)
        {
            cursor.error(format_args!("{name} is a member of both {other} and {upper}; a link can be in only one"));
        }
    }
    check_height(&layers);

    for (interface, cursor) in &all {
        if let Some(master) = masters.get(&interface.link).filter(|_| interface.has_addressing()) {
            cursor.warn(format_args!(
                "the link is a member of {master}, so its addresses, routes and DHCP have no effect"
            ));
        }
        if kind(interface.bridge.as_deref()).is_some_and(|kind| kind != "bridge") {
            cursor.get("bridgePort.master").error("this link is not a bridge");
        }
        if kind(interface.link.name()) == Some("wireguard") && (interface.dhcp.is_some() || interface.dhcp6.is_some()) {
            cursor.error("DHCP cannot run on a WireGuard link; give it addresses");
        }
        if let Some(VirtualLink::Vlan(vlan)) = &interface.made
            && let Some(limit) = all.iter().find_map(|(parent, _)| parent.mtu.filter(|_| parent.link == vlan.parent))
            && interface.mtu.is_some_and(|mtu| mtu > limit)
        {
            cursor.get("mtu").error(format_args!("a VLAN's MTU cannot be above its parent's, which is {limit}"));
        }
    }
}

fn layers<'a>(interface: &'a Interface, cursor: &'a Cursor<'a>) -> Vec<Layer<'a>> {
    let layer = |upper, lower, is_vlan| Layer { upper, lower, is_vlan, cursor };
    let mut layers = Vec::from_iter(interface.bridge.as_deref().map(|bridge| layer(bridge, &interface.link, false)));
    match (interface.link.name(), &interface.made) {
        (Some(name), Some(VirtualLink::Vlan(vlan))) => layers.push(layer(name, &vlan.parent, true)),
        (Some(name), Some(link)) => layers.extend(link.members().iter().map(|member| layer(name, member, false))),
        _ => {}
    }
    layers
}

/// Takes the top layers off, one round after another. What never comes off is a cycle, or lies beneath one.
fn check_height(layers: &[Layer]) {
    let mut left: Vec<_> = layers.iter().collect();
    for _ in 1..TALLEST_STACK {
        let covered: BTreeSet<_> = left.iter().filter_map(|layer| layer.lower.name()).collect();
        left.retain(|layer| covered.contains(layer.upper));
    }
    let uppers: BTreeSet<_> = left.iter().map(|layer| layer.upper).collect();
    let is_inside = |layer: &&&Layer| layer.lower.name().is_some_and(|lower| uppers.contains(lower));
    if let Some(Layer { upper, cursor, .. }) = left.iter().find(is_inside).or(left.first()) {
        cursor.error(format_args!("{upper} lies on top of itself, or in a stack of more than {TALLEST_STACK} links"));
    }
}
