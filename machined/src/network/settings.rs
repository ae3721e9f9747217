//! Which parts of the config apply to which link.

use std::collections::BTreeSet;

use corten_config::{DEFAULT_ROUTE_METRIC, DeviceSelector, Dhcp, Glob, Interface, LinkMatch, Network, Route};
use ipnet::IpNet;

use super::kernel::{Link, mac_text};

/// One of the node's own links: loopback, a physical link, or one that the config names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSettings {
    pub link: Link,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub mtu: Option<u32>,
    pub dhcp: Option<Dhcp>,
    configured: bool,
}

/// The links that we manage, in the order of `links`.
pub fn assign(network: &Network, links: &[Link], default_dhcp: bool) -> Vec<LinkSettings> {
    let mut settings: Vec<_> = links.iter().filter_map(|link| merge(network, link, default_dhcp)).collect();
    separate_metrics(&mut settings);
    settings
}

/// The entries that still wait for their link, described for a person.
pub fn unmatched(network: &Network, links: &[Link]) -> Vec<String> {
    let is_missing = |entry: &&Interface| !entry.ignore && !links.iter().any(|link| matches(&entry.link, link));
    let describe = |entry: &Interface| match &entry.link {
        LinkMatch::Name(name) => format!("a link named {name}"),
        LinkMatch::Selector(_) => "a link that matches a deviceSelector (see `osctl get links -o yaml`)".to_owned(),
    };
    network.interfaces.iter().filter(is_missing).map(describe).collect()
}

fn merge(network: &Network, link: &Link, default_dhcp: bool) -> Option<LinkSettings> {
    let entries: Vec<_> = network.interfaces.iter().filter(|entry| matches(&entry.link, link)).collect();
    let configured = !entries.is_empty();
    if entries.iter().any(|entry| entry.ignore) || !(configured || link.physical || link.loopback) {
        return None;
    }
    let default = Dhcp { route_metric: DEFAULT_ROUTE_METRIC, ignore_hostname: false };
    let default = Some(default).filter(|_| default_dhcp && link.physical && !configured);
    Some(LinkSettings {
        link: link.clone(),
        addresses: entries.iter().flat_map(|entry| entry.addresses.clone()).collect(),
        routes: entries.iter().flat_map(|entry| entry.routes.clone()).collect(),
        mtu: entries.iter().rev().find_map(|entry| entry.mtu),
        dhcp: entries.iter().rev().find_map(|entry| entry.dhcp).or(default),
        configured,
    })
}

/// Between default routes of one metric the kernel prefers the older, so the way out would depend on which
/// server answered first. A DHCP link therefore moves up to a free metric: configured links first, then by name.
fn separate_metrics(settings: &mut [LinkSettings]) {
    let static_routes = settings.iter().flat_map(|own| &own.routes);
    let defaults = static_routes.filter(|route| route.destination == IpNet::default());
    let mut taken: BTreeSet<u32> = defaults.map(|route| route.metric).collect();
    for configured in [true, false] {
        for dhcp in settings.iter_mut().filter(|own| own.configured == configured).filter_map(|own| own.dhcp.as_mut()) {
            while !taken.insert(dhcp.route_metric) && dhcp.route_metric < u32::MAX {
                dhcp.route_metric += 1;
            }
        }
    }
}

fn matches(wanted: &LinkMatch, link: &Link) -> bool {
    match wanted {
        LinkMatch::Name(name) => *name == link.name,
        LinkMatch::Selector(selector) => selects(selector, link),
    }
}

/// Virtual links match only on request: a bridge takes the hardware address of its port.
fn selects(selector: &DeviceSelector, link: &Link) -> bool {
    let allows = |pattern: &Option<Glob>, text: &str| pattern.as_ref().is_none_or(|pattern| pattern.matches(text));
    selector.physical.unwrap_or(true) == link.physical
        && allows(&selector.hardware_addr, &mac_text(link.mac))
        && allows(&selector.permanent_addr, &mac_text(link.permanent_mac))
        && allows(&selector.bus_path, &link.device.bus_path)
        && allows(&selector.pci_id, &link.device.pci_id)
        && allows(&selector.driver, &link.device.driver)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::tests::{ethernet, interface, static_route};

    fn metrics(interfaces: Vec<Interface>, default_dhcp: bool) -> Vec<(u32, Option<u32>)> {
        let bridge = Link { physical: false, mac: ethernet(1).mac, ..ethernet(3) };
        let links = [ethernet(0), ethernet(1), ethernet(2), bridge];
        let settings = assign(&Network { interfaces, ..Network::default() }, &links, default_dhcp);
        settings.iter().map(|own| (own.link.index, own.dhcp.map(|dhcp| dhcp.route_metric))).collect()
    }

    #[test]
    fn without_a_config_physical_links_run_dhcp_in_a_fixed_order() {
        assert_eq!(metrics(vec![], true), [(0, Some(1024)), (1, Some(1025)), (2, Some(1026))]);
        assert_eq!(metrics(vec![], false), [(0, None), (1, None), (2, None)]);
    }

    #[test]
    fn a_link_that_the_config_omits_ranks_behind_those_it_names() {
        let dhcp = Interface { dhcp: Some(Dhcp { route_metric: 1024, ignore_hostname: false }), ..interface("eth1") };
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
