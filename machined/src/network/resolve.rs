//! From the config's names, aliases and selectors to the links that the kernel has.

use std::collections::BTreeMap;

use corten_config::{Interface, LinkAlias, LinkMatch, VirtualLink, vlan_name};

use super::LinkStatus;
use super::kernel::Link;
use crate::runtime::Store;

/// Every name here is the kernel's.
#[derive(Debug, Default)]
pub struct Resolved {
    /// One for each link that is described, and that exists or is to be made. It lists only members that exist.
    pub entries: BTreeMap<String, Interface>,
    /// The bond or bridge of each member.
    pub masters: BTreeMap<String, String>,
    /// What the config names and the machine lacks, described for a person.
    pub missing: Vec<String>,
    /// What cannot be done, and why.
    pub conflicts: Vec<(String, String)>,
}

/// The kernel's name for the first link that matches.
pub fn link_name(store: &Store, wanted: &LinkMatch) -> Option<String> {
    let mut links: Vec<_> = store.list::<LinkStatus>().into_iter().map(|(_, status)| status.link.clone()).collect();
    links.sort_by_cached_key(Link::order);
    matching(wanted, &links).first().map(|link| link.name.clone())
}

fn matching<'a>(wanted: &LinkMatch, links: &'a [Link]) -> Vec<&'a Link> {
    let named = |name: &str| links.iter().find(|link| link.name == name);
    let selected = |selector: &corten_config::DeviceSelector| {
        Vec::from_iter(links.iter().filter(|link| selector.matches(&link.facts())))
    };
    match wanted {
        LinkMatch::Name(name) => {
            let aliased = links.iter().find(|link| link.aliases.contains(name));
            Vec::from_iter(
                aliased.or(named(name)).or_else(|| links.iter().find(|link| link.udev_names().contains(name))),
            )
        }
        LinkMatch::Selector(selector) => selected(selector),
        LinkMatch::VlanOf(selector, id) => {
            selected(selector).into_iter().filter_map(|parent| named(&vlan_name(&parent.name, *id))).collect()
        }
        LinkMatch::First => Vec::from_iter(links.iter().find(|link| link.physical)),
    }
}

/// An alias stays with the link that `held` names while that matches, so plugging in a card takes no address away.
/// Gives the aliases that match several links, with the complaint.
pub fn give_aliases(
    aliases: &[LinkAlias],
    links: &mut [Link],
    held: &mut BTreeMap<String, u32>,
) -> Vec<(String, String)> {
    let (earlier, mut conflicts) = (std::mem::take(held), Vec::new());
    for LinkAlias { name, selector } in aliases {
        let mut matches: Vec<_> =
            links.iter_mut().filter(|link| link.physical && selector.matches(&link.facts())).collect();
        if matches.len() > 1 {
            let names = Vec::from_iter(matches.iter().map(|link| link.name.as_str())).join(", ");
            conflicts.push((format!("the alias {name}"), format!("it matches {names}; make it match one link")));
            matches.retain(|link| earlier.get(name) == Some(&link.index));
        }
        if let Some(link) = matches.pop() {
            link.aliases.push(name.clone());
            held.insert(name.clone(), link.index);
        }
    }
    conflicts
}

/// `arguments` are the interfaces from the kernel's arguments, which fill in what the config leaves open.
pub fn resolve(configured: &[Interface], arguments: &[Interface], links: &[Link]) -> Resolved {
    let mut resolved = Resolved::default();
    resolved.entries = resolved.gather(configured, links);
    for (name, fallback) in resolved.gather(arguments, links) {
        let entry = match resolved.entries.remove(&name) {
            Some(entry) => fill_in(entry, fallback),
            None => fallback,
        };
        resolved.entries.insert(name, entry);
    }
    for member in resolved.masters.keys() {
        resolved.entries.entry(member.clone()).or_insert_with(|| Interface::named(member)).ignore = false;
    }
    resolved
}

impl Resolved {
    fn gather(&mut self, interfaces: &[Interface], links: &[Link]) -> BTreeMap<String, Interface> {
        let mut entries = BTreeMap::new();
        for interface in interfaces {
            for (name, mut entry) in self.instances(interface, links) {
                if entry.made.is_some() && links.iter().any(|link| link.name == name && !link.ours) {
                    self.conflicts
                        .push((name, "a link that the config did not make has this name; choose another".into()));
                    continue;
                }
                self.claim_members(&name, &mut entry, links);
                let entry = match entries.remove(&name) {
                    Some(earlier) => merge(earlier, entry),
                    None => entry,
                };
                entries.insert(name, entry);
            }
        }
        entries
    }

