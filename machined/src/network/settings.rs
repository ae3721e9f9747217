//! Which parts of the config apply to which link.

use std::collections::BTreeSet;

use corten_config::{Dhcp, Interface, MAIN_TABLE};
use ipnet::IpNet;

use super::kernel::Link;
use super::resolve::Resolved;

/// One of the node's own links: loopback, a physical link, or one that the config names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSettings {
    pub link: Link,
    /// Without what cannot apply to the link as it is now.
    pub wanted: Interface,
    configured: bool,
}

/// The links that we manage, in the order of `links`.
pub fn assign(resolved: &Resolved, links: &[Link], default_dhcp: bool) -> Vec<LinkSettings> {
    let mut settings: Vec<_> = links.iter().filter_map(|link| of_link(resolved, link, default_dhcp)).collect();
    separate_metrics(&mut settings);
    settings
}

fn of_link(resolved: &Resolved, link: &Link, default_dhcp: bool) -> Option<LinkSettings> {
    let entry = resolved.entries.get(&link.name);
    let mut wanted = match entry {
        Some(entry) if !entry.ignore => entry.clone(),
        None if link.physical || link.loopback => {
            let dhcp = (default_dhcp && link.physical && link.master.is_none()).then(Dhcp::default);
            Interface { dhcp, ..Interface::named(&link.name) }
        }
        _ => return None,
    };
    let is_member = link.master.is_some() && resolved.masters.contains_key(&link.name);
    if is_member {
        wanted.addresses.clear();
    }
    if is_member || wanted.up == Some(false) {
        (wanted.routes, wanted.dhcp, wanted.dhcp6) = (Vec::new(), None, None);
    }
    Some(LinkSettings { link: link.clone(), wanted, configured: entry.is_some() })
}

/// Between default routes of one metric the kernel prefers the older, so the way out would depend on which
/// server answered first. A DHCP link therefore moves up to a free metric: configured links first, then by name.
fn separate_metrics(settings: &mut [LinkSettings]) {
    let static_routes = settings.iter().flat_map(|own| &own.wanted.routes);
    let defaults = static_routes.filter(|route| route.destination == IpNet::default() && route.table == MAIN_TABLE);
    let mut taken: BTreeSet<u32> = defaults.map(|route| route.metric).collect();
    for configured in [true, false] {
        let ranked = settings.iter_mut().filter(|own| own.configured == configured);
        for dhcp in ranked.filter_map(|own| own.wanted.dhcp.as_mut()) {
            while !taken.insert(dhcp.route_metric) && dhcp.route_metric < u32::MAX {
                dhcp.route_metric += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use corten_config::{DeviceSelector, Glob, LinkMatch};

    use super::*;
    use crate::network::resolve::resolve;
    use crate::network::tests::{ethernet, interface, static_route};

    fn metrics(interfaces: Vec<Interface>, default_dhcp: bool) -> Vec<(u32, Option<u32>)> {
        let bridge = Link { physical: false, mac: ethernet(1).mac, ..ethernet(3) };
        let links = [ethernet(0), ethernet(1), ethernet(2), bridge];
        let settings = assign(&resolve(&interfaces, &[], &links), &links, default_dhcp);
        settings.iter().map(|own| (own.link.index, own.wanted.dhcp.as_ref().map(|dhcp| dhcp.route_metric))).collect()
    }

    #[test]
    fn without_a_config_physical_links_run_dhcp_in_a_fixed_order() {
        assert_eq!(metrics(vec![], true), [(0, Some(1024)), (1, Some(1025)), (2, Some(1026))]);
        assert_eq!(metrics(vec![], false), [(0, None), (1, None), (2, None)]);
    }

    #[test]
    fn a_link_that_the_config_omits_ranks_behind_those_it_names() {
        let dhcp = Interface { dhcp: Some(Dhcp::default()), ..interface("eth1") };
        let fixed = Interface { routes: vec![static_route("0.0.0.0/0", "10.0.0.1")], ..interface("eth2") };
        assert_eq!(metrics(vec![dhcp, fixed], true), [(0, Some(1026)), (1, Some(1025)), (2, None)]);
    }

    #[test]
    fn a_selector_takes_the_physical_link_and_ignore_drops_one() {
        let selector = DeviceSelector { hardware_addr: Some(Glob("02:*:01".into())), ..DeviceSelector::default() };
        let selected = Interface { link: LinkMatch::Selector(selector), ..interface("") };
        let ignored = Interface { ignore: true, ..interface("eth2") };
        assert_eq!(metrics(vec![selected, ignored], true), [(0, Some(1024)), (1, None)]);
    }
}
