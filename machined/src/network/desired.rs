//! From settings, leases and requests to the state that the kernel should have.

use std::collections::BTreeMap;

use corten_config::DEFAULT_ROUTE_METRIC;
use ipnet::IpNet;

use super::ExtraRoute;
use super::dhcp::Lease;
use super::kernel::{Address, Observed, Route};
use super::plan::Desired;
use super::settings::LinkSettings;

/// The kernel lowers a larger route MTU to this.
const LARGEST_ROUTE_MTU: u32 = 65520;

/// `leases` is by link index.
pub fn desired<'a>(
    settings: &[LinkSettings],
    leases: &BTreeMap<u32, Lease>,
    extra_routes: impl Iterator<Item = &'a ExtraRoute>,
    observed: &Observed,
) -> Desired {
    let mut desired = Desired::default();
    for own in settings {
        add_link(&mut desired, own, leases.get(&own.link.index));
    }
    for extra in extra_routes {
        let link = observed.links.iter().find(|link| link.name == extra.link && link.up);
        desired.routes.extend(link.map(|link| Route::on_link(link.index, extra.destination, extra.metric)));
    }
    desired.routes = desired.routes.into_iter().map(as_stored).collect();
    desired
}

/// Wants its former MTU back for each link whose MTU we changed and no longer care about.
pub fn restore_mtus(desired: &mut Desired, former: &mut BTreeMap<u32, u32>, observed: &Observed) {
    for link in &observed.links {
        if desired.mtus.get(&link.index).is_some_and(|mtu| *mtu != link.mtu) {
            former.entry(link.index).or_insert(link.mtu);
        }
    }
    former.retain(|index, mtu| {
        observed.link(*index).is_some_and(|link| link.mtu != *mtu || desired.mtus.contains_key(index))
    });
    for (index, mtu) in former {
        desired.mtus.entry(*index).or_insert(*mtu);
    }
}

fn add_link(desired: &mut Desired, own: &LinkSettings, lease: Option<&Lease>) {
    let link = own.link.index;
    desired.up.insert(link);
    let leased_mtu = lease.and_then(|lease| lease.mtu).filter(|mtu| own.link.max_mtu.is_none_or(|max| *mtu <= max));
    desired.mtus.extend(own.mtu.or(leased_mtu).map(|mtu| (link, mtu)));

    for address in own.addresses.iter().copied().chain(lease.map(|lease| lease.address.into())) {
        if !desired.addresses.contains(&Address { link, address }) {
            desired.addresses.push(Address { link, address });
        }
    }

    // The kernel would refuse these until the lease brings the gateway's subnet.
    let awaits_lease = own.dhcp.is_some() && lease.is_none();
    let is_reachable = |gateway| own.addresses.iter().any(|subnet| subnet.contains(&gateway));
    for route in &own.routes {
        let corten_config::Route { destination, gateway, source, metric, mtu } = *route;
        if !(awaits_lease && destination.addr().is_ipv4() && !gateway.is_some_and(is_reachable)) {
            desired.routes.insert(Route { link, destination, gateway, source, metric, mtu });
        }
    }

    let Some((lease, dhcp)) = lease.zip(own.dhcp) else { return };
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
        link: route.link,
        destination: route.destination.trunc(),
        gateway: route.gateway.filter(|gateway| !gateway.is_unspecified()),
        source: route.source.filter(|source| !source.is_unspecified()),
        metric: if route.metric == 0 && !route.is_ipv4() { DEFAULT_ROUTE_METRIC } else { route.metric },
        mtu: route.mtu.filter(|mtu| *mtu != 0).map(|mtu| mtu.min(LARGEST_ROUTE_MTU)),
    }
}
