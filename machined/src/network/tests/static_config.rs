use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use corten_config::{Interface, Network, Route};

use super::lab::{isolated, kernel, plug, run};
use super::{interface, ip, static_route};
use crate::network::netlink::Netlink;
use crate::network::{ExtraRoute, LinkStatus};

fn eth0(addresses: &[&str], routes: Vec<Route>, mtu: Option<u32>) -> Network {
    let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
    Network { interfaces: vec![Interface { addresses, routes, mtu, ..interface("eth0") }], ..Network::default() }
}

#[test]
fn what_the_config_adds_it_takes_away_and_nothing_else() {
    isolated(|mut lab| {
        plug(0);
        let routes = vec![
            static_route("0.0.0.0/0", "10.0.0.1"),
            Route {
                mtu: Some(1300),
                source: Some(ip("10.0.0.2")),
                metric: 0,
                ..static_route("10.8.0.0/16", "10.0.0.1")
            },
            Route { gateway: None, ..static_route("10.9.0.0/16", "10.0.0.1") },
            Route { metric: 0, ..static_route("::/0", "fd00::1") },
            static_route("::/0", "fd00::9"),
        ];
        lab.start(Some(eth0(&["10.0.0.2/24", "fd00::2/64"], routes, Some(9000))));
        lab.until(|| lab.address().all == [ip("10.0.0.2"), ip("fd00::2")] && lab.condition("network") == "Ready: ");
        for part in
            ["default via 10.0.0.1", "src 10.0.0.2 mtu 1300", "10.9.0.0/16 dev eth0", "via fd00::1", "via fd00::9"]
        {
            assert!(kernel().contains(part), "{part} is not in {}", kernel());
        }
        assert_eq!(lab.store().get::<LinkStatus>("eth0").unwrap().mtu, 9000);

        run("ip address add 10.0.0.77/24 dev eth0");
        run("ip route append default via 10.0.0.254 metric 1024");
        lab.start(Some(eth0(&["fd00::2/80"], vec![], None)));
        lab.until(|| lab.address().all == [ip("10.0.0.77"), ip("fd00::2")] && lab.address().mtu == 1500);
        assert_eq!(run("ip route show proto 67") + &run("ip -6 route show proto 67"), "");
        assert!(kernel().contains("default via 10.0.0.254") && kernel().contains("fd00::2/80"), "{}", kernel());
    });
}

#[test]
fn a_bad_item_is_named_and_blocks_no_other() {
    isolated(|mut lab| {
        plug(0);
        let routes = vec![static_route("10.1.0.0/16", "192.0.2.1"), static_route("10.2.0.0/16", "10.0.0.1")];
        lab.start(Some(eth0(&["10.0.0.2/24"], routes, Some(1_000_000))));
        lab.until_primary("10.0.0.2");
        assert!(kernel().contains("10.2.0.0/16 via 10.0.0.1"));
        let condition = lab.condition("network");
        assert!(condition.contains("eth0: adding the route to 10.1.0.0/16 via 192.0.2.1"), "{condition}");
        assert!(condition.contains("eth0: setting MTU 1000000"), "{condition}");
    });
}

#[test]
fn drift_is_undone() {
    isolated(|mut lab| {
        plug(0);
        lab.start(Some(eth0(&["10.0.0.2/24"], vec![static_route("0.0.0.0/0", "10.0.0.1")], None)));
        lab.until_primary("10.0.0.2");
        for drift in ["ip route del default", "ip address flush eth0", "ip link set eth0 down"] {
            run(drift);
            lab.until(|| kernel().contains("default via 10.0.0.1"));
        }
    });
}

#[test]
fn in_a_sandbox_the_provisioners_address_is_used_and_left_alone() {
    isolated(|mut lab| {
        plug(0);
        run("ip address add 10.0.0.9/24 dev eth0");
        lab.host.default_dhcp = false;
        lab.start(Some(Network::default()));
        lab.until_primary("10.0.0.9");
        assert!(!lab.address().has_default_route);

        let destination = "10.96.0.0/12".parse().unwrap();
        lab.store().put("services", ExtraRoute { destination, link: "eth0".into(), metric: 9 });
        lab.until(|| kernel().contains("10.96.0.0/12 dev eth0"));
        lab.store().remove::<ExtraRoute>("services");
        lab.until(|| !kernel().contains("10.96.0.0/12"));
        assert!(kernel().contains("10.0.0.9/24"));
    });
}

#[test]
fn pod_links_cause_no_pass_unless_events_were_lost() {
    isolated(|lab| {
        let wakes = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&wakes);
        let wake = move || _ = counter.fetch_add(1, Ordering::Relaxed);
        let _netlink = lab.within(|| Netlink::connect(true, wake).unwrap());
        let churn = "link add veth1 up type veth peer veth2\nlink set veth2 up\naddress add 10.244.0.1/24 dev veth1\nlink del veth1\n";

        std::fs::write("/run/churn", churn).unwrap();
        run("ip -batch /run/churn");
        // Events come in order, so once this link's has arrived, so have the others.
        run("ip link add bridge0 type bridge");
        lab.until(|| wakes.load(Ordering::Relaxed) > 0);
        assert_eq!(wakes.load(Ordering::Relaxed), 1);

        let flood: String =
            (0..20_000).map(|metric| format!("route add blackhole 192.0.2.1 metric {metric}\n")).collect();
        std::fs::write("/run/churn", flood).unwrap();
        run("ip -batch /run/churn");
        lab.until(|| wakes.load(Ordering::Relaxed) > 1);
    });
}
