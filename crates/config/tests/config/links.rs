use corten_config::{Bond, BondOption, KernelNetwork, LinkExpression, LinkFacts, LinkMatch, VirtualLink, vlan_name};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{parse, patched, with};

const KEY: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

fn documents(each: &[&str]) -> String {
    each.iter().map(|keys| format!("---\n{{apiVersion: v1alpha1, kind: {keys}}}\n")).collect()
}

fn legacy(interfaces: &str) -> String {
    format!("machine: {{network: {{interfaces: [{interfaces}]}}}}")
}

fn bond(options: &str) -> (Bond, Vec<String>) {
    let parsed = with(&documents(&[&format!("BondConfig, name: bond0, links: [eth0], {options}")]));
    let Some(VirtualLink::Bond(bond)) = parsed.config.network.interfaces[0].made.clone() else { panic!() };
    (bond, parsed.warnings.into_iter().map(|warning| warning.path).collect())
}

#[test]
fn both_forms_give_the_same_stack() {
    let peers = format!(
        "privateKey: {KEY}, peers: [{{publicKey: {KEY}, endpoint: 'a.test:1', persistentKeepaliveInterval: 25s}}]"
    );
    let old = with(&legacy(&format!(
        "{{interface: d0, dummy: true}},
         {{interface: bond0, bond: {{interfaces: [a, b], mode: 802.3ad, lacpRate: fast, resendIgmp: 3}}, vlans: [{{vlanId: 7}}]}},
         {{interface: br0, bridge: {{interfaces: [bond0.7], stp: {{enabled: true}}}}, dhcp: true,
           dhcpOptions: {{ipv6: true, duidv6: 00030001020000000001}}}},
         {{interface: wg0, wireguard: {{{peers}}}}}"
    )));
    let new = with(&documents(&[
        "DummyLinkConfig, name: d0",
        "BondConfig, name: bond0, links: [a, b], bondMode: 802.3ad, lacpRate: fast, resendIGMP: 3",
        "VLANConfig, name: bond0.7, parent: bond0, vlanID: 7",
        "BridgeConfig, name: br0, links: [bond0.7], stp: {enabled: true}",
        "DHCPv4Config, name: br0",
        "DHCPv6Config, name: br0, clientIdentifier: duid, duidRaw: '00:03:00:01:02:00:00:00:00:01'",
        &format!("WireguardConfig, name: wg0, {peers}"),
    ]));
    assert_eq!((&old.warnings, &new.warnings), (&vec![], &vec![]));
    let [old, new] = [old, new].map(|parsed| {
        let mut interfaces = parsed.config.network.interfaces;
        interfaces.sort_by_key(|interface| interface.link.clone());
        interfaces
    });
    assert_eq!((old.len(), &old), (5, &new));
}

#[test]
fn a_bond_always_watches_its_links_and_drops_what_the_kernel_would_refuse() {
    let (plain, warned) = bond("bondMode: active-backup, updelay: 250, lacpRate: fast, arpIpTargets: [10.0.0.1]");
    let expected = [(BondOption::Mode, 1), (BondOption::Miimon, 100), (BondOption::UpDelay, 200)];
    assert_eq!((plain.options, plain.targets), (expected.into(), vec![]));
    assert_eq!(warned, ["BondConfig.lacpRate", "BondConfig.arpIpTargets"]);

    let (by_arp, warned) = bond("arpInterval: 500, arpValidate: filter-active, nsIp6Targets: ['fd00::1']");
    assert_eq!(by_arp.options, [(BondOption::ArpInterval, 500), (BondOption::ArpValidate, 5)].into());
    assert_eq!((by_arp.targets.len(), warned.len()), (1, 0));
}

