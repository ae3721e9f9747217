//! What accepted configs mean, and which keys draw a warning.

use std::net::IpAddr;
use std::time::Duration;

use corten_config::*;

use crate::{SECRETS, control_plane, generated, parse, with};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn warned(patch: &str) -> Vec<String> {
    with(patch).warnings.into_iter().map(|warning| warning.path).collect()
}

#[test]
fn generated_configs_draw_no_warning_and_only_a_control_plane_has_keys() {
    let [first, worker] = [MachineType::ControlPlane, MachineType::Worker].map(|kind| parse(&generated(kind)).unwrap());
    assert_eq!((first.warnings, worker.warnings), (vec![], vec![]));
    let control_plane = first.config.control_plane.unwrap();
    assert_eq!((&control_plane.os_ca, &control_plane.etcd.ca), (&SECRETS.os_ca, &SECRETS.etcd_ca));
    assert!(control_plane.api_server.image.unwrap().is_stock(StockImage::ApiServer, DEFAULT_KUBERNETES_VERSION));
    assert_eq!(worker.config.control_plane, None);
    assert_eq!(&worker.config.cluster.ca, SECRETS.kubernetes_ca.certificate());
    assert_eq!(worker.config.machine.kubelet.cluster_dns, [ip("10.96.0.10")]);
    assert_eq!(worker.config.network, Network::default());
}

#[test]
fn only_an_online_config_names_a_core_dns_image() {
    let options =
        GenerateOptions { offline: true, ..GenerateOptions::new("demo", "https://demo:6443".parse().unwrap()) };
    let image = |text: &str| parse(text).unwrap().config.cluster.core_dns.image.map(|image| image.to_string());
    assert_eq!(image(&generate(&options, &SECRETS, MachineType::ControlPlane)), None);
    assert_eq!(image(&control_plane()).unwrap(), "registry.k8s.io/coredns/coredns:v1.13.2");
}

#[test]
fn both_network_forms_give_the_same_model() {
    let old = with(
        "machine:
  network:
    hostname: Node1.example.com
    nameservers: [192.168.1.1]
    searchDomains: [example.com]
    disableSearchDomain: true
    extraHostEntries: [{ip: 192.168.1.5, aliases: [nas]}]
    interfaces:
      - {interface: eth0, mtu: 9000, addresses: [192.168.1.10/24], routes: [{network: 0.0.0.0/0, gateway: 192.168.1.1}]}
      - {interface: eth1, dhcp: true, dhcpOptions: {routeMetric: 50}}",
    );
    let documents = [
        "HostnameConfig, hostname: node1.example.com",
        "ResolverConfig, nameservers: [{address: 192.168.1.1}], searchDomains: {domains: [example.com], disableDefault: true}",
        "StaticHostConfig, name: 192.168.1.5, hostnames: [nas]",
        "LinkConfig, name: eth0, mtu: 9000, addresses: [{address: 192.168.1.10/24}], routes: [{gateway: 192.168.1.1}]",
        "DHCPv4Config, name: eth1, routeMetric: 50",
    ];
    let new = with(&documents.map(|keys| format!("---\n{{apiVersion: v1alpha1, kind: {keys}}}\n")).concat());
    assert_eq!(old.config, new.config);
    assert_eq!((old.warnings, new.warnings), (vec![], vec![]));
    let network = new.config.network;
    assert_eq!(network.hostname, Hostname::Explicit("node1.example.com".into()));
    assert_eq!((network.nameservers, network.disable_search_domain), (vec![ip("192.168.1.1")], true));
    assert_eq!(network.interfaces[0].addresses, ["192.168.1.10/24".parse().unwrap()]);
    assert_eq!(network.interfaces[0].routes[0].metric, DEFAULT_ROUTE_METRIC);
    assert_eq!(network.interfaces[1].dhcp, Some(Dhcp { route_metric: 50, ..Dhcp::default() }));
}

#[test]
fn an_explicit_hostname_wins_with_a_warning() {
    let parsed =
        with("machine: {network: {hostname: a}}\n---\n{apiVersion: v1alpha1, kind: HostnameConfig, auto: stable}");
    assert_eq!(parsed.config.network.hostname, Hostname::Explicit("a".into()));
    assert_eq!(parsed.warnings[0].path, "HostnameConfig.auto");
    assert_eq!(
        with("{apiVersion: v1alpha1, kind: HostnameConfig, auto: off}").config.network.hostname,
        Hostname::FromAddress
    );
}

#[test]
fn a_key_warns_only_when_it_asks_for_something_that_is_not_done() {
    let quiet = "{debug: false, persist: true, machine: {files: [], time: {disabled: true},
        features: {rbac: true, kubePrism: {enabled: false, port: 7445}}}, cluster: {proxy: {mode: nftables}}}