    /// The entry once for each link that it stands for.
    fn instances(&mut self, interface: &Interface, links: &[Link]) -> Vec<(String, Interface)> {
        let instance = |name: &str| (name.to_owned(), interface.clone());
        match (&interface.link, &interface.made) {
            (link, _) if interface.ignore => matching(link, links).iter().map(|link| instance(&link.name)).collect(),
            (link, Some(VirtualLink::Vlan(vlan))) => {
                let parents = self.find(&vlan.parent, links);
                let on = |parent: &String| {
                    let name = link.name().map_or_else(|| vlan_name(parent, vlan.id), str::to_owned);
                    let vlan = corten_config::Vlan { parent: LinkMatch::Name(parent.clone()), ..vlan.clone() };
                    (name, Interface { made: Some(VirtualLink::Vlan(vlan)), ..interface.clone() })
                };
                parents.iter().map(on).collect()
            }
            (LinkMatch::Name(name), Some(_)) => vec![instance(name)],
            (link, _) => self.find(link, links).iter().map(|name| instance(name)).collect(),
        }
    }

    fn find(&mut self, wanted: &LinkMatch, links: &[Link]) -> Vec<String> {
        let found: Vec<_> = matching(wanted, links).iter().map(|link| link.name.clone()).collect();
        let description = match wanted {
            LinkMatch::Name(name) => format!("a link named {name}"),
            LinkMatch::First => "a physical link".to_owned(),
            _ => "a link that matches a deviceSelector (see `osctl get links -o yaml`)".to_owned(),
        };
        if found.is_empty() && !self.missing.contains(&description) {
            self.missing.push(description);
        }
        found
    }

    fn claim_members(&mut self, name: &str, entry: &mut Interface, links: &[Link]) {
        if let Some(bridge) = &entry.bridge {
            for bridge in self.find(&LinkMatch::Name(bridge.clone()), links) {
                self.claim(name, &bridge);
            }
        }
        let members = match &mut entry.made {
            Some(VirtualLink::Bond(bond)) => {
                let primary =
                    bond.primary.clone().and_then(|primary| self.find(&LinkMatch::Name(primary), links).pop());
                bond.primary = primary.or(bond.primary.take());
                &mut bond.members
            }
            Some(VirtualLink::Bridge(bridge)) => &mut bridge.members,
            _ => return,
        };
        let found: Vec<_> = members.iter().flat_map(|member| self.find(member, links)).collect();
        *members = found.into_iter().filter(|member| self.claim(member, name)).map(LinkMatch::Name).collect();
    }

    /// The first claim holds.
    fn claim(&mut self, member: &str, master: &str) -> bool {
        let holder = self.masters.entry(member.to_owned()).or_insert_with(|| master.to_owned());
        if holder != master {
            self.conflicts
                .push((member.to_owned(), format!("it is a member of {holder}, and cannot join {master} too")));
        }
        holder == master
    }
}

/// Lists add up, and otherwise the later entry wins.
fn merge(earlier: Interface, later: Interface) -> Interface {
    Interface {
        link: later.link,
        addresses: [earlier.addresses, later.addresses].concat(),
        priorities: earlier.priorities.into_iter().chain(later.priorities).collect(),
        routes: [earlier.routes, later.routes].concat(),
        mtu: later.mtu.or(earlier.mtu),
        dhcp: later.dhcp.or(earlier.dhcp),
        dhcp6: later.dhcp6.or(earlier.dhcp6),
        ignore: earlier.ignore || later.ignore,
        made: later.made.or(earlier.made),
        hardware_addr: later.hardware_addr.or(earlier.hardware_addr),
        bridge: later.bridge.or(earlier.bridge),
        up: later.up.or(earlier.up),
        multicast: later.multicast.or(earlier.multicast),
    }
}

/// An entry that only sets an MTU, say, must not cost the link the address from `ip=`.
fn fill_in(entry: Interface, mut fallback: Interface) -> Interface {
    for (ipv4, leased) in [(true, entry.dhcp.is_some()), (false, entry.dhcp6.is_some())] {
        if leased || entry.addresses.iter().any(|address| address.addr().is_ipv4() == ipv4) {
            fallback.addresses.retain(|address| address.addr().is_ipv4() != ipv4);
            fallback.routes.retain(|route| route.destination.addr().is_ipv4() != ipv4);
            *if ipv4 { &mut fallback.dhcp } else { &mut fallback.dhcp6 } = None;
        }
    }
    merge(Interface { ignore: false, ..fallback }, entry)
}
