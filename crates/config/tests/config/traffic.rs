//! kubePrism and virtual IPs.

use corten_config::LinkMatch;

use crate::{control_plane, parse, patched, with};

fn document(address: &str, link: &str) -> String {
    format!("{{apiVersion: v1alpha1, kind: Layer2VIPConfig, name: '{address}', link: {link}}}")
}

#[test]
fn the_proxy_is_on_unless_it_is_turned_off() {
    assert_eq!(parse(&control_plane()).unwrap().config.traffic.kube_prism_port, Some(7445));
    let port =
        |keys: &str| with(&format!("machine: {{features: {{kubePrism: {keys}}}}}")).config.traffic.kube_prism_port;
    assert_eq!([port("{port: 8445}"), port("{port: 0}"), port("{enabled: false}")], [Some(8445), Some(7445), None]);
}

#[test]
fn both_forms_of_a_virtual_ip_mean_the_same() {
    let old = with("machine: {network: {interfaces: [{interface: eth0, dhcp: true, vip: {ip: 192.168.1.9}}]}}");
    assert_eq!(old.config.traffic, with(&document("192.168.1.9", "eth0")).config.traffic);
    assert_eq!(old.config.traffic.virtual_ips[0].link, LinkMatch::Name("eth0".to_owned()));
    assert!(old.warnings.is_empty());

    let vlan = "{deviceSelector: {physical: true}, vlans: [{vlanId: 7, vip: {ip: 'fd00::9'}}]}";
    let on_vlan = with(&format!("machine: {{network: {{interfaces: [{vlan}]}}}}")).config.traffic.virtual_ips;
    assert_eq!((on_vlan[0].address.to_string().as_str(), on_vlan[0].vlan), ("fd00::9", Some(7)));
}

#[test]
fn what_cannot_work_is_refused_with_the_cause() {
    let own = "machine: {network: {interfaces: [{interface: a, addresses: [10.0.0.1/8], vip: {ip: 10.0.0.1}}]}}";
    let twice = format!(
        "machine: {{network: {{interfaces: [{{interface: a, vip: {{ip: 10.0.0.1}}}}]}}}}\n---\n{}",
        document("10.0.0.1", "b")
    );
    for (patch, cause) in [
        (own, "the node's own address"),
        (&twice, "on another link too"),
        (&document("10.96.0.5", "a"), "pod or service subnets"),
        (&document("224.0.0.1", "a"), "unicast"),
        (&document("10.0.0.1/24", "a"), "expected an IP address"),
        ("machine: {features: {kubePrism: {port: 6443}}}", "another service"),
    ] {
        let refusal = patched(patch).and_then(|text| parse(&text)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
