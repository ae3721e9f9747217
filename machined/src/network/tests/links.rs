use corten_config::{KernelNetwork, LinkMatch};

use super::ip;
use super::lab::{SWITCH, isolated, kernel, plug, run};
use crate::network::{DhcpStatus, LinkStatus, ResolverStatus, TimeServerHints, link_name};

const BRIDGE: [&str; 3] = [
    r#"LinkAliasConfig, name: uplink, selector: {match: 'mac(link.hardware_addr).endsWith(":00")'}"#,
    "BridgeConfig, name: br0, links: [uplink, eth1]",
    "DHCPv4Config, name: br0, clientIdentifier: duid, duidRaw: '00:03:00:01:02:00:00:00:00:07'",
];

#[test]
fn a_bridge_takes_over_its_ports_outlives_machined_and_gives_them_back() {
    isolated(|mut lab| {
        plug(1);
        lab.start(None);
        lab.configure_with(&BRIDGE);
        let bridge = || run("ip -details -oneline link show type bridge");
        lab.until(|| bridge().contains("link/ether 02:00:00:00:00:01"));
        lab.until(|| lab.condition("network").contains("a link named uplink"));

        // The first member gives the address, even if it comes last.
        plug(0);
        let _server = lab.dnsmasq(0, "--dhcp-range=10.0.0.50,10.0.0.50,1h --dhcp-option=42,10.0.0.123");
        lab.until_primary("10.0.0.50");
        assert!(bridge().contains("link/ether 02:00:00:00:00:00"));
        assert_eq!(lab.address().primary_link.as_deref(), Some("br0"));
        assert_eq!(link_name(lab.store(), &LinkMatch::Name("uplink".into())).as_deref(), Some("eth0"));
        assert!(lab.store().get::<DhcpStatus>("eth0").is_none());
        lab.until(|| lab.store().get::<TimeServerHints>(TimeServerHints::ID).unwrap().servers == [ip("10.0.0.123")]);

        run("ip link add pod0 master br0 type vxlan id 1 dstport 1");
        run("ip link set eth1 nomaster");
        run("ip link set br0 type bridge stp_state 1");
        lab.until(|| run("ip -oneline link show master br0").lines().count() == 3 && bridge().contains("stp_state 0"));

        let before = lab.store().get::<LinkStatus>("br0").unwrap();
        lab.restart();
        lab.until(|| lab.condition("network") == "Ready: " && lab.address().primary.is_some());
        assert_eq!(lab.store().get::<LinkStatus>("br0").unwrap(), before);
        assert!(run("ip link show pod0").contains("master br0"));

        run("ip link add theirs type bridge");
        lab.start(Some(Default::default()));
        lab.until(|| !bridge().contains("br0") && lab.store().get::<DhcpStatus>("eth0").is_some());
        assert!(bridge().contains("theirs"));
    });
}

#[test]
fn a_link_that_cannot_be_made_blocks_no_other_and_a_strangers_is_not_taken_over() {
    isolated(|mut lab| {
        plug(0);
        run("ip link add theirs type bridge");
        lab.start(None);
        lab.configure_with(&[
            "BridgeConfig, name: theirs, links: [eth0], addresses: [{address: 10.1.0.1/24}]",
            "BridgeConfig, name: br1, links: [lo], addresses: [{address: 10.2.0.1/24}]",
        ]);
        lab.until(|| kernel().contains("10.2.0.1/24") && lab.condition("network").contains("lo: joining"));
        assert!(lab.condition("network").contains("theirs: a link that the config did not make"));
        assert!(!kernel().contains("10.1.0.1") && run("ip link show master theirs").is_empty());
    });
}

#[test]
fn an_alias_stays_with_its_link_when_a_second_one_matches() {
    isolated(|mut lab| {
        plug(1);
        lab.start(None);
        lab.configure_with(&[
            "LinkAliasConfig, name: net0, selector: {match: 'true'}",
            "LinkConfig, name: net0, addresses: [{address: 10.0.1.2/24}]",
        ]);
        lab.until_primary("10.0.1.2");
        plug(0);
        lab.until(|| lab.condition("network").contains("it matches eth0, eth1"));
        assert!(run("ip address show eth1").contains("10.0.1.2"));
    });
}

