//! The steps from what the kernel has to what is wanted.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::kernel::{Address, Observed, Route};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Desired {
    pub up: BTreeMap<u32, bool>,
    pub multicast: BTreeMap<u32, bool>,
    pub mtus: BTreeMap<u32, u32>,
    /// In the order to add them, so that the first in the config is the link's main address.
    pub addresses: Vec<Address>,
    /// Those that are not 0.
    pub priorities: BTreeMap<Address, u32>,
    pub routes: BTreeSet<Route>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    SetMtu {
        link: u32,
        mtu: u32,
    },
    SetUp {
        link: u32,
        up: bool,
    },
    SetMulticast {
        link: u32,
        on: bool,
    },
    /// With its priority.
    AddAddress(Address, u32),
    SetPriority(Address, u32),
    RemoveAddress(Address),
    AddRoute(Route),
    RemoveRoute(Route),
}

impl Action {
    pub fn link(&self) -> u32 {
        match *self {
            Self::SetMtu { link, .. } | Self::SetUp { link, .. } | Self::SetMulticast { link, .. } => link,
            Self::AddAddress(address, _) | Self::SetPriority(address, _) | Self::RemoveAddress(address) => address.link,
            Self::AddRoute(route) | Self::RemoveRoute(route) => route.link,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |route: &Route| {
            let via = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
            format!("route to {}{via}", route.destination)
        };
        match self {
            Self::SetMtu { mtu, .. } => write!(f, "setting MTU {mtu}"),
            Self::SetUp { up, .. } => write!(f, "bringing the link {}", if *up { "up" } else { "down" }),
            Self::SetMulticast { on, .. } => write!(f, "turning multicast {}", if *on { "on" } else { "off" }),
            Self::SetPriority(address, priority) => {
                write!(f, "giving address {} the priority {priority}", address.address)
            }
            Self::AddAddress(address, _) => write!(f, "adding address {}", address.address),
            Self::RemoveAddress(address) => write!(f, "removing address {}", address.address),
            Self::AddRoute(route) => write!(f, "adding the {}", text(route)),
            Self::RemoveRoute(route) => write!(f, "removing the {}", text(route)),
        }
    }
}

/// Only what carries our tag is removed. Something wanted that another program added is left as it is.
pub fn plan(desired: &Desired, observed: &Observed) -> Vec<Action> {
    let mut actions = Vec::new();
    // A VLAN is younger than its parent, and needs that to be up and to have room for its MTU.
    let oldest_first: BTreeMap<_, _> = observed.links.iter().map(|link| (link.index, link)).collect();
    for link in oldest_first.into_values() {
        if let Some(&mtu) = desired.mtus.get(&link.index).filter(|mtu| **mtu != link.mtu) {
            actions.push(Action::SetMtu { link: link.index, mtu });
        }
        if let Some(&on) = desired.multicast.get(&link.index).filter(|on| **on != link.multicast) {
            actions.push(Action::SetMulticast { link: link.index, on });
        }
        if let Some(&up) = desired.up.get(&link.index).filter(|up| **up != link.up) {
            actions.push(Action::SetUp { link: link.index, up });
        }
    }

    let stale_routes = observed.routes.iter().filter(|seen| seen.ours && !desired.routes.contains(&seen.route));
    actions.extend(stale_routes.map(|seen| Action::RemoveRoute(seen.route)));

    // A link that loses its last address loses everybody's routes, so new addresses go in first.
    // The exception is a new prefix length for an IPv6 address, which a link can hold only once.
    let has_address = |wanted: &&Address| observed.addresses.iter().any(|seen| seen.address == **wanted);
    let missing: Vec<_> = desired.addresses.iter().filter(|wanted| !has_address(wanted)).copied().collect();
    let stale = observed.addresses.iter().filter(|seen| seen.ours && !desired.addresses.contains(&seen.address));
    let (in_the_way, replaced): (Vec<_>, Vec<_>) = stale.map(|seen| seen.address).partition(|old| {
        old.address.addr().is_ipv6() && missing.iter().any(|new| new.address.addr() == old.address.addr())
    });
    actions.extend(in_the_way.into_iter().map(Action::RemoveAddress));
    let priority = |address: &Address| desired.priorities.get(address).copied().unwrap_or(0);
    actions.extend(missing.into_iter().map(|address| Action::AddAddress(address, priority(&address))));
    for seen in observed.addresses.iter().filter(|seen| seen.ours && desired.addresses.contains(&seen.address)) {
        match (seen.address, priority(&seen.address)) {
            (_, priority) if priority == seen.priority => {}
            // IPv6 reads a priority of 0 as "no change".
            (address, 0) if address.address.addr().is_ipv6() => {
                actions.extend([Action::RemoveAddress(address), Action::AddAddress(address, 0)]);
            }
            (address, priority) => actions.push(Action::SetPriority(address, priority)),
        }
    }
    actions.extend(replaced.into_iter().map(Action::RemoveAddress));

    let present: BTreeSet<_> = observed.routes.iter().map(|seen| seen.route).collect();
    let mut missing: Vec<_> = desired.routes.difference(&present).copied().collect();
    // A gateway must be reachable before a route can use it.
    missing.sort_by_key(|route| route.gateway.is_some());
    actions.extend(missing.into_iter().map(Action::AddRoute));
    actions
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, btree_set};
    use proptest::prelude::*;

