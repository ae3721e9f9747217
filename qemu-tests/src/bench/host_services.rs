//! The host DNS's cached answers, and the time until a firewall is in force.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Samples, row};
use crate::harness::Provisioner::Sandbox;
use crate::harness::{Cluster, Env, Peer, WITHOUT_KUBERNETES};
use crate::scenarios::host_services::{HOST_DNS, apply, firewall, lets_in, rule};
use crate::scenarios::network::inside;

/// For the address of `a.test`.
const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
const QUERIES: u32 = 50_000;
const OUTSTANDING: u32 = 32;

pub fn run(env: &Env) -> Result<()> {
    env.write("patch.yaml", format!("{HOST_DNS}---\n{WITHOUT_KUBERNETES}"))?;
    env.with_cluster(Sandbox, "--config-patch @patch.yaml", |cluster| {
        let _upstream = inside(cluster.node(), Peer::name_server)?;
        for (name, address) in [("host DNS", "127.0.0.53:53"), ("dnsmasq, for comparison", "127.0.0.1:53")] {
            answers(cluster, name, address)?;
        }
        [1, 1000].into_iter().try_for_each(|rules| enforcement(cluster, rules))
    })
}

fn answers(cluster: &Cluster, name: &str, address: &str) -> Result<()> {
    let socket = inside(cluster.node(), || Ok(UdpSocket::bind("127.0.0.1:0")?))?;
    socket.connect(address)?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let exchange = |queries: u32, outstanding: u32| {
        let (started, mut reply) = (Instant::now(), [0; 512]);
        for turn in 1..queries + outstanding {
            if turn <= queries {
                socket.send(QUERY)?;
            }
            if turn >= outstanding {
                let length = socket.recv(&mut reply)?;
                ensure!(reply[..length].ends_with(&[192, 0, 2, 7]), "the answer is wrong");
            }
        }
        Ok(started.elapsed())
    };
    cluster.eventually(|| exchange(1, 1))?;
    Samples::take(2001, || exchange(1, 1))?.print(&format!("{name}: a cached answer"));
    let rate = f64::from(QUERIES) / exchange(QUERIES, OUTSTANDING)?.as_secs_f64();
    row(&format!("{name}: cached answers"), &format!("{rate:.0} a second"), &format!("{OUTSTANDING} at a time, UDP"));
    Ok(())
}

/// Each run's last rule opens another port.
fn enforcement(cluster: &Cluster, rules: u16) -> Result<()> {
    let filler = |number: u16| {
        rule(&format!("r{number}"), &number.to_string(), &format!("10.{}.{}.0/24", 100 + number / 256, number % 256))
    };
    let (others, mut port) = (firewall() + &(1..rules).map(filler).collect::<String>(), 20_000 + rules);
    apply(cluster, |text| text + &firewall())?;
    cluster.eventually(|| cluster.osctl("get firewall").prints(&["block", "true"]))?;
    let samples = Samples::take(5, || {
        port += 10;
        let started = Instant::now();
        apply(cluster, |text| text + &others + &rule("last", &port.to_string(), "0.0.0.0/0"))?;
        cluster.eventually(|| {
            ensure!(lets_in(cluster, port, Duration::from_millis(2))?, "port {port} is closed");
            Ok(started.elapsed())
        })
    })?;
    samples.print(&format!("`osctl apply-config` to an open port, firewall rules: {rules}"));
    Ok(())
}
