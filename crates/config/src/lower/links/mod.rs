//! `machine.network.interfaces` and the link documents, read into one list.

mod addressing;
mod bond;
mod ethernet;
mod stacking;
mod wireguard;

use std::collections::HashMap;

pub(super) use ethernet::ethernet;

use super::Documents;
use super::values::{distinct, glob};
use crate::cursor::Cursor;
use crate::model::check_new_link_name;
use crate::{Bridge, DeviceSelector, Glob, Interface, LinkAlias, LinkMatch, VirtualLink, Vlan, parse_mac, vlan_name};
use addressing::{dhcp_document, document_addressing, legacy_addressing};

const LINK_KINDS: [&str; 6] =
    ["LinkConfig", "DummyLinkConfig", "BondConfig", "BridgeConfig", "VLANConfig", "WireguardConfig"];

/// The two ways to write a link: under `machine.network.interfaces`, and as a document.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Legacy = 1,
    Document = 2,
}

/// With the place that errors about it point at.
type Described<'a> = (Interface, Cursor<'a>);

pub(super) fn aliases(documents: &Documents) -> Vec<LinkAlias> {
    let alias = |document: &Cursor| {
        let (name, selector) = (link_name(&document.get("name")), document.get("selector.match").required().parse());
        Some(LinkAlias { name: name?, selector: selector? })
    };
    documents.of_kind("LinkAliasConfig").filter_map(|document| document.alone(alias)).collect()
}

pub(super) fn interfaces<'a>(legacy: &Cursor<'a>, documents: &Documents<'a>, aliases: &[LinkAlias]) -> Vec<Interface> {
    let (mut all, mut vlans, mut by_name) = (Vec::<Described>::new(), Vec::new(), HashMap::new());
    for item in legacy.get("interfaces").items() {
        let interface = legacy_interface(&item);
        let own = item.get("vlans").items().into_iter();
        vlans.extend(own.filter_map(|vlan| Some((vlan.alone(|vlan| legacy_vlan(vlan, interface.as_ref()))?, vlan))));
        all.extend(interface.map(|interface| (interface, item)));
    }
    for kind in LINK_KINDS {
        all.extend(
            documents
                .of_kind(kind)
                .filter_map(|document| Some((document.alone(|document| link_document(kind, document))?, document))),
        );
    }
    for (index, (interface, cursor)) in all.iter().enumerate() {
        if interface.link.name().is_some_and(|name| by_name.insert(name.to_owned(), index).is_some()) {
            cursor.error("this link is already described; keep one description");
        }
    }
    all.extend(vlans);
    for kind in ["DHCPv4Config", "DHCPv6Config"] {
        for document in documents.of_kind(kind) {
            let dhcp = dhcp_document(&document);
            let Some(name) = link_name(&document.get("name")) else { continue };
            let index = *by_name.entry(name).or_insert_with_key(|name| {
                all.push((Interface::named(name), document.clone()));
                all.len() - 1
            });
            let interface = &mut all[index].0;
            let client = if kind == "DHCPv4Config" { &mut interface.dhcp } else { &mut interface.dhcp6 };
            if client.replace(dhcp).is_some() || interface.ignore {
                document.error("machine.network.interfaces already runs DHCP on this link, or ignores it; keep one");
            }
        }
    }
    legacy.alone(|_| {
        stacking::check(&all, aliases);
        Some(())
    });
    all.into_iter().map(|(interface, _)| interface).collect()
}

fn legacy_interface(cursor: &Cursor) -> Option<Interface> {
    let name = cursor.get("interface");
    let link = match (name.is_set(), device_selector(&cursor.get("deviceSelector"))) {
        (true, None) => link_name(&name).map(LinkMatch::Name),
        (false, Some(selector)) => Some(LinkMatch::Selector(selector)),
        _ => cursor.refuse("expected either `interface` or a `deviceSelector` with at least one field"),
    };
    let made = cursor.alone(legacy_kind);
    let bridge = cursor.get("bridgePort.master").alone(link_name);
    let interface = Interface { made, bridge, ..legacy_addressing(cursor) };
    let ignore = cursor.get("ignore").is_true();
    if ignore && interface != Interface::new(LinkMatch::First) {
        cursor.get("ignore").warn("the link is left alone, so its other settings have no effect");
    }
    Some(Interface { link: link?, ignore, ..interface })
}

