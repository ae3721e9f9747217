//! Choosing addresses that no other cluster has, whichever user or state folder it belongs to.
//!
//! A claim is an abstract Unix socket. Like the addresses it belongs to a network namespace, and
//! it ends with the network keeper that holds it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::keeper::wait_until;
use crate::{Node, ProvisionerKind, Record, Request, Role};

/// The node API and the Kubernetes API, which the host forwards to each virtual machine.
pub(crate) const FORWARDED_PORTS: [u16; 2] = [50000, 6443];

pub(crate) fn in_subnet(subnet: u8, host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 5, subnet, host)
}

fn claim(what: impl std::fmt::Display) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("corten-cluster/{what}"))?)
}

/// Held from [`assign`] until the network keeper has made its claims.
pub(crate) fn lock() -> Result<UnixDatagram> {
    let locked = wait_until(Duration::from_secs(120), || match claim("lock") {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
        other => Ok(Some(other?)),
    });
    locked?.context("another `osctl cluster create` is stuck choosing its addresses")
}

/// Claims the addresses at which the host reaches a cluster's nodes.
pub(crate) fn claim_all(record: &Record) -> Result<Vec<UnixDatagram>> {
    let addresses = record.nodes.iter().map(|node| node.address);
    addresses.map(|address| claim(address).with_context(|| format!("another cluster now has {address}"))).collect()
}

/// Chooses a subnet, and names and numbers the nodes.
pub(crate) fn assign(request: &Request) -> Result<(u8, Vec<Node>)> {
    let count = usize::from(request.control_planes) + usize::from(request.workers);
    let (subnet, addresses) = match request.provisioner {
        // The network of virtual machines is invisible to the host, so all have the same.
        ProvisionerKind::Qemu => (0, free_loopback_addresses(count)?),
        ProvisionerKind::Sandbox => {
            let subnet = free_subnet()?;
            (subnet, (2..=u8::MAX).map(|host| in_subnet(subnet, host)).collect())
        }
    };
    let numbered = |role, count| (1..=count).map(move |number| (role, number));
    let roles = numbered(Role::ControlPlane, request.control_planes).chain(numbered(Role::Worker, request.workers));
    let nodes = roles.zip(addresses).zip(2..=u8::MAX).map(|(((role, number), address), host)| Node {
        name: format!("{}-{role}-{number}", request.name),
        role,
        address,
        cluster_address: in_subnet(subnet, host),
    });
    Ok((subnet, nodes.collect()))
}

fn free_loopback_addresses(count: usize) -> Result<Vec<Ipv4Addr>> {
    let is_free = |address: &Ipv4Addr| {
        claim(address).is_ok() && FORWARDED_PORTS.iter().all(|&port| TcpListener::bind((*address, port)).is_ok())
    };
    let free: Vec<_> = (2..=254).map(|host| Ipv4Addr::new(127, 0, 0, host)).filter(is_free).take(count).collect();
    ensure!(
        free.len() == count,
        "too few of 127.0.0.2 to 127.0.0.254 have the ports {FORWARDED_PORTS:?} free: \
         destroy a cluster, or stop the program that listens on one of these ports on all addresses"
    );
    Ok(free)
}

fn free_subnet() -> Result<u8> {
    let routes = procfs::net::route().context("reading the host's routes")?;
    let is_routed = |address: Ipv4Addr| {
        // A wider route, such as a VPN's, yields to the cluster's as the default route does.
        routes.iter().any(|route| {
            let mask = route.mask & Ipv4Addr::new(255, 255, 255, 0);
            route.mask.to_bits().count_ones() >= 16 && address & mask == route.destination & mask
        })
    };
    (1..=u8::MAX)
        .find(|&subnet| !is_routed(in_subnet(subnet, 0)) && claim(in_subnet(subnet, 2)).is_ok())
        .context("the host already routes all of 10.5.0.0/16, which sandbox clusters use")
}