#[test]
fn what_cannot_work_is_refused_with_its_place() {
    let wireguard = format!("WireguardConfig, name: wg0, privateKey: {KEY}");
    for (patch, expected) in [
        (
            documents(&["BondConfig, name: a, links: [eth0]", "BridgeConfig, name: b, links: [eth0]"]),
            "BridgeConfig: eth0 is a member of both a and b",
        ),
        (
            documents(&["BondConfig, name: a, links: [eth0, a.5]", "VLANConfig, name: a.5, parent: a, vlanID: 5"]),
            "BondConfig: a lies on top of itself",
        ),
        (documents(&["BondConfig, name: a"]), "BondConfig.links: a bond needs"),
        (documents(&["BondConfig, name: a, links: [b], arpInterval: 9"]), "needs from 1 to 16 targets"),
        (documents(&["BondConfig, name: a, links: [b], adUserPortKey: 1024"]), "BondConfig.adUserPortKey: expected"),
        (documents(&["DummyLinkConfig, name: sixteen-letters-"]), "DummyLinkConfig.name: a new link's name"),
        (
            documents(&["DummyLinkConfig, name: a, hardwareAddr: '01:00:00:00:00:01'"]),
            "hardwareAddr: expected a unicast",
        ),
        (documents(&["VLANConfig, name: a, parent: b, vlanID: 0"]), "VLANConfig.vlanID: a VLAN's number"),
        (documents(&["WireguardConfig, name: a, privateKey: c2VjcmV0"]), "privateKey: expected a WireGuard key"),
        (documents(&[&wireguard, "BridgeConfig, name: b, links: [wg0]"]), "carries no Ethernet frames"),
        (documents(&[&wireguard, "DHCPv4Config, name: wg0"]), "DHCP cannot run on a WireGuard link"),
        (documents(&["DHCPv6Config, name: a, clientIdentifier: duid"]), "DHCPv6Config.duidRaw: a value is required"),
        (documents(&["EthernetConfig, name: a, wakeOnLan: [loud]"]), "wakeOnLan[0]: expected one of"),
        (
            documents(&["LinkAliasConfig, name: a, selector: {match: link.speed > 1}"]),
            "match: `link.speed` is not supported",
        ),
        (legacy("{interface: a, mtu: 1500, vlans: [{vlanId: 5, mtu: 9000}]}"), "vlans[0].mtu: a VLAN's MTU"),
        (legacy("{interface: a, dummy: true, bridge: {}}"), "interfaces[0]: a link is only one of"),
        (
            legacy("{interface: a, dummy: true}, {interface: b, bridgePort: {master: a}}"),
            "master: this link is not a bridge",
        ),
    ] {
        let errors = parse(&patched(&patch).unwrap()).unwrap_err().to_string();
        assert!(errors.contains(expected) && !errors.contains("c2VjcmV0"), "{patch} gave {errors}");
    }
}

#[test]
fn a_stored_config_loses_only_the_link_that_an_earlier_release_did_not_check() {
    let text = patched(&legacy("{interface: bond0, bond: {mode: 802.3ad}}, {interface: eth0, dhcp: true}")).unwrap();
    let stored = corten_config::parse_stored(text.as_bytes()).unwrap();
    let [bond, eth0] = &stored.config.network.interfaces[..] else { panic!() };
    assert!(parse(&text).is_err() && bond.made.is_none() && eth0.dhcp.is_some() && stored.warnings.len() == 1);
}

#[test]
fn a_vlan_on_a_long_name_fits_the_kernel() {
    assert_eq!(vlan_name("eth0", 5), "eth0.5");
    let (one, other) = (vlan_name("enx020000000001", 4094), vlan_name("enx020000000002", 4094));
    assert!(one.len() == 15 && one.starts_with("enx0") && one != other);
}

