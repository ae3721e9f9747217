//! Choosing the addresses by which the node is known.

use std::cmp::Reverse;
use std::net::IpAddr;

use corten_config::AddressOrder;
use ipnet::IpNet;

use super::NodeAddress;
use super::kernel::{Observed, ObservedAddress};
use super::settings::LinkSettings;

const ETHERNET_MTU: u32 = 1500;

pub struct Inputs<'a> {
    pub settings: &'a [LinkSettings],
    pub observed: &'a Observed,
    /// The pod and service subnets.
    pub excluded: &'a [IpNet],
    /// The links that have a carrier and have only just begun to ask for a lease.
    pub asking: &'a [u32],
    pub previous: Option<IpAddr>,
    pub order: Option<AddressOrder>,
}

/// Lower is better: an IPv4 default route, then an IPv6 one, each by metric.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WayOut {
    Ipv4(u32),
    Ipv6(u32),
    None,
    /// A dummy link or a tunnel without a default route.
    Aside,
    Loopback,
}

pub fn choose(inputs: &Inputs) -> NodeAddress {
    let mut links: Vec<_> = inputs.settings.iter().map(|own| rank(own, inputs)).collect();
    // The sort is stable, and the settings are ordered by name.
    links.sort_by_key(|(way_out, ..)| *way_out);
    let candidates: Vec<_> =
        links.iter().flat_map(|(way_out, own, addresses)| addresses.iter().map(|ip| (*way_out, *own, *ip))).collect();

    let best = candidates.first();
    let asking = inputs.settings.iter().filter(|own| inputs.asking.contains(&own.link.index));
    let mut hopes = asking.filter_map(|own| Some(WayOut::Ipv4(own.wanted.dhcp.as_ref()?.route_metric)));
    let may_be_outranked = hopes.any(|hope| best.is_some_and(|(way_out, ..)| hope < *way_out));
    let chosen = if may_be_outranked { candidates.iter().find(|(.., ip)| Some(*ip) == inputs.previous) } else { best };

    let is_ipv4 = chosen.is_none_or(|(.., ip)| ip.is_ipv4());
    NodeAddress {
        primary: chosen.map(|(.., ip)| *ip),
        primary_link: chosen.map(|(_, own, _)| own.link.name.clone()),
        mtu: chosen.map_or(ETHERNET_MTU, |(_, own, _)| own.link.mtu),
        has_default_route: inputs
            .observed
            .routes
            .iter()
            .any(|seen| seen.route.is_default() && seen.route.is_ipv4() == is_ipv4),
        all: candidates.iter().map(|(.., ip)| *ip).collect(),
    }
}

