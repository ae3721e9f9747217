//! The table's text.

use corten_config::{Config, FirewallRule, IpProtocol};
use ipnet::IpNet;

use super::TABLE;
use crate::dns;

/// nftables takes a comment of up to 128 bytes.
const LONGEST_COMMENT: usize = 100;

/// What no rule can shut out.
const ESSENTIAL: &[&str] = &[
    "iif lo accept",
    "ct state established,related accept",
    "icmpv6 type { 130-136, 143 } accept comment \"neighbours, routers and multicast listeners\"",
    "meta nfproto ipv4 udp sport 67 udp dport 68 accept comment \"DHCP\"",
    "ip6 daddr fe80::/64 udp dport 546 accept comment \"DHCPv6\"",
];

const UNDER_BLOCK: &[&str] = &[
    "ct state invalid drop",
    "icmp type { timestamp-request, timestamp-reply, address-mask-request, address-mask-reply } drop",
    "meta l4proto 1 limit rate 5/second accept",
    "meta l4proto 58 limit rate 5/second accept",
];

#[derive(Clone, Copy)]
struct Family {
    is_ipv4: bool,
    header: &'static str,
    name: &'static str,
}

const FAMILIES: [Family; 2] =
    [Family { is_ipv4: true, header: "ip", name: "ipv4" }, Family { is_ipv4: false, header: "ip6", name: "ipv6" }];

impl Family {
    /// Those of the subnets that are of this family.
    fn set(self, subnets: &[IpNet]) -> Option<String> {
        set(subnets.iter().filter(|subnet| subnet.addr().is_ipv4() == self.is_ipv4).map(IpNet::to_string).collect())
    }
}

/// The kernel has to allocate each set, so one value stands alone.
fn set(mut values: Vec<String>) -> Option<String> {
    if values.len() > 1 { Some(format!("{{ {} }}", values.join(", "))) } else { values.pop() }
}

pub fn table(config: &Config) -> String {
    let (firewall, cluster) = (&config.firewall, &config.cluster);
    let mut input: Vec<_> = ESSENTIAL.iter().map(ToString::to_string).collect();
    // A NodePort or a hostPort is translated and forwarded, so the input hook never sees it.
    let mut prerouting = input.clone();
    prerouting.extend(["meta l4proto != { 6, 17 } accept", "fib daddr type != local accept"].map(str::to_owned));
    if firewall.block {
        input.extend(UNDER_BLOCK.iter().map(ToString::to_string));
    }
    let ranges = IpNet::aggregate(&[&cluster.pod_subnets[..], &cluster.service_subnets].concat());
    for family in FAMILIES {
        let (Some(ranges), ip) = (family.set(&ranges), family.header) else { continue };
        prerouting.push(format!("{ip} daddr {ranges} accept"));
        if firewall.block {
            input.push(format!("{ip} saddr {ranges} {ip} daddr {ranges} accept"));
        }
    }
    if config.host_dns.serves_pods {
        // The server itself tells pods from the node's neighbours.
        let line = format!("ip daddr {} meta l4proto {{ 6, 17 }} th dport {} accept", dns::FOR_PODS, dns::PORT);
        input.push(line.clone());
        prerouting.push(line);
    }
    let rules: Vec<_> = firewall.rules.iter().flat_map(|rule| lines(rule, firewall.block)).collect();

    let policy = if firewall.block { "drop" } else { "accept" };
    let hooked = |hook: &str, priority: i32, lines: &[String]| {
        let lines = lines.join("\n");
        format!(
            "chain {hook} {{\ntype filter hook {hook} priority {priority}; policy {policy};\n{lines}\njump rules\n}}"
        )
    };
    // Talos's priorities: after connection tracking, and before address translation and the add-ons' filters.
    let (input, prerouting) = (hooked("input", -140, &input), hooked("prerouting", -110, &prerouting));
    format!("table inet {TABLE} {{\nchain rules {{\n{}\n}}\n{input}\n{prerouting}\n}}\n", rules.join("\n"))
}

/// Under `block` a rule accepts its sources. Otherwise it drops all others.
fn lines(rule: &FirewallRule, block: bool) -> Vec<String> {
    let range = |ports: &std::ops::RangeInclusive<u16>| match (ports.start(), ports.end()) {
        (low, high) if low == high => low.to_string(),
        (low, high) => format!("{low}-{high}"),
    };
    let ports = set(rule.ports.iter().map(range).collect()).unwrap_or_default();
    let traffic = match rule.protocol {
        IpProtocol::Tcp => format!("tcp dport {ports}"),
        IpProtocol::Udp => format!("udp dport {ports}"),
        IpProtocol::Icmp => "meta l4proto 1".to_owned(),
        IpProtocol::Icmpv6 => "meta l4proto 58".to_owned(),
    };
    let mut matches = Vec::new();
    for family in FAMILIES {
        let (ip, excluded) = (family.header, family.set(&rule.sources.exclude));
        match (family.set(&rule.sources.include), block) {
            (Some(included), true) => {
                let excluded = excluded.map(|excluded| format!(" {ip} saddr != {excluded}")).unwrap_or_default();
                matches.push(format!("{ip} saddr {included}{excluded}"));
            }
            (Some(included), false) => {
                matches.push(format!("{ip} saddr != {included}"));
                matches.extend(excluded.map(|excluded| format!("{ip} saddr {excluded}")));
            }
            (None, true) => {}
            (None, false) => matches.push(format!("meta nfproto {}", family.name)),
        }
    }
    // nft has no way to escape a quote.
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-. ".contains(c) { c } else { '_' };
    let comment: String = rule.name.chars().map(plain).take(LONGEST_COMMENT).collect();
    let verdict = if block { "accept" } else { "drop" };
    matches.iter().map(|sources| format!("{sources} {traffic} counter {verdict} comment \"{comment}\"")).collect()
}
