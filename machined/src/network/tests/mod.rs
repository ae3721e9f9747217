//! Both controllers against a real kernel, dnsmasq and QEMU, and the values that unit tests share.

mod dhcp;
mod ipv6;
pub mod lab;
mod links;
mod names;
mod static_config;

use std::net::IpAddr;

use corten_config::{DEFAULT_ROUTE_METRIC, Interface, MAIN_TABLE, Route};
use proptest::test_runner::{Config, RngSeed};

use super::kernel::Link;

pub fn seeded() -> Config {
    Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn ethernet(number: u8) -> Link {
    let (name, mac) = (format!("eth{number}"), Some([2, 0, 0, 0, 0, number]));
    Link { index: number.into(), name, mac, physical: true, up: true, carrier: true, mtu: 1500, ..Link::default() }
}

pub fn interface(name: &str) -> Interface {
    Interface::named(name)
}

pub fn static_route(destination: &str, gateway: &str) -> Route {
    let destination = destination.parse().unwrap();
    Route {
        destination,
        gateway: Some(ip(gateway)),
        source: None,
        metric: DEFAULT_ROUTE_METRIC,
        mtu: None,
        table: MAIN_TABLE,
    }
}