/// How good a way out the link is, and its addresses, best first.
fn rank<'a>(own: &'a LinkSettings, inputs: &Inputs) -> (WayOut, &'a LinkSettings, Vec<IpAddr>) {
    let is_candidate = |seen: &&ObservedAddress| {
        let address = seen.address.address;
        // A single address that someone else added is a virtual IP, which moves between nodes.
        let floats = !seen.ours && address.prefix_len() == address.max_prefix_len();
        let is_excluded = inputs.excluded.iter().any(|subnet| subnet.contains(&address.addr()));
        seen.address.link == own.link.index && seen.usable && !floats && !is_excluded
    };
    let mut addresses: Vec<_> = inputs.observed.addresses.iter().filter(is_candidate).collect();

    // A default route is no way out without an address of its family, as after a bare router advertisement.
    let has_family = |ipv4| addresses.iter().any(|seen| seen.address.address.addr().is_ipv4() == ipv4);
    let routes = inputs.observed.routes.iter().map(|seen| seen.route);
    let default = routes
        .filter(|route| route.link == own.link.index && route.is_default() && has_family(route.is_ipv4()))
        .min_by_key(|route| (!route.is_ipv4(), route.metric));
    let way_out = match default {
        Some(route) if route.is_ipv4() => WayOut::Ipv4(route.metric),
        Some(route) => WayOut::Ipv6(route.metric),
        None if own.link.loopback => WayOut::Loopback,
        None if matches!(own.link.kind.as_deref(), Some("dummy" | "wireguard")) => WayOut::Aside,
        None => WayOut::None,
    };

    addresses.sort_by_key(|seen| {
        let (subnet, ip) = (seen.address.address, seen.address.address.addr());
        let is_source = default.is_some_and(|route| match route.source {
            Some(source) => source == ip,
            None => route.gateway.is_some_and(|gateway| subnet.contains(&gateway)),
        });
        // IPv4 stays oldest first. The kernel lists IPv6 newest first, which would move the choice.
        (ip.is_ipv6(), !is_source, ip.is_ipv6().then_some((!seen.ours, ip)))
    });
    let subnet = |seen: &ObservedAddress| seen.address.address;
    match inputs.order {
        Some(AddressOrder::Lowest) => addresses.sort_by_key(|seen| subnet(seen).addr()),
        // A subnet ends no later than one that holds it.
        Some(AddressOrder::MostSpecific) => {
            addresses.sort_by_key(|seen| {
                (subnet(seen).broadcast(), Reverse(subnet(seen).prefix_len()), subnet(seen).addr())
            });
        }
        None => {}
    }
    (way_out, own, addresses.iter().map(|seen| seen.address.address.addr()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::kernel::{Address, Link, ObservedRoute, Route};
    use crate::network::settings::assign;
    use crate::network::tests::{ethernet, ip};

    /// Links 0 and 1 run DHCP, and link 2 is a pod bridge. Addresses with `!` are not ours.
    fn pick(
        addresses: &[(u32, &str)],
        defaults: &[(u32, &str)],
        asking: &[u32],
        previous: Option<&str>,
    ) -> NodeAddress {
        let address = |&(link, text): &(u32, &str)| ObservedAddress {
            address: Address { link, address: text.trim_start_matches('!').parse().unwrap() },
            ours: !text.starts_with('!'),
            usable: true,
            priority: 0,
        };
        let route = |&(link, to): &(u32, &str)| ObservedRoute {
            route: Route::on_link(link, to.parse().unwrap(), 1024 + link),
            ours: true,
        };
        let observed = Observed {
            links: vec![ethernet(0), ethernet(1), Link { physical: false, ..ethernet(2) }],
            addresses: addresses.iter().map(address).collect(),
            routes: defaults.iter().map(route).collect(),
        };
        let settings = &assign(&Default::default(), &observed.links, true);
        let excluded = &["10.96.0.0/12".parse().unwrap()];
        choose(&Inputs { settings, observed: &observed, excluded, asking, previous: previous.map(ip), order: None })
    }

    const BOTH: [(u32, &str); 2] = [(0, "10.0.0.2/24"), (1, "10.0.1.2/24")];

    #[test]
    fn the_default_route_decides_and_then_the_name() {
        let routed = pick(&BOTH, &[(1, "0.0.0.0/0")], &[], None);
        assert_eq!((routed.primary_link.as_deref(), routed.has_default_route), (Some("eth1"), true));
        assert_eq!(routed.all, [ip("10.0.1.2"), ip("10.0.0.2")]);
        let isolated = pick(&BOTH, &[(1, "::/0")], &[], None);
        assert_eq!((isolated.primary, isolated.has_default_route), (Some(ip("10.0.0.2")), false));
    }

    #[test]
    fn bridges_service_addresses_and_virtual_ips_are_never_picked() {
        let addresses =
            [(2, "!10.244.0.1/24"), (0, "!10.96.0.1/12"), (0, "!10.0.0.100/32"), (0, "fd00::2/64"), BOTH[0]];
        assert_eq!(pick(&addresses, &[], &[], None).all, [ip("10.0.0.2"), ip("fd00::2")]);
    }

    #[test]
    fn only_a_better_link_that_is_still_asking_holds_back_the_choice() {
        let (second, its_route) = (&BOTH[1..], &[(1, "0.0.0.0/0")]);
        assert_eq!(pick(second, its_route, &[0], None).primary, None);
        assert_eq!(pick(second, its_route, &[0], Some("10.0.1.2")).primary, Some(ip("10.0.1.2")));
        assert_eq!(pick(second, its_route, &[], None).primary, Some(ip("10.0.1.2")));
        assert_eq!(pick(&BOTH[..1], &[(0, "0.0.0.0/0")], &[1], None).primary, Some(ip("10.0.0.2")));
    }
}
