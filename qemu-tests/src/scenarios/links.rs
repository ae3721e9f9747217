//! Bonds, VLANs, bridges, WireGuard and DHCP between two virtual machines and dnsmasq.
//!
//! The first node has the 1.11 form and routes for the test. The second has the 1.12 documents.
//! The WireGuard keys are the examples of RFC 7748.

use anyhow::{Result, ensure};

use crate::harness::{Env, Lan, Node, PATIENCE, expect_text, retry, step};

const FIRST: &str = r#"
machine:
  sysctls: {net.ipv4.ip_forward: "1", net.ipv6.conf.all.forwarding: "1"}
  network:
    interfaces:
      - interface: bond0
        bond:
          deviceSelectors: [{hardwareAddr: "02:77:00:00:01:02"}, {hardwareAddr: "02:77:00:00:01:03"}]
          mode: active-backup
          primary: eth2
        dhcp: true
        dhcpOptions: {ipv6: true}
      - interface: bond1
        bond: {interfaces: [eth4, eth5], mode: 802.3ad, lacpRate: fast, xmitHashPolicy: layer3+4, adActorSysPrio: 7, updelay: 250}
        mtu: 2000
        vlans: [{vlanId: 7, addresses: [10.78.0.1/24]}]
      - deviceSelector: {hardwareAddr: "02:77:00:00:01:09"}
        addresses: [10.81.0.1/24]
      - interface: wg0
        addresses: [10.79.0.1/24]
        routes: [{network: 10.80.0.0/24}]
        wireguard:
          privateKey: dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=
          peers: [{publicKey: "3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=", endpoint: "second.lan.test:51820", allowedIPs: [10.80.0.0/24]}]
"#;

const SECOND: [&str; 10] = [
    r#"LinkAliasConfig, name: uplink, selector: {match: 'mac(link.permanent_addr).endsWith(":02:02")'}"#,
    "BondConfig, name: bond0, links: [uplink, eth3], bondMode: active-backup, resendIGMP: 2",
    "BridgeConfig, name: br0, links: [bond0], vlan: {filtering: true}",
    "DHCPv4Config, name: br0",
    "DHCPv6Config, name: br0",
    "BondConfig, name: bond1, links: [eth4, eth5], bondMode: 802.3ad, lacpRate: fast, minLinks: 1, adLACPActive: 'on', mtu: 2000",
    "VLANConfig, name: storage, parent: bond1, vlanID: 7, addresses: [{address: 10.78.0.2/24}]",
    "DummyLinkConfig, name: dummy0, addresses: [{address: 10.80.0.2/32}]",
    "WireguardConfig, name: wg0, privateKey: 'XasIfmJKikt54X+Lg4AO5m87sSkmGLb9HC+LJ/+I4Os=', listenPort: 51820, \
     peers: [{publicKey: 'hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=', allowedIPs: [10.77.0.1/32]}]",
    "EthernetConfig, name: uplink, rings: {rx: 128}, features: {tx-tcp-segmentation: false}",
];

/// Every option of bonds, each in a mode that has it. They go onto dummy links of the second node.
const BONDS: [&str; 4] = [
    "bondMode: active-backup, arpInterval: 900, arpIpTargets: [10.82.0.1], nsIp6Targets: ['fd82::1'], arpValidate: filter-backup, \
     arpAllTargets: all, missedMax: 3, failOverMac: follow, primaryReselect: failure, numPeerNotif: 4",
    "bondMode: balance-rr, packetsPerSlave: 5, miimon: 300, downdelay: 700, peerNotifDelay: 600, useCarrier: true, allSlavesActive: 1",
    "bondMode: balance-tlb, tlbLogicalLb: 0, lpInterval: 6, xmitHashPolicy: encap3+4, hardwareAddr: '02:77:00:00:00:77'",
    "bondMode: 802.3ad, adSelect: count, adUserPortKey: 9, adActorSysPrio: 8, adLACPActive: 'off'",
];

