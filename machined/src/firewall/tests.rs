//! The firewall against the real kernel.

use std::fs::File;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use super::*;
use crate::machine_config::tests::new_config_text;
use crate::network::tests::lab::{Lab, SWITCH, isolated, plug, run};

const BLOCK: &str = "---\n{apiVersion: v1alpha1, kind: NetworkDefaultActionConfig, ingress: block}\n";
const SOURCES: [&str; 6] = ["10.8.0.1", "10.8.1.1", "10.8.1.200", "10.8.2.1", "fd08::1", "fd08:0:0:1::1"];
const SUBNETS: [&str; 8] =
    ["0.0.0.0/0", "10.8.0.0/16", "10.8.1.0/24", "10.8.1.128/25", "10.8.0.1", "::/0", "fd08::/32", "fd08::/64"];
const PORTS: [&str; 5] = ["50000", "50001", "49999-50000", "50000-50001", "6443"];
/// Open under every ruleset. Once a probe of it is answered, the earlier ones have had their verdict.
const OPEN_PORT: u16 = 9;

fn rule(name: &str, protocol: &str, ports: &str, ingress: &str) -> String {
    format!(
        "---\n{{apiVersion: v1alpha1, kind: NetworkRuleConfig, name: {name:?}, \
         portSelector: {{protocol: {protocol}, ports: [{ports}]}}, ingress: [{ingress}]}}\n"
    )
}

struct Node {
    lab: Lab,
    runtime: Runtime,
    base: String,
}

impl Node {
    fn new(lab: Lab) -> Self {
        plug(0);
        for line in [
            "ip link set lo up",
            "ip link set eth0 up",
            "ip address add 10.0.0.2/24 dev eth0",
            "ip address add fd00::2/64 dev eth0 nodad",
            "ip route add 10.8.0.0/16 via 10.0.0.1",
            "ip route add fd08::/32 via fd00::1",
            &format!("{SWITCH} ip link set lo up"),
            &format!("{SWITCH} ip address add fd00::1/64 dev port0 nodad"),
        ] {
            run(line);
        }
        for source in SOURCES {
            run(&format!("{SWITCH} ip address add {source} dev lo"));
        }
        let runtime = Runtime::default();
        lab.within(|| tokio::spawn(start(runtime.clone())));
        let open = rule("open", "tcp", &OPEN_PORT.to_string(), "{subnet: 0.0.0.0/0}, {subnet: '::/0'}");
        Self { lab, runtime, base: new_config_text() + &open }
    }

    fn enforce(&self, documents: &str) -> corten_config::Firewall {
        let config = corten_config::parse((self.base.clone() + documents).as_bytes()).unwrap().config;
        let (store, firewall) = (self.runtime.store(), config.firewall.clone());
        store.remove::<FirewallStatus>(FirewallStatus::ID);
        store.put(MachineConfig::ID, MachineConfig { config, documents: Default::default() });
        let names: Vec<_> = firewall.rules.iter().map(|rule| rule.name.clone()).collect();
        let status = || store.get::<FirewallStatus>(FirewallStatus::ID).filter(|status| status.rules == names);
        self.lab.until(|| status().is_some());
        assert!(status().unwrap().in_force, "{documents}: {:?}", store.get::<crate::runtime::Condition>("firewall"));
        firewall
    }

    /// Checks which of these connections get an answer, be it a refusal.
    #[track_caller]
    fn expect(&self, probes: &[(&str, u16, bool)], context: &str) {
        let last = [(SOURCES[0], OPEN_PORT, true), (SOURCES[4], OPEN_PORT, true)];
        let probes = [probes, &last].concat();
        let sockets = at_switch(|| probes.iter().map(|(source, port, _)| knock(source, *port)).collect::<Vec<_>>());
        let mut answered = vec![false; probes.len()];
        let mut rounds = 0;
        self.lab.until(|| {
            for (answered, socket) in answered.iter_mut().zip(&sockets) {
                *answered |= socket.peer_addr().is_ok() || socket.take_error().unwrap().is_some();
            }
            rounds += 1;
            rounds > 500 || probes.iter().zip(&answered).all(|((.., passes), answered)| *answered || !passes)
        });
        for (probe, answered) in probes.iter().zip(answered) {
            assert_eq!(answered, probe.2, "{probe:?} under\n{context}");
        }
    }
}

async fn start(runtime: Runtime) {
    spawn_in(&runtime, Path::new("/run")).await;
}

fn at_switch<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let enter = || setns(File::open("/run/netns/switch").unwrap(), CloneFlags::CLONE_NEWNET).map(|()| work());
    std::thread::scope(|scope| scope.spawn(enter).join()).unwrap().unwrap()
}

