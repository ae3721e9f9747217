use std::fs::File;
use std::io::{Write, stderr};

use corten_config::{Dhcp, Interface, Network};

use super::lab::{SWITCH, isolated, kernel, plug, run};
use super::{interface, ip};
use crate::network::{DhcpStatus, ExtraRoute, RouteStatus};

/// Leases exactly 10.0.0.50.
const ONE_ADDRESS: &str = "--dhcp-range=10.0.0.50,10.0.0.50,1h";

#[test]
fn a_hot_plugged_link_gets_every_option_and_loses_them_with_dhcp() {
    isolated(|mut lab| {
        lab.start(None);
        lab.until(|| kernel().contains("127.0.0.1/8") && lab.condition("network").contains("no link to manage"));
        plug(0);
        let _server = lab.dnsmasq(
            0,
            "--dhcp-range=10.0.0.50,10.0.0.50,1h --dhcp-host=02:00:00:00:00:00,Rack1 --domain=lab.test \
             --dhcp-option=6,10.0.0.53,10.0.0.54 --dhcp-option=26,1400 --dhcp-option=119,a.lab.test,b.lab.test \
             --dhcp-option=121,0.0.0.0/0,192.0.2.1,172.16.0.0/12,10.0.0.2,10.7.0.0/16,0.0.0.0",
        );
        lab.until_primary("10.0.0.50");
        assert_eq!((lab.address().mtu, lab.address().has_default_route), (1400, true));
        let routes = run("ip route show proto 67");
        let starts =
            ["default via 192.0.2.1 ", "10.7.0.0/16 dev eth0", "172.16.0.0/12 via 10.0.0.2 ", "192.0.2.1 dev eth0"];
        assert!(routes.lines().count() == 4 && starts.iter().all(|start| routes.contains(start)), "{routes}");

        lab.until_hostname(|status| status.hostname == "rack1" && !status.settled);
        let resolv_conf = "nameserver 10.0.0.53\nnameserver 10.0.0.54\nsearch a.lab.test b.lab.test lab.test\n";
        assert_eq!(lab.read("etc/resolv.conf"), resolv_conf);
        assert!(lab.read("etc/hosts").ends_with("\n10.0.0.50 rack1.lab.test rack1\n"));
        assert_eq!(nix::unistd::gethostname().unwrap(), "rack1");

        lab.configure(Network { interfaces: vec![interface("eth0")], ..Network::default() });
        lab.until(|| run("ip route").is_empty() && run("ip link show eth0").contains("mtu 1500"));
        lab.until(|| lab.address().all.is_empty() && !lab.read("etc/resolv.conf").contains("nameserver"));
    });
}

#[test]
fn a_renewal_is_unicast_and_a_rebind_is_broadcast() {
    isolated(|mut lab| {
        plug(0);
        let _server = lab.dnsmasq(0, &format!("{ONE_ADDRESS} --dhcp-option=option:T1,3 --dhcp-option=option:T2,6"));
        lab.start(None);
        lab.until_primary("10.0.0.50");
        let expiry = || lab.store().get::<DhcpStatus>("eth0").unwrap().lease.as_ref().unwrap().expires_at;
        run(&format!("{SWITCH} nft add table dhcp ; add chain dhcp in {{ type filter hook input priority 0 ; }}"));
        for blocked in ["255.255.255.255", "10.0.0.1"] {
            run(&format!("{SWITCH} nft flush chain dhcp in ; add rule dhcp in ip daddr {blocked} drop"));
            let before = expiry();
            lab.until(|| expiry() > before);
        }
    });
}

