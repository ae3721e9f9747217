//! A bond's members and options.

use std::net::IpAddr;

use super::{Form, device_selector, link_name, named_links};
use crate::cursor::Cursor;
use crate::lower::values::{address, distinct};
use crate::model::{BOND_OPTIONS, Values};
use crate::{Bond, BondOption, LinkMatch, VirtualLink, parse_mac};

pub(super) fn bond(cursor: &Cursor, form: Form) -> VirtualLink {
    let selector = |item: &Cursor| {
        device_selector(item).map(LinkMatch::Selector).or_else(|| item.refuse("expected at least one field"))
    };
    let listed = cursor.get(if form == Form::Legacy { "interfaces" } else { "links" });
    let target_keys = ["arpIPTarget", "arpIpTargets", "nsIp6Targets"].map(|key| cursor.get(key));
    let mut bond = Bond {
        members: [named_links(&listed), cursor.get("deviceSelectors").list(selector)].concat(),
        options: BOND_OPTIONS
            .iter()
            .filter_map(|(option, names, values)| {
                Some((*option, value(&cursor.get(names[form as usize]), *option, *values, form)?))
            })
            .collect(),
        targets: distinct(target_keys.iter().flat_map(|key| key.list(target))),
        primary: link_name(&cursor.get("primary")),
        actor_system: cursor.get("adActorSystem").parse_with(parse_mac),
    };
    if listed.items().is_empty() && cursor.get("deviceSelectors").items().is_empty() {
        listed.error("a bond needs at least one member");
    }

    let asked = bond.clone();
    for (dropped, reason) in cursor.accept(bond.settle()).unwrap_or_default() {
        for (_, names, _) in BOND_OPTIONS.iter().filter(|(option, ..)| *option == dropped) {
            cursor.get(names[form as usize]).warn(format_args!("has no effect: {reason}"));
        }
    }
    for key in target_keys.iter().filter(|key| bond.targets.is_empty() && !key.items().is_empty()) {
        key.warn("has no effect: the ARP monitor is off");
    }
    for (key, dropped) in
        [("primary", asked.primary != bond.primary), ("adActorSystem", asked.actor_system != bond.actor_system)]
    {
        if dropped {
            cursor.get(key).warn(format_args!("has no effect in the mode {}", bond.mode()));
        }
    }
    VirtualLink::Bond(bond)
}

fn value(cursor: &Cursor, option: BondOption, values: Values, form: Form) -> Option<u32> {
    match values {
        _ if option == BondOption::UseCarrier => cursor.boolean().map(u32::from),
        // Talos 1.11 takes 0 as not set.
        Values::UpTo(most) if form == Form::Legacy => cursor.nonzero(0..=most.into()),
        Values::UpTo(most) => cursor.integer(0..=most.into()),
        Values::OneOf(_) => cursor.parse_with(|text| values.parse(text)),
    }
}

fn target(cursor: &Cursor) -> Option<IpAddr> {
    let target = address(cursor)?;
    if target.is_unspecified() || target.is_multicast() || target.is_loopback() {
        return cursor.refuse("expected a neighbour's address");
    }
    Some(target)
}
