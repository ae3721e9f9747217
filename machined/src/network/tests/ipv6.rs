use std::fs;

use serde_json::Value;

use super::ip;
use super::lab::{SWITCH, isolated, kernel, plug, run};
use crate::network::Dhcp6Status;

#[test]
fn slaac_and_dhcpv6_work_with_forwarding_on_and_the_lease_is_renewed() {
    isolated(|mut lab| {
        fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1").unwrap();
        plug(0);
        run("ip link set eth0 up");
        run(&format!("{SWITCH} ip address add fd00::1/64 dev port0 nodad"));
        // dnsmasq binds only the addresses that are ready when it starts.
        lab.until(|| {
            let addresses = run(&format!("{SWITCH} ip -6 address show port0"));
            addresses.contains("fe80::") && !addresses.contains("tentative")
        });
        let _server = lab.dnsmasq(
            0,
            "--enable-ra --dhcp-range=fd00::50,fd00::50,slaac,64,1h --dhcp-host=id:00:03:00:01:02:00:00:00:00:00,six \
             --dhcp-option=option6:dns-server,[fd00::53] --dhcp-option=option6:domain-search,lab.test",
        );
        lab.start(None);
        lab.configure_with(&["DHCPv6Config, name: eth0"]);
        lab.until(|| lab.address().all == [ip("fd00::50"), ip("fd00::ff:fe00:0")] && lab.address().has_default_route);
        assert_eq!(lab.until_hostname(|status| status.settled).hostname, "six");
        assert!(lab.read("etc/resolv.conf").contains("nameserver fd00::53\nsearch lab.test"));

        // dnsmasq asks for no renewal within a minute, so the saved lease is made to.
        let mut saved: Value = serde_json::from_str(&lab.read("run/network.json")).unwrap();
        saved["data"]["leases6"].as_object_mut().unwrap().values_mut().for_each(|lease| lease["renewAt"] = 0.into());
        fs::write(lab.host.run.join("network.json"), saved.to_string()).unwrap();
        lab.restart();
        lab.until(|| {
            assert!(kernel().contains("fd00::50/128"));
            lab.store().get::<Dhcp6Status>("eth0").is_some_and(|status| status.lease.as_ref().unwrap().renew_at > 0)
        });
        assert!(lab.read("port0").contains("DHCPRENEW"), "{}", lab.read("port0"));

        lab.configure_with(&["LinkConfig, name: eth0"]);
        lab.until(|| lab.address().all == [ip("fd00::ff:fe00:0")]);
    });
}