#[test]
fn a_cable_moved_to_another_network_brings_a_new_address() {
    isolated(|mut lab| {
        plug(0);
        let server = lab.dnsmasq(0, ONE_ADDRESS);
        lab.start(None);
        lab.until_primary("10.0.0.50");

        // The controllers see only the end result: a carrier, as before.
        drop(server);
        for step in
            ["link set port0 down", "address flush port0", "address add 10.5.0.1/24 dev port0", "link set port0 up"]
        {
            run(&format!("{SWITCH} ip {step}"));
        }
        let _server = lab.dnsmasq(0, "--dhcp-authoritative --dhcp-range=10.5.0.60,10.5.0.60,1h");
        lab.until_primary("10.5.0.60");
        assert!(lab.read("port0").contains("DHCPNAK"));
        assert!(kernel().contains("default via 10.5.0.1") && !kernel().contains("10.0.0."), "{}", kernel());
    });
}

#[test]
fn the_better_of_two_links_is_primary_though_it_answers_last() {
    isolated(|mut lab| {
        plug(0);
        plug(1);
        let _second = lab.dnsmasq(1, "--dhcp-range=10.0.1.50,10.0.1.50,1h");
        lab.start(None);
        lab.until(|| lab.address().all == [ip("10.0.1.50")]);
        let _first = lab.dnsmasq(0, ONE_ADDRESS);
        lab.until_primary("10.0.0.50");
        assert_eq!(lab.address().all, [ip("10.0.0.50"), ip("10.0.1.50")]);
        assert!(run("ip route get 192.0.2.1").contains("via 10.0.0.1"));
    });
}

#[test]
fn a_restart_changes_nothing_even_with_the_server_gone() {
    isolated(|mut lab| {
        // The better link never gets a lease, so the first choice of address has to wait for it.
        plug(0);
        plug(1);
        let server = lab.dnsmasq(1, "--dhcp-range=10.0.1.50,10.0.1.50,1h --dhcp-option=26,1400");
        lab.start(None);
        let destination = "10.96.0.0/12".parse().unwrap();
        lab.store().put("services", ExtraRoute { destination, link: "eth1".into(), metric: 9 });
        lab.until_primary("10.0.1.50");
        lab.until(|| lab.store().get::<RouteStatus>("eth1//10.96.0.0/12/9").is_some());
        let (address, hostname) = (lab.address(), lab.until_hostname(|_| true));
        drop(server);

        let _monitor = lab.background("events", "ip -4 monitor address route");
        let mut marks = 0..;
        let mut mark_events = |lab: &super::lab::Lab, range: &str| {
            lab.until(|| {
                run(&format!("ip route add blackhole {range} metric {}", marks.next().unwrap()));
                lab.read("events").contains(range)
            });
        };
        mark_events(&lab, "192.0.2.1");
        lab.start(None);
        lab.until(|| !lab.address().all.is_empty());
        assert_eq!((lab.address(), lab.until_hostname(|_| true)), (address, hostname));
        mark_events(&lab, "192.0.2.2");
        assert!(lab.read("events").lines().all(|line| line.starts_with("blackhole")), "{}", lab.read("events"));
    });
}

#[test]
fn qemus_restricted_user_network_gives_an_address_and_no_way_out() {
    if let Err(error) = File::options().read(true).write(true).open("/dev/net/tun") {
        // Unlike `eprintln!`, this is not captured.
        return writeln!(stderr(), "skipping the test of QEMU's DHCP server: /dev/net/tun: {error}").unwrap();
    }
    isolated(|mut lab| {
        let _qemu = lab.background(
            "port0",
            "qemu-system-x86_64 -machine none -nodefaults -display none -netdev user,id=user,restrict=on \
             -netdev tap,id=tap,ifname=tap0,script=no,downscript=no \
             -netdev hubport,id=a,hubid=0,netdev=user -netdev hubport,id=b,hubid=0,netdev=tap",
        );
        let dhcp = Some(Dhcp::default());
        lab.start(Some(Network { interfaces: vec![Interface { dhcp, ..interface("tap0") }], ..Network::default() }));
        lab.until_primary("10.0.2.15");
        assert!(!lab.address().has_default_route);
        assert!(lab.until_hostname(|status| status.settled).hostname.starts_with("corten-"));
    });
}
