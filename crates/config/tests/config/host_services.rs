//! The firewall, the host DNS and the clock.

use std::time::Duration;

use corten_config::{HostDns, TimeSource};

use crate::{parse, patched, with};

const BLOCK: &str = "{apiVersion: v1alpha1, kind: NetworkDefaultActionConfig, ingress: block}\n";

fn rule(name: &str, ports: &str, ingress: &str) -> String {
    format!(
        "---\n{{apiVersion: v1alpha1, kind: NetworkRuleConfig, name: {name}, \
         portSelector: {{protocol: tcp, ports: [{ports}]}}, ingress: [{ingress}]}}\n"
    )
}

fn dropped(patch: &str) -> Vec<&'static str> {
    let firewall = with(patch).config.firewall;
    let sources = ["127.0.0.1", "10.0.0.1", "::ffff:10.0.1.1", "10.0.2.1", "fd00::1"];
    sources.into_iter().filter(|source| firewall.drops_tcp(source.parse().unwrap(), 50000)).collect()
}

#[test]
fn rules_add_up_under_block_and_narrow_each_other_under_accept() {
    let wide = rule("wide", "50000-50001, 50001", "{subnet: 10.0.0.9/16, except: 10.0.2.0/24}");
    let narrow = rule("narrow", "50000", "{subnet: 10.0.1.0/24}, {subnet: 'fd00::/8'}");
    assert_eq!(with(&wide).config.firewall.rules[0].ports, [50000..=50001]);
    assert_eq!(dropped(&wide), ["10.0.2.1", "fd00::1"]);
    assert_eq!(dropped(&format!("{wide}{narrow}")), ["10.0.0.1", "10.0.2.1", "fd00::1"]);
    assert_eq!(dropped(&format!("{BLOCK}{wide}{narrow}")), ["10.0.2.1"]);
    assert_eq!(dropped(&rule("other", "80", "")), [""; 0]);
    assert_eq!(dropped(&rule("nobody", "50000", "")), dropped(BLOCK));
    assert_eq!(dropped(BLOCK).len(), 4);
}

#[test]
fn both_forms_of_the_time_settings_mean_the_same() {
    let servers = "[/dev/ptp0, ntp.example.com, '[fd00::1]:1123', 'fd00::2']";
    let old = with(&format!("machine: {{time: {{servers: {servers}, bootTimeout: 2m0s}}}}")).config.time;
    let new = format!("{{apiVersion: v1alpha1, kind: TimeSyncConfig, bootTimeout: 2m, ntp: {{servers: {servers}}}}}");
    assert_eq!(with(&new).config.time, old);
    assert_eq!((old.disabled, old.boot_timeout), (false, Some(Duration::from_mins(2))));
    let shown: Vec<_> = old.sources.iter().map(TimeSource::to_string).collect();
    assert_eq!(shown, ["/dev/ptp0", "ntp.example.com", "[fd00::1]:1123", "fd00::2"]);
}

#[test]
fn the_host_dns_does_nothing_unless_enabled() {
    let parsed = with("machine: {features: {hostDNS: {enabled: false, resolveMemberNames: true}}}");
    assert_eq!(parsed.config.host_dns, HostDns::default());
    assert!(parsed.warnings.iter().any(|warning| warning.path.ends_with("resolveMemberNames")));
}

#[test]
fn bad_values_are_refused_with_their_place() {
    let both = "machine: {time: {disabled: true}}\n---\n{apiVersion: v1alpha1, kind: TimeSyncConfig, enabled: true}";
    for (patch, expected) in [
        (rule("a", "65536", "").as_str(), "ports[0]"),
        (&rule("a", "1, 9-8", ""), "ports[1]"),
        (&rule("a", "", ""), "at least one port"),
        (&rule("a", "1", "{except: 10.0.0.0/8}"), "ingress[0].subnet"),
        ("machine: {time: {servers: [/dev/watchdog]}}", "servers[0]"),
        ("machine: {time: {servers: [/dev/ptp0/../watchdog]}}", "servers[0]"),
        ("machine: {time: {servers: ['a:0']}}", "servers[0]"),
        ("machine: {time: {bootTimeout: soon}}", "bootTimeout"),
        (both, "keep one"),
    ] {
        let errors = patched(patch).and_then(|text| parse(&text)).unwrap_err().to_string();
        assert!(errors.contains(expected), "{patch}: {errors}");
    }
}