---\n{apiVersion: v1alpha1, kind: NetworkDefaultActionConfig, ingress: accept}";
    assert_eq!(warned(quiet), [""; 0]);
    for (patch, path) in [
        ("persist: false", "persist"),
        ("machine: {install: {image: example.com/installer:v1}}", "machine.install.image"),
        (
            "machine: {systemDiskEncryption: {state: {provider: luks2, keys: [{nodeID: {}}]}}}",
            "machine.systemDiskEncryption",
        ),
        (
            "machine: {network: {interfaces: [{interface: a, vip: {ip: 10.0.0.1, hcloud: {apiToken: a}}}]}}",
            "machine.network.interfaces[0].vip.hcloud",
        ),
        ("cluster: {discovery: {enabled: true}}", "cluster.discovery"),
        ("cluster: {etcd: {image: example.com/etcd:v3}}", "cluster.etcd.image"),
        ("cluster: {controlPlane: {endpoint: 'https://10.100.0.1:6443'}}", "cluster.controlPlane.endpoint"),
    ] {
        assert_eq!(warned(patch), [path]);
    }
    let worker = parse(&(generated(MachineType::Worker) + "  apiServer: {certSANs: [a]}\n")).unwrap();
    assert_eq!(worker.warnings[0].message, "has no effect on a worker");
}

#[test]
fn a_route_for_another_table_stays_out_of_the_main_one() {
    let parsed =
        with("{apiVersion: v1alpha1, kind: LinkConfig, name: eth0, routes: [{gateway: 10.0.0.1, table: '100'}]}");
    assert_eq!((parsed.config.network.interfaces[0].routes[0].table, parsed.warnings), (100, vec![]));
}

#[test]
fn values_are_parsed_and_text_keeps_its_spelling() {
    let config = with(
        "machine:
  sysctls: {net.ipv4.conf.eth0/100.forwarding: 1, vm/swappiness: 010}
  nodeLabels: {version: 1.10, gpu: yes}
  nodeTaints: {a: NoExecute, example.com/b: 'db:NoSchedule'}
  kubelet:
    nodeIP: {validSubnets: [10.0.0.0/8, '!10.0.0.3']}
    extraConfig: {maxPods: 0x10, ratio: 0.5, word: no, quoted: '1'}
cluster:
  adminKubeconfig: {certLifetime: 1h30m0s}
  allowSchedulingOnMasters: yes",
    )
    .config;
    let (machine, control_plane) = (config.machine, config.control_plane.unwrap());
    assert_eq!(
        (&*machine.sysctls["net/ipv4/conf/eth0.100/forwarding"], &*machine.sysctls["vm/swappiness"]),
        ("1", "010")
    );
    assert_eq!((&*machine.node_labels["version"], &*machine.node_labels["gpu"]), ("1.10", "yes"));
    assert_eq!(
        machine.node_taints[1],
        Taint { key: "example.com/b".into(), value: "db".into(), effect: TaintEffect::NoSchedule }
    );
    let allowed = ["10.0.0.2", "10.0.0.3", "11.0.0.1"].map(|text| machine.kubelet.node_ip_subnets.allows(ip(text)));
    assert_eq!(allowed, [true, false, false]);
    let expected = serde_json::json!({ "maxPods": 16, "ratio": 0.5, "word": "no", "quoted": "1" });
    assert_eq!(Some(&machine.kubelet.extra_config), expected.as_object());
    assert_eq!(
        (control_plane.admin_kubeconfig_lifetime, control_plane.allow_scheduling),
        (Duration::from_mins(90), true)
    );
}

#[test]
fn a_disk_selector_wins_over_the_disk_and_compares_sizes() {
    for (size, min, max) in [
        (">= 1.5TB", 1_500_000_000_000, u64::MAX),
        ("<40GiB", 0, (40 << 30) - 1),
        ("4 gb", 4_000_000_000, 4_000_000_000),
    ] {
        let target =
            with(&format!("machine: {{install: {{diskSelector: {{size: '{size}'}}}}}}")).config.machine.install.target;
        let selector = DiskSelector { size: Some(SizeMatcher { min, max }), ..DiskSelector::default() };
        assert_eq!(target, Some(InstallTarget::Selector(Box::new(selector))));
    }
}

#[test]
fn globs_match_whole_texts() {
    let matches = |pattern: &str, text| Glob(pattern.into()).matches(text);
    assert!(matches("WDC*", "WDC 1") && matches("*", "") && matches("a*b*c", "aXbYbc") && matches("ab", "ab"));
    assert!(!matches("ab", "abc") && !matches("a*a", "a") && !matches("*b*b", "ab"));
}

#[test]
fn only_the_stock_name_at_the_bundled_version_is_stock() {
    let digest = format!("registry.k8s.io/kube-proxy:v1.34.3@sha256:{}", "a".repeat(64));
    for text in ["registry.k8s.io/kube-proxy:v1.35.0", "localhost:5000/kube-proxy:v1.34.3", "localhost:5000/a", &digest]
    {
        let image: ImageRef = text.parse().unwrap();
        assert_eq!((image.to_string().as_str(), image.is_stock(StockImage::Proxy, "1.34.3")), (text, false));
    }
}