#[test]
fn flags_priorities_tables_and_a_thousand_routes_come_and_go() {
    isolated(|mut lab| {
        plug(0);
        plug(1);
        let many: String = (0..1000)
            .map(|n| format!("{{destination: 10.{}.{}.0/24, gateway: 10.0.0.1}}, ", 100 + n / 250, n % 250))
            .collect();
        let eth0 = |keys: &str, priority: u32| {
            let addresses = ["10.0.0.2/24", "fd00::2/64"]
                .map(|address| format!("{{address: '{address}', routePriority: {priority}}}"));
            format!("LinkConfig, name: enx020000000000, addresses: [{}], {keys}", addresses.join(", "))
        };
        lab.start(None);
        let keys = format!("multicast: false, routes: [{many}{{gateway: 10.0.0.1, table: '1000'}}]");
        lab.configure_with(&[&eth0(&keys, 77), "LinkConfig, name: eth1, up: false"]);
        lab.until(|| run("ip route show proto 67").lines().count() == 1000 && lab.condition("network") == "Ready: ");
        assert!(
            run("ip route show table 1000").starts_with("default via 10.0.0.1") && !lab.address().has_default_route
        );
        assert!(
            run("ip route show 10.0.0.0/24").contains("metric 77")
                && run("ip -6 route show fd00::/64").contains("metric 77")
        );
        assert!(!run("ip link show eth0").contains("MULTICAST") && !run("ip link show eth1").contains(",UP"));

        lab.restart();
        lab.configure_with(&[&eth0("", 0)]);
        lab.until(|| run("ip route show table all proto 67").is_empty() && !kernel().contains("metric 77"));
        lab.until(|| run("ip link show eth0").contains("MULTICAST") && run("ip link show eth1").contains(",UP"));
        assert!(kernel().contains("10.0.0.2/24") && kernel().contains("fd00::2/64"));
    });
}

#[test]
fn the_sort_algorithm_orders_the_addresses_of_a_link() {
    isolated(|mut lab| {
        plug(0);
        lab.start(None);
        lab.configure_with(&["LinkConfig, name: eth0, addresses: [{address: 10.9.0.1/24}, {address: 10.1.0.1/16}, {address: 10.1.5.1/24}]"]);
        lab.until_primary("10.9.0.1");
        let network = crate::machine_config::MachineConfig::active(lab.store()).unwrap().config.network.clone();
        for (order, first) in
            [(corten_config::AddressOrder::Lowest, "10.1.0.1"), (corten_config::AddressOrder::MostSpecific, "10.1.5.1")]
        {
            lab.configure(corten_config::Network { address_order: Some(order), ..network.clone() });
            lab.until_primary(first);
        }
    });
}

#[test]
fn kernel_arguments_hold_until_the_config_gives_the_link_an_address() {
    isolated(|mut lab| {
        plug(0);
        lab.host.arguments = KernelNetwork::parse("ip=10.0.0.9::192.0.2.1:24:::off:10.0.0.53");
        lab.start(None);
        lab.until(|| kernel().contains("default via 192.0.2.1"));
        lab.until(|| {
            lab.store().get::<ResolverStatus>(ResolverStatus::ID).is_some_and(|it| it.servers == [ip("10.0.0.53")])
        });
        lab.configure_with(&["LinkConfig, name: eth0, mtu: 1400"]);
        lab.until(|| lab.address().mtu == 1400 && lab.address().all == [ip("10.0.0.9")]);
        lab.configure_with(&["LinkConfig, name: eth0, addresses: [{address: 10.0.0.2/24}]"]);
        lab.until(|| lab.address().all == [ip("10.0.0.2")] && !kernel().contains("192.0.2.1"));
    });
}

#[test]
fn ethtool_settings_are_undone_after_a_restart_and_a_bad_one_blocks_no_other() {
    isolated(|mut lab| {
        run(
            "ip link add eth0 numrxqueues 4 numtxqueues 4 type veth peer port0 numrxqueues 4 numtxqueues 4 netns switch",
        );
        run(&format!("{SWITCH} ip link set port0 up"));
        let shown = || (run("ethtool --show-features eth0"), run("ethtool --show-channels eth0"));
        let before = shown();
        lab.start(None);
        lab.configure_with(&[
            "EthernetConfig, name: eth0, channels: {rx: 2}, rings: {rx: 64}, features: {tx-tcp-segmentation: false, rx-gro: true}",
        ]);
        lab.until(|| lab.condition("ethernet").contains("eth0: rings.rx: the driver has no such setting"));
        let (features, channels) = shown();
        assert!(
            features.contains("tx-tcp-segmentation: off") && features.contains("generic-receive-offload: on"),
            "{features}"
        );
        assert!(channels.contains("RX:\t\t2"), "{channels}");
        lab.start(Some(Default::default()));
        lab.until(|| shown() == before);
    });
}