#[test]
fn expressions_select_by_the_links_facts() {
    let link = LinkFacts {
        hardware_addr: "52:54:00:ab:00:01".into(),
        permanent_addr: "52:54:00:ab:00:01".into(),
        driver: "e1000e".into(),
        bus_path: "0000:03:00.0".into(),
        pci_id: "8086:10d3".into(),
        mtu: 1500,
        ..LinkFacts::default()
    };
    for (text, expected) in [
        ("true", true),
        (r#"mac(link.permanent_addr) == "52:54:00:ab:00:01""#, true),
        (r#"glob("52:*:01", mac(link.hardware_addr)) && glob("e1000*", link.driver)"#, true),
        ("mac(link.hardware_addr).startsWith('52:55') || link.bus_path.endsWith('.1')", false),
        ("true || false && false", true),
        ("!(link.driver in ['igc', 'e1000e'])", false),
        (r"link.bus_path.matches(r'^0000:0[34]:\d+') && link.type == 1 && link.mtu >= 1500u", true),
        ("link.pciid == '8086:10D3' && link.vendor_id == '0x8086' && !link.link_state", true),
    ] {
        assert_eq!(text.parse::<LinkExpression>().unwrap().matches(&link), expected, "{text}");
    }
    for (text, expected) in [
        ("true || link.hardware_addr == 'a'", "in mac(...)"),
        ("link.driver", "true or false"),
        ("link.driver = 'a'", "at character 13"),
        ("link.driver.size() > 1", "`size` is not supported"),
        ("link.driver.matches('(')", "the pattern is not valid"),
        (&"(".repeat(4000), "nested too deeply"),
    ] {
        let error = text.parse::<LinkExpression>().unwrap_err();
        assert!(error.contains(expected), "{text} gave {error}");
    }
}

#[test]
fn kernel_arguments_describe_a_stack_and_a_bad_one_spoils_no_other() {
    let network = KernelNetwork::parse(
        "quiet bond=bond1:eth2,eth3:mode=4,lacp_rate=fast:9000 vlan=bond1.7:bond1 ip=10.0.0.300 \
         ip=10.0.0.2::10.0.0.1:255.255.255.0:Rack1:bond1.7:off:10.0.0.53::10.0.0.123 \
         ip=[fd00::2]::[fe80::1]:64::::[fd00::53] ip=eth4:dhcp",
    );
    assert_eq!(network.errors, ["ip=10.0.0.300: field 1 is not an IP address"]);
    let [bond, vlan, ipv4, ipv6, leased] = &network.interfaces[..] else { panic!("{network:?}") };
    let Some(VirtualLink::Bond(options)) = &bond.made else { panic!() };
    assert_eq!((bond.mtu, options.get(BondOption::Mode), options.get(BondOption::LacpRate)), (Some(9000), 4, 1));
    assert_eq!((&vlan.link, ipv4.addresses[0].to_string(), ipv4.routes.len()), (&ipv4.link, "10.0.0.2/24".into(), 1));
    assert_eq!((&ipv6.link, ipv6.addresses[0].to_string()), (&LinkMatch::First, "fd00::2/64".into()));
    assert!(leased.dhcp.is_some() && ipv4.dhcp.is_none() && ipv6.dhcp.is_none());
    assert_eq!(
        (network.hostname.as_deref(), network.nameservers.len(), network.time_servers.len()),
        (Some("rack1"), 2, 1)
    );
}

fn soup(pieces: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(Vec::from_iter(pieces.split('~'))), 0..14)
        .prop_map(|picked| picked.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_expression_is_taken_or_refused_with_a_place(
        text in soup("link.~driver~mtu~hardware_addr~mac(~glob(~.contains(~(~)~[~]~,~'é'~'~\\~!~==~<~in~&&~||~true~7~ ~é"),
    ) {
        match text.parse::<LinkExpression>() {
            Ok(taken) => {
                let opposite: LinkExpression = format!("!({text})").parse().unwrap();
                prop_assert_ne!(taken.matches(&LinkFacts::default()), opposite.matches(&LinkFacts::default()));
            }
            Err(error) => prop_assert!(error.contains("at character")),
        }
    }

    #[test]
    fn a_kernel_argument_is_taken_whole_or_not_at_all(
        key in prop::sample::select(vec!["ip", "bond", "vlan"]),
        value in soup(":~::~[~]~10.0.0.2~fd00::1~255.0.255.0~24~eth0~.5~dhcp~mode=~miimon=0~updelay=7~,~é"),
    ) {
        let network = KernelNetwork::parse(&format!("{key}={value}"));
        let nothing = KernelNetwork { errors: network.errors.clone(), ..KernelNetwork::default() };
        prop_assert!(network.errors.is_empty() || network == nothing);
    }
}
