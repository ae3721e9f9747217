//! From settings, leases and requests to the state that the kernel should have.

use std::collections::BTreeMap;

use corten_config::DEFAULT_ROUTE_METRIC;
use ipnet::IpNet;

use super::dhcp::Lease;
use super::dhcp6::Lease6;
use super::kernel::{Address, Link, Observed, Route};
use super::memory::Memory;
use super::plan::Desired;
use super::settings::LinkSettings;

/// The kernel lowers a larger route MTU to this.
const LARGEST_ROUTE_MTU: u32 = 65520;

/// It notes in `memory` what it overrides, to want that back when the config lets go.
pub fn desired(settings: &[LinkSettings], memory: &mut Memory, observed: &Observed) -> Desired {
    let mut desired = Desired::default();
    for own in settings {
        add_link(&mut desired, own, memory.leases.get(&own.link.index), memory.leases6.get(&own.link.index));
        // The kernel lowers a VLAN's MTU with its parent's, but would raise it only at the next boot.
        if let Some(parent) = own.link.parent.filter(|_| own.link.ours).and_then(|parent| observed.link(parent)) {
            desired.mtus.entry(own.link.index).or_insert(parent.mtu);
        }
    }
    restore(&mut desired.mtus, &mut memory.former_mtus, observed, |link| link.mtu);
    restore(&mut desired.multicast, &mut memory.former_multicast, observed, |link| link.multicast);
    // A bond sets the MTU of its members.
    desired.mtus.retain(|link, _| observed.link(*link).is_some_and(|link| link.mac_before_bond.is_none()));
    for extra in memory.extra_routes.values() {
        let link = observed.links.iter().find(|link| link.name == extra.link && link.up);
        desired.routes.extend(link.map(|link| Route::on_link(link.index, extra.destination, extra.metric)));
    }
    desired.routes = desired.routes.into_iter().map(as_stored).collect();
    desired
}

/// Wants its former value back for each link whose value we changed and no longer care about.
fn restore<T: Copy + PartialEq>(
    wanted: &mut BTreeMap<u32, T>,
    former: &mut BTreeMap<u32, T>,
    observed: &Observed,
    value: fn(&Link) -> T,
) {
    for link in &observed.links {
        if wanted.get(&link.index).is_some_and(|wanted| *wanted != value(link)) {
            former.entry(link.index).or_insert(value(link));
        }
    }
    former.retain(|index, old| {
        observed.link(*index).is_some_and(|link| value(link) != *old || wanted.contains_key(index))
    });
    for (index, old) in former {
        wanted.entry(*index).or_insert(*old);
    }
}

fn add_link(desired: &mut Desired, own: &LinkSettings, lease: Option<&Lease>, lease6: Option<&Lease6>) {
    let (link, wanted) = (own.link.index, &own.wanted);
    desired.up.insert(link, wanted.up != Some(false));
    desired.multicast.extend(wanted.multicast.map(|on| (link, on)));
    desired
        .priorities
        .extend(wanted.priorities.iter().map(|(&address, &priority)| (Address { link, address }, priority)));
    let leased_mtu = lease.and_then(|lease| lease.mtu).filter(|mtu| own.link.max_mtu.is_none_or(|max| *mtu <= max));
    desired.mtus.extend(wanted.mtu.or(leased_mtu).map(|mtu| (link, mtu)));

    let leased = [lease.map(|lease| lease.address.into()), lease6.map(|lease| IpNet::V6(lease.address.into()))];
    // A link holds an IPv6 address only once, whatever its prefix length.
    let is_static =
        |leased: &IpNet| leased.addr().is_ipv6() && wanted.addresses.iter().any(|own| own.addr() == leased.addr());
    for address in
        wanted.addresses.iter().copied().chain(leased.into_iter().flatten().filter(|leased| !is_static(leased)))
    {
        if !desired.addresses.contains(&Address { link, address }) {
            desired.addresses.push(Address { link, address });
        }
    }

    // The kernel would refuse these until the lease brings the gateway's subnet.
    let awaits_lease = wanted.dhcp.is_some() && lease.is_none();
    let is_reachable = |gateway| wanted.addresses.iter().any(|subnet| subnet.contains(&gateway));
    for route in &wanted.routes {
        let corten_config::Route { destination, gateway, source, metric, mtu, table } = *route;
        if !(awaits_lease && destination.addr().is_ipv4() && !gateway.is_some_and(is_reachable)) {
            desired.routes.insert(Route { link, destination, gateway, source, metric, mtu, table });
        }
    }

    let Some((lease, dhcp)) = lease.zip(wanted.dhcp.as_ref()) else { return };
    let source = Some(lease.address.addr().into());
    let on_link = |destination: IpNet| Route { source, ..Route::on_link(link, destination, dhcp.route_metric) };
    for &(destination, gateway) in &lease.routes {
        desired.routes.insert(Route { gateway: gateway.map(Into::into), ..on_link(destination.into()) });
        // Clouds lease a /32, with a gateway that is on the link but in no subnet of ours.
        let outside = gateway.filter(|gateway| !lease.address.contains(gateway));
        desired.routes.extend(outside.map(|gateway| on_link(IpNet::V4(gateway.into()))));
    }
}

/// The route as the kernel will report it, so that the two compare equal.
fn as_stored(route: Route) -> Route {
    Route {
        destination: route.destination.trunc(),
        gateway: route.gateway.filter(|gateway| !gateway.is_unspecified()),
        source: route.source.filter(|source| !source.is_unspecified()),
        metric: if route.metric == 0 && !route.is_ipv4() { DEFAULT_ROUTE_METRIC } else { route.metric },
        mtu: route.mtu.filter(|mtu| *mtu != 0).map(|mtu| mtu.min(LARGEST_ROUTE_MTU)),
        ..route
    }
}
