use corten_config::{HostEntry, Hostname, Interface, Network};

use super::lab::{isolated, plug};
use super::{interface, ip};
use crate::network::dns_name::DnsName;

fn with_address(hostname: Hostname) -> Network {
    let eth0 = Interface { addresses: vec!["10.0.0.2/24".parse().unwrap()], ..interface("eth0") };
    Network { hostname, interfaces: vec![eth0], ..Network::default() }
}

#[test]
fn a_late_dhcp_name_is_waited_for_and_then_only_the_config_changes_it() {
    isolated(|mut lab| {
        let naming = |name| format!("--dhcp-range=10.0.0.50,10.0.0.50,1h --dhcp-host=02:00:00:00:00:00,{name}");
        lab.start(Some(Network::default()));
        assert!(!lab.until_hostname(|_| true).settled);
        plug(0);
        let server = lab.dnsmasq(0, &naming("first"));
        assert_eq!(lab.until_hostname(|status| status.settled).hostname, "first");
        let machine_id = lab.read("etc/machine-id");
        assert_eq!(machine_id.len(), 33);

        drop(server);
        let _server = lab.dnsmasq(0, &naming("second"));
        lab.reboot(Some(Network::default()));
        lab.until(|| lab.read("etc/hosts").contains("10.0.0.50"));
        assert_eq!(lab.read("etc/hostname"), "first\n");

        lab.configure(Network {
            hostname: Hostname::Explicit("third.lab.test".into()),
            nameservers: vec![ip("192.0.2.53")],
            host_entries: vec![HostEntry { address: ip("192.0.2.7"), names: vec!["registry".into(), "mirror".into()] }],
            ..Network::default()
        });
        lab.until_hostname(|status| status.settled && status.hostname == "third");
        assert_eq!(lab.read("etc/resolv.conf"), "nameserver 192.0.2.53\nsearch lab.test\n");
        assert!(lab.read("etc/hosts").ends_with("\n192.0.2.7 registry mirror\n"));
        lab.until(|| lab.read("port0").contains("client provides name: third"));

        lab.reboot(Some(Network::default()));
        let status = lab.until_hostname(|status| status.settled);
        assert_eq!((status.hostname.as_str(), status.domain.as_deref()), ("third", Some("lab.test")));
        assert_eq!(lab.read("etc/machine-id"), machine_id);
    });
}

#[test]
fn the_name_shown_in_maintenance_mode_is_the_one_that_is_saved() {
    isolated(|mut lab| {
        plug(0);
        lab.start(None);
        let shown = lab.until_hostname(|_| true);
        assert_eq!((shown.hostname.len(), shown.settled), ("corten-xxx-xxx".len(), false));
        assert_eq!(lab.host.state.read_dir().unwrap().count(), 0);
        lab.configure(with_address(Hostname::Stable));
        assert_eq!(lab.until_hostname(|status| status.settled).hostname, shown.hostname);
    });
}

#[test]
fn a_name_can_come_from_the_address() {
    isolated(|mut lab| {
        plug(0);
        lab.start(Some(with_address(Hostname::FromAddress)));
        assert_eq!(lab.until_hostname(|status| status.settled).hostname, "corten-10-0-0-2");
    });
}

#[test]
fn an_unreadable_saved_name_is_replaced_only_by_one_from_the_config() {
    isolated(|mut lab| {
        let newer = r#"{"version":2,"data":{}}"#;
        std::fs::write(lab.host.state.join("node-identity.json"), newer).unwrap();
        lab.host.given_hostname = DnsName::parse("sandbox-1");
        lab.start(Some(Network::default()));
        assert!(!lab.until_hostname(|status| status.hostname == "sandbox-1").settled);
        assert!(lab.condition("hostname").contains("it has format 2"));
        assert_eq!(lab.read("state/node-identity.json"), newer);
        lab.configure(with_address(Hostname::Explicit("again".into())));
        lab.until_hostname(|status| status.settled && status.hostname == "again");
    });
}
