//! A switch with dnsmasq on it, in the tests' own network namespace, and two virtual machines with cards to spare.
//!
//! | Card of node N | Hardware address | Leads to |
//! |---|---|---|
//! | eth2, eth3 | 02:77:00:00:0N:02 and :03 | The switch, where the test is 10.77.0.1 and fd77::1 |
//! | eth4, eth5 | 02:77:00:00:0N:04 and :05 | The same card of the other node, since a Linux bridge would eat LACP |

use std::fs::File;
use std::net::{IpAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, Env, Node, Program, Provisioner, WITHOUT_KUBERNETES};

/// The first card on the switch gets 10.77.0.1N and fd77::1N, and renews the former every 10 s.
const DNSMASQ: &str = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --no-ping --leasefile-ro \
    --log-facility=- --interface=lan --bind-dynamic --dhcp-authoritative --enable-ra \
    --dhcp-range=10.77.0.100,10.77.0.199,2m --dhcp-option=option:T1,10 --dhcp-range=fd77::100,fd77::199,slaac,64,2m \
    --dhcp-host=02:77:00:00:01:02,10.77.0.11,[fd77::11] --dhcp-host=02:77:00:00:02:02,10.77.0.12,[fd77::12] \
    --host-record=second.lan.test,10.77.0.12";
const CABLES: [u8; 2] = [4, 5];

pub struct Lan<'a> {
    pub cluster: &'a Cluster<'a>,
}

/// Ends dnsmasq when dropped.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn ip(words: &str) -> Result<()> {
    Program::new("ip").words(words).run().map(drop)
}

fn add_port(name: &str) -> Result<()> {
    ip(&format!("tuntap add {name} mode tap")).and_then(|()| ip(&format!("link set {name} master lan up")))
}

impl Env {
    /// The nodes are in maintenance mode, and `controlplane.yaml` of the cluster has Kubernetes off.
    pub fn with_lan(&self, body: impl FnOnce(&Lan) -> Result<()>) -> Result<()> {
        for words in [
            "link add lan address 02:77:00:00:00:01 up type bridge mcast_snooping 0",
            "address add 10.77.0.1/24 dev lan",
            "address add fd77::1/64 dev lan nodad",
        ] {
            ip(words)?;
        }
        ["port1-2", "port1-3", "port2-2", "port2-3"].into_iter().try_for_each(add_port)?;
        let log = File::create(self.home().join("dnsmasq.log"))?;
        let _server =
            Server(std::process::Command::new("dnsmasq").args(DNSMASQ.split_whitespace()).stderr(log).spawn()?);

        let mut arguments = Vec::new();
        for card in 2..=5 {
            let cable = match CABLES.contains(&card) {
                true => format!("dgram,local.type=unix,local.path=near{card},remote.type=unix,remote.path=far{card}"),
                false => format!("tap,ifname=port{{node}}-{card},script=no,downscript=no"),
            };
            // LACP needs to know a card's speed.
            let device = format!("virtio-net-pci,romfile=,speed=1000,duplex=full,mac=02:77:00:00:0{{node}}:0{card}");
            arguments.push(format!("-netdev {cable},id=eth{card} -device {device},netdev=eth{card}"));
        }
        arguments.push("-device pcie-root-port,id=spare,chassis=1".to_owned());
        let flags: String = arguments.join(" ").split(' ').map(|word| format!(" --qemu-arg={word}")).collect();

        self.write(
            "lan.yaml",
            format!("machine: {{network: {{nameservers: [10.77.0.1]}}}}\n---\n{WITHOUT_KUBERNETES}"),
        )?;
        let flags = format!("--controlplanes 2 --memory 768 --skip-config --config-patch @lan.yaml{flags}");
        self.with_cluster(Provisioner::Qemu, &flags, |cluster| {
            for (near, far) in [(0, 1), (1, 0)].map(|(near, far)| (&cluster.nodes[near], &cluster.nodes[far])) {
                for card in CABLES {
                    symlink(
                        format!("../{}/near{card}", far.name),
                        cluster.file(&near.name).join(format!("far{card}")),
                    )?;
                }
            }
            body(&Lan { cluster })
                .inspect_err(|_| println!("---- dnsmasq\n{}", self.read("dnsmasq.log").unwrap_or_default()))
        })
    }
}

impl Lan<'_> {
    fn qemu(&self, node: &Node, command: &str, arguments: Value) -> Result<()> {
        corten_provision::tell_qemu(&self.cluster.file(&node.name), command, &arguments)
    }

    /// The node sees the carrier come or go.
    pub fn set_cable(&self, node: &Node, card: &str, plugged: bool) -> Result<()> {
        self.qemu(node, "set_link", json!({ "name": card, "up": plugged }))
    }

    /// Gives a running node one more card on the switch.
    pub fn plug_in_card(&self, node: &Node, mac: &str) -> Result<()> {
        add_port("port-spare")?;
        let cable = json!({ "type": "tap", "id": "extra", "ifname": "port-spare", "script": "no", "downscript": "no" });
        self.qemu(node, "netdev_add", cable)?;
        let card = json!({ "driver": "virtio-net-pci", "bus": "spare", "netdev": "extra", "romfile": "", "mac": mac });
        self.qemu(node, "device_add", card)
    }

    pub fn route(&self, destination: &str, gateway: &str) -> Result<()> {
        ip(&format!("route add {destination} via {gateway}"))
    }

    /// Waits until a node's API takes a connection at each address.
    pub fn reach(&self, addresses: &[&str]) -> Result<()> {
        addresses.iter().try_for_each(|address| {
            let api = (address.parse::<IpAddr>()?, 50000).into();
            let connect = || {
                TcpStream::connect_timeout(&api, Duration::from_secs(2)).with_context(|| format!("reaching {address}"))
            };
            super::retry(super::PATIENCE / 3, connect).map(drop)
        })
    }
}
