//! `NetworkDefaultActionConfig` and `NetworkRuleConfig`.

use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::Documents;
use super::values::prefix;
use crate::cursor::Cursor;
use crate::{Firewall, FirewallRule, IpProtocol, SubnetFilter};

pub(super) fn firewall(documents: &Documents) -> Firewall {
    let block = documents.of_kind("NetworkDefaultActionConfig").any(|it| it.get("ingress").text() == Some("block"));
    let rules = documents.of_kind("NetworkRuleConfig").map(|document| document.alone(rule));
    // Only a stored config gets past a bad rule. Without that rule, the others could shut its owner out.
    let rules: Option<Vec<_>> = rules.collect::<Vec<_>>().into_iter().collect();
    rules.map(|rules| Firewall { block, rules }).unwrap_or_default()
}

fn rule(document: &Cursor) -> Option<FirewallRule> {
    let protocol = match document.get("portSelector.protocol").required().text() {
        Some("tcp") => Some(IpProtocol::Tcp),
        Some("udp") => Some(IpProtocol::Udp),
        Some("icmp") => Some(IpProtocol::Icmp),
        Some("icmpv6") => Some(IpProtocol::Icmpv6),
        _ => None,
    };
    let selector = document.get("portSelector.ports");
    let mut ports = merged(selector.list(|item| item.parse_with(port_range)));
    if matches!(protocol, Some(IpProtocol::Icmp | IpProtocol::Icmpv6)) {
        if !std::mem::take(&mut ports).is_empty() {
            selector.warn("has no effect: ICMP has no ports, so the rule covers all of it");
        }
    } else if selector.items().is_empty() {
        selector.error("at least one port is required");
    }
    let ingress = document.get("ingress").items();
    let include = ingress.iter().filter_map(|item| prefix(item.get("subnet").required())).collect();
    let exclude = ingress.iter().filter_map(|item| prefix(&item.get("except"))).collect();
    let sources = SubnetFilter { include: IpNet::aggregate(&include), exclude: IpNet::aggregate(&exclude) };
    Some(FirewallRule { name: document.get("name").required().string()?, protocol: protocol?, ports, sources })
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err("expected a port up to 65535, or a range from low to high such as 2379-2380"),
    }
}

fn merged(mut ranges: Vec<RangeInclusive<u16>>) -> Vec<RangeInclusive<u16>> {
    ranges.sort_by_key(|range| *range.start());
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start() <= kept.end();
        if overlaps {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        overlaps
    });
    ranges
}