/// The second node's addresses on the VLAN and behind the tunnel, which the test reaches only through the first.
const BEYOND: [&str; 2] = ["10.78.0.2", "10.80.0.2"];
/// From DHCPv4, DHCPv6 and SLAAC. They depend on the hardware addresses of the bond and the bridge.
const LEASED: [&str; 6] =
    ["10.77.0.11", "10.77.0.12", "fd77::11", "fd77::12", "fd77::77:ff:fe00:102", "fd77::77:ff:fe00:202"];

pub fn stacked_links_carry_traffic(env: &Env) -> Result<()> {
    env.write("first.yaml", FIRST)?;
    env.write("second.yaml", SECOND.map(document).concat())?;
    env.with_lan(|lan| {
        let cluster = lan.cluster;
        let (first, second, base) = (&cluster.nodes[0], &cluster.nodes[1], cluster.file("controlplane.yaml"));
        BEYOND.iter().try_for_each(|address| lan.route(address, LEASED[0]))?;
        step("both forms apply", || {
            for (node, patch) in [(first, "first"), (second, "second")] {
                let words = format!("apply-config --insecure -n {} --config-patch @{patch}.yaml -f", node.address);
                env.osctl(&words).arg(&base).run()?;
            }
            expect_working(lan)
        })?;
        step("bonds survive the loss of either link", || {
            for (cards, plugged) in [
                (["eth2", "eth4"], false),
                (["eth2", "eth4"], true),
                (["eth3", "eth5"], false),
                (["eth3", "eth5"], true),
            ] {
                cards.iter().try_for_each(|card| lan.set_cable(first, card, plugged))?;
                lan.set_cable(second, cards[1], plugged)?;
                lan.reach(&[LEASED[0], BEYOND[0]])?;
            }
            Ok(())
        })?;
        step("a short lease is renewed", || {
            let expiry =
                || anyhow::Ok(cluster.osctl_on(first, "get dhcp bond0").json()?["spec"]["lease"]["expiresAt"].as_u64());
            let discoveries =
                || anyhow::Ok(env.read("dnsmasq.log")?.matches("DHCPDISCOVER(lan) 02:77:00:00:01:02").count());
            let before = (expiry()?, discoveries()?);
            cluster.eventually(|| {
                (expiry()? > before.0).then_some(()).ok_or_else(|| anyhow::anyhow!("the lease is as it was"))
            })?;
            ensure!(before.0.is_some() && discoveries()? == before.1, "the node asked for a new lease");
            Ok(())
        })?;
        for boot in ["a power cut", "a clean stop"] {
            step(&format!("it all comes back after {boot}"), || {
                for verb in [if boot == "a power cut" { "kill" } else { "stop" }, "start"] {
                    cluster.nodes.iter().try_for_each(|node| cluster.power_node(node, verb))?;
                }
                expect_working(lan)
            })?;
        }
        step("a card that is plugged in gets its address", || {
            lan.plug_in_card(first, "02:77:00:00:01:09")?;
            cluster.eventually(|| cluster.osctl_on(first, "get addresses").prints(&["eth6/10.81.0.1/24"]))
        })?;
        step("a changed bond is made anew beneath its VLAN", || {
            env.write("first.yaml", FIRST.replace("layer3+4", "layer2+3"))?;
            cluster.osctl_on(first, "apply-config --config-patch @first.yaml").arg("-f").arg(&base).run()?;
            cluster.eventually(|| expect_text(&read(lan, first, "/proc/net/bonding/bond1")?, &["layer2+3"]))?;
            lan.reach(&BEYOND)
        })?;
        step("the card has its settings, and nothing is left to do", || {
            retry(PATIENCE / 10, || {
                for controller in ["network", "wireguard", "ethernet"] {
                    cluster.osctl_on(second, "get conditions").arg(controller).prints(&["Ready"])?;
                }
                cluster
                    .osctl_on(second, "get ethtool eth2 -o yaml")
                    .prints(&["rings.rx: 128", "features.tx-tcp-segmentation: 0"])
            })
        })?;
        step("the kernel takes the rarer options as they are", || rarer_options(lan))?;
        step("removing the documents removes the links", || {
            cluster.osctl_on(second, "apply-config").arg("-f").arg(&base).run()?;
            cluster.eventually(|| {
                let links = cluster.osctl_on(second, "get links").documents()?;
                ensure!(
                    links.iter().all(|link| link["spec"]["kind"] == "" && link["spec"]["master"].is_null()),
                    "{links:?}"
                );
                cluster.osctl_on(second, "get addresses").prints(&["eth2/10.77.0.12/24"])
            })
        })
    })
}