fn legacy_kind(cursor: &Cursor) -> Option<VirtualLink> {
    let section = |key| Some(cursor.get(key)).filter(Cursor::is_set);
    let kinds = [
        cursor.get("dummy").is_true().then_some(VirtualLink::Dummy),
        section("bond").map(|bond| bond::bond(&bond, Form::Legacy)),
        section("bridge").map(|section| bridge(&section, "interfaces", "vlan.vlanFiltering")),
        section("wireguard").and_then(|section| wireguard::wireguard(&section)),
    ];
    let mut kinds = kinds.into_iter().flatten();
    let (made, name) = (kinds.next()?, cursor.get("interface"));
    if kinds.next().is_some() {
        cursor.error("a link is only one of `bond`, `bridge`, `wireguard` and `dummy`; keep one");
    }
    if !name.is_set() {
        cursor.error("a new link needs a name in `interface`; a `deviceSelector` finds only links that exist");
    }
    name.parse_with(check_new_link_name).map(|()| made)
}

fn legacy_vlan(cursor: &Cursor, parent: Option<&Interface>) -> Option<Interface> {
    let (id, addressing) = (vlan_id(&cursor.get("vlanId")), legacy_addressing(cursor));
    let (id, parent) = (id?, parent.filter(|parent| !parent.ignore)?.link.clone());
    let link = match &parent {
        LinkMatch::Selector(selector) => LinkMatch::VlanOf(selector.clone(), id),
        named => LinkMatch::Name(vlan_name(named.name()?, id)),
    };
    Some(Interface { link, made: Some(VirtualLink::Vlan(Vlan { parent, id, service_tag: false })), ..addressing })
}

fn link_document(kind: &str, cursor: &Cursor) -> Option<Interface> {
    let made = match kind {
        "DummyLinkConfig" => Some(VirtualLink::Dummy),
        "BondConfig" => Some(bond::bond(cursor, Form::Document)),
        "BridgeConfig" => Some(bridge(cursor, "links", "vlan.filtering")),
        "VLANConfig" => vlan_document(cursor),
        "WireguardConfig" => wireguard::wireguard(cursor),
        _ => None,
    };
    if kind != "LinkConfig" {
        cursor.get("name").parse_with(check_new_link_name);
    }
    let interface = Interface {
        made,
        hardware_addr: cursor.get("hardwareAddr").parse_with(parse_mac),
        up: cursor.get("up").boolean(),
        multicast: cursor.get("multicast").boolean(),
        ..document_addressing(cursor)
    };
    Some(Interface { link: LinkMatch::Name(link_name(&cursor.get("name"))?), ..interface })
}

fn vlan_document(cursor: &Cursor) -> Option<VirtualLink> {
    let (id, parent) = (vlan_id(&cursor.get("vlanID")), link_name(cursor.get("parent").required()));
    let service_tag = cursor.get("vlanMode").text() == Some("802.1ad");
    Some(VirtualLink::Vlan(Vlan { parent: LinkMatch::Name(parent?), id: id?, service_tag }))
}

fn vlan_id(cursor: &Cursor) -> Option<u16> {
    // The schema has reported whatever else is wrong with it.
    match cursor.required().integer(0..=4094)? {
        0 => cursor.refuse("a VLAN's number is from 1 to 4094"),
        id => Some(id),
    }
}

fn bridge(cursor: &Cursor, members_key: &str, filtering_key: &str) -> VirtualLink {
    VirtualLink::Bridge(Bridge {
        members: named_links(&cursor.get(members_key)),
        stp: cursor.get("stp.enabled").is_true(),
        vlan_filtering: cursor.get(filtering_key).is_true(),
    })
}

fn named_links(cursor: &Cursor) -> Vec<LinkMatch> {
    distinct(cursor.list(link_name)).into_iter().map(LinkMatch::Name).collect()
}

pub(super) fn link_name(cursor: &Cursor) -> Option<String> {
    cursor.parse_with(|name| {
        let valid = name.len() <= 127 && name.chars().all(|c| c.is_ascii_graphic() && !"/:".contains(c));
        valid.then(|| name.to_owned()).ok_or("expected a link's name, such as eth0")
    })
}

pub(super) fn device_selector(cursor: &Cursor) -> Option<DeviceSelector> {
    let lower_case = |key| cursor.get(key).text().map(|text| Glob(text.to_ascii_lowercase()));
    let selector = DeviceSelector {
        bus_path: glob(&cursor.get("busPath")),
        hardware_addr: lower_case("hardwareAddr"),
        permanent_addr: lower_case("permanentAddr"),
        pci_id: lower_case("pciID"),
        driver: glob(&cursor.get("driver")),
        physical: cursor.get("physical").boolean(),
    };
    (selector != DeviceSelector::default()).then_some(selector)
}