fn knock(source: &str, port: u16) -> Socket {
    let source = SocketAddr::new(source.parse().unwrap(), 0);
    let node: IpAddr = if source.is_ipv4() { "10.0.0.2" } else { "fd00::2" }.parse().unwrap();
    let socket = Socket::new(Domain::for_address(source), Type::STREAM.nonblocking(), None).unwrap();
    socket.bind(&source.into()).unwrap();
    let error = socket.connect(&SocketAddr::new(node, port).into()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(nix::libc::EINPROGRESS));
    socket
}

#[test]
fn the_config_foretells_the_verdict_of_the_kernel() {
    isolated(|lab| {
        let (node, mut random) = (Node::new(lab), fastrand::Rng::with_seed(1));
        for case in 0..30 {
            let mut documents = if random.bool() { BLOCK.to_owned() } else { String::new() };
            for number in 0..random.usize(1..4) {
                let ports: Vec<_> = (0..random.usize(1..3)).map(|_| random.choice(PORTS).unwrap()).collect();
                let entry = |_| match (random.choice(SUBNETS).unwrap(), random.choice(SUBNETS).unwrap(), random.u8(..3))
                {
                    (subnet, except, 0) => format!("{{subnet: '{subnet}', except: '{except}'}}"),
                    (subnet, ..) => format!("{{subnet: '{subnet}'}}"),
                };
                let ingress: Vec<_> = (0..(case + number) % 4).map(entry).collect();
                let protocol = random.choice(["tcp", "tcp", "tcp", "tcp", "udp", "icmp", "icmpv6"]).unwrap();
                documents += &rule(&format!("r{case}-{number}"), protocol, &ports.join(","), &ingress.join(","));
            }
            let firewall = node.enforce(&documents);
            let probe = |source: &'static str, port| (source, port, !firewall.drops_tcp(source.parse().unwrap(), port));
            let probes = SOURCES.map(|source| [50000, 50001].map(|port| probe(source, port)));
            node.expect(probes.as_flattened(), &documents);
        }
    });
}

#[test]
fn block_spares_what_a_node_needs_and_covers_translated_ports() {
    isolated(|lab| {
        let node = Node::new(lab);
        // As kube-proxy would for a NodePort. The port that it leads to is open.
        run("nft add table ip proxy ; add chain ip proxy nat { type nat hook prerouting priority -100 ; } ; \
             add rule ip proxy nat tcp dport { 30000, 30001 } redirect to :9");
        let vxlan = rule("vxlan", "udp", "4789", "{subnet: 10.0.0.0/24}");
        node.enforce(&(BLOCK.to_owned() + &vxlan + &rule("web", "tcp", "30001", "{subnet: 10.8.0.0/16}")));
        node.expect(&[(SOURCES[0], 30000, false), (SOURCES[0], 30001, true)], "a NodePort");

        let bind = |address: &str| UdpSocket::bind(address).unwrap();
        let passes = |from: &UdpSocket, to: &UdpSocket, wait| {
            from.send_to(b"x", to.local_addr().unwrap()).unwrap();
            to.set_read_timeout(Some(Duration::from_millis(wait))).unwrap();
            to.recv(&mut [0]).is_ok()
        };
        let (own, server) = (bind("10.0.0.2:5000"), at_switch(|| bind("10.0.0.1:67")));
        assert!(!passes(&server, &own, 50), "an unasked datagram");
        assert!(passes(&own, &server, 30_000) && passes(&server, &own, 30_000), "a reply");
        assert!(passes(&server, &bind("10.0.0.2:68"), 30_000), "DHCP");
        assert!(passes(&server, &bind("10.0.0.2:4789"), 30_000), "VXLAN");
        assert!(passes(&bind("127.0.0.1:0"), &own, 30_000), "loopback");
        run("ip address add 10.244.0.1/24 dev eth0");
        run(&format!("{SWITCH} ip address add 10.244.0.2/24 dev port0"));
        assert!(passes(&at_switch(|| bind("10.244.0.2:0")), &bind("10.244.0.1:0"), 30_000), "a pod");
    });
}

#[test]
fn only_our_table_is_loaded_restored_and_removed() {
    isolated(|lab| {
        let node = Node::new(lab);
        run("nft add table ip kube-proxy");
        node.enforce(&rule("a\"\nflush ruleset; $x # é", "tcp", "50000", "{subnet: 10.8.1.0/24}"));
        let listing = || run("nft --stateless list ruleset");
        let loaded = listing();
        assert!(loaded.contains("table ip kube-proxy") && loaded.contains("\"a__flush ruleset_ _x _ _\""), "{loaded}");
        for drift in ["delete table inet corten-ingress", "insert rule inet corten-ingress input accept"] {
            run(&format!("nft {drift}"));
            node.lab.until(|| listing() == loaded);
        }
        node.expect(&[(SOURCES[0], 50000, false), (SOURCES[1], 50000, true)], "the restored rules");
        node.runtime.store().remove::<MachineConfig>(MachineConfig::ID);
        node.lab.until(|| run("nft list tables") == "table ip kube-proxy\n");
    });
}