    use super::*;
    use crate::network::kernel::{Link, ObservedAddress, ObservedRoute};
    use crate::network::tests::seeded;

    fn address() -> impl Strategy<Value = Address> {
        let texts = vec!["10.0.0.2/24", "10.0.0.2/16", "10.0.1.2/24", "fd00::2/64", "fd00::3/64"];
        (1..3_u32, prop::sample::select(texts))
            .prop_map(|(link, text)| Address { link, address: text.parse().unwrap() })
    }

    fn route() -> impl Strategy<Value = Route> {
        (1..3_u32, prop::sample::select(vec!["0.0.0.0/0", "10.9.0.0/16"]), 1..3_u32, any::<bool>()).prop_map(
            |(link, to, metric, via)| Route {
                gateway: via.then_some([10, 0, 0, 1].into()),
                ..Route::on_link(link, to.parse().unwrap(), metric)
            },
        )
    }

    prop_compose! {
        fn desired()(
            up in btree_map(1..3_u32, any::<bool>(), 0..3),
            multicast in btree_map(1..3_u32, any::<bool>(), 0..3),
            priorities in btree_map(address(), 1..3_u32, 0..4),
            mtus in btree_map(1..3_u32, 1499..1502_u32, 0..3),
            addresses in btree_set(address(), 0..6),
            routes in btree_set(route(), 0..8),
        ) -> Desired {
            Desired { up, multicast, priorities, mtus, addresses: addresses.into_iter().collect(), routes }
        }
    }

    prop_compose! {
        fn observed()(
            up in any::<[bool; 2]>(),
            addresses in btree_map(address(), any::<bool>(), 0..6),
            routes in btree_map(route(), any::<bool>(), 0..8),
        ) -> Observed {
            Observed {
                links: (1..).zip(up).map(|(index, up)| Link { index, up, mtu: 1500, ..Link::default() }).collect(),
                addresses: addresses.into_iter().map(|(address, ours)| ObservedAddress { address, ours, priority: 1, usable: true }).collect(),
                routes: routes.into_iter().map(|(route, ours)| ObservedRoute { route, ours }).collect(),
            }
        }
    }

    fn apply(mut state: Observed, actions: Vec<Action>) -> Observed {
        for action in actions {
            let link = state.links.iter_mut().find(|link| link.index == action.link()).unwrap();
            match action {
                Action::SetMtu { mtu, .. } => link.mtu = mtu,
                Action::SetUp { up, .. } => link.up = up,
                Action::SetMulticast { on, .. } => link.multicast = on,
                Action::SetPriority(address, priority) => {
                    state.addresses.iter_mut().find(|seen| seen.address == address).unwrap().priority = priority
                }
                Action::AddAddress(address, priority) => {
                    state.addresses.push(ObservedAddress { address, priority, ours: true, usable: true })
                }
                Action::RemoveAddress(address) => state.addresses.retain(|seen| seen.address != address),
                Action::AddRoute(route) => state.routes.push(ObservedRoute { route, ours: true }),
                Action::RemoveRoute(route) => state.routes.retain(|seen| seen.route != route),
            }
        }
        state
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn planning_after_applying_yields_nothing(desired in desired(), before in observed()) {
            let after = apply(before.clone(), plan(&desired, &before));
            prop_assert_eq!(plan(&desired, &after), []);
            prop_assert!(desired.addresses.iter().all(|wanted| after.addresses.iter().any(|seen| seen.address == *wanted)));
            prop_assert!(desired.routes.iter().all(|wanted| after.routes.iter().any(|seen| seen.route == *wanted)));
        }

        #[test]
        fn wanting_nothing_leaves_exactly_what_others_added(desired in desired(), before in observed()) {
            let between = apply(before.clone(), plan(&desired, &before));
            let after = apply(between.clone(), plan(&Desired::default(), &between));
            prop_assert_eq!(after.addresses, Vec::from_iter(before.addresses.into_iter().filter(|seen| !seen.ours)));
            prop_assert_eq!(after.routes, Vec::from_iter(before.routes.into_iter().filter(|seen| !seen.ours)));
        }
    }
}