fn document(keys: &str) -> String {
    format!("---\n{{apiVersion: v1alpha1, kind: {keys}}}\n")
}

fn rarer_options(lan: &Lan) -> Result<()> {
    let (cluster, second) = (lan.cluster, &lan.cluster.nodes[1]);
    let mut patch = cluster.env.read("second.yaml")?;
    for (number, options) in BONDS.iter().enumerate() {
        patch += &document(&format!("DummyLinkConfig, name: member{number}"));
        patch += &document(&format!("BondConfig, name: rare{number}, links: [member{number}], {options}"));
    }
    patch += &document("VLANConfig, name: outer, parent: bond1, vlanID: 7, vlanMode: 802.1ad");
    let key = format!("{}=", "Q".repeat(43));
    patch += &document(&format!(
        "WireguardConfig, name: wg1, privateKey: '{key}', firewallMark: 5, \
         peers: [{{publicKey: '{key}', presharedKey: '{key}', persistentKeepaliveInterval: 1m, allowedIPs: ['fd83::/64']}}]"
    ));
    cluster.env.write("rare.yaml", patch)?;
    cluster
        .osctl_on(second, "apply-config --config-patch @rare.yaml")
        .arg("-f")
        .arg(cluster.file("controlplane.yaml"))
        .run()?;
    let shown = [
        ("/proc/net/bonding/rare0", ["member0", "10.82.0.1", "fail_over_mac follow"]),
        ("/proc/net/bonding/rare1", ["member1", "Down Delay (ms): 600", "Peer Notification Delay (ms): 600"]),
        ("/proc/net/bonding/rare2", ["member2", "transmit load balancing", "encap3+4"]),
        ("/proc/net/bonding/rare3", ["member3", "LACP active: off", "System priority: 8"]),
        ("/proc/net/vlan/config", ["outer", "storage", "bond1"]),
    ];
    retry(PATIENCE / 10, || {
        shown.iter().try_for_each(|(file, parts)| expect_text(&read(lan, second, file)?, parts))?;
        cluster.osctl_on(second, "get wireguard wg1 -o yaml").prints(&["fd83::/64"])?;
        cluster.osctl_on(second, "get conditions network").prints(&["Ready"])
    })?;
    // An option that the kernel stored in another form would be set again at each pass.
    let log = cluster.osctl_on(second, "logs machined").run()?;
    ensure!(!log.contains("setting the bond's options") && log.matches("wg1: updated").count() == 1, "{log}");
    Ok(())
}

fn read(lan: &Lan, node: &Node, path: &str) -> Result<String> {
    lan.cluster.talosctl_on(node, "read").arg(path).run()
}

fn expect_working(lan: &Lan) -> Result<()> {
    let cluster = lan.cluster;
    lan.reach(&LEASED)?;
    lan.reach(&BEYOND)?;
    for node in &cluster.nodes {
        cluster.eventually(|| {
            expect_text(&read(lan, node, "/proc/net/bonding/bond1")?, &["Number of ports: 2", "LACP rate: fast"])
        })?;
        let shown = cluster.osctl_on(node, "get wireguard -o yaml").run()?;
        // The kernel changes a few bits at each end of a private key.
        ensure!(!shown.contains("CnMYpX08FsFyUbJm") && !shown.contains("fmJKikt54X+Lg4AO"), "a private key is shown");
    }
    Ok(())
}
