//! Asking whether the applier and the gateways answer.
//!
//! Many hosts drop ICMP, so the question is a TCP handshake, which a refusal answers too. A host that drops that as
//! well still has to answer ARP or neighbour discovery, or its router has.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use ipnet::IpNet;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute};
use rtnetlink::{Handle, RouteMessageBuilder};
use tokio::net::TcpStream;

use super::verdict::{Answer, Baseline};
use crate::network::RouteStatus;
use crate::runtime::Store;
use crate::task::OwnedTask;

const ANSWER_TIME: Duration = Duration::from_millis(500);

/// A link's index, and an address on it.
type Hop = (u32, IpAddr);

/// `applier_stays` says whether the applier can be expected to be there when the config takes effect.
pub async fn baseline(store: &Store, applier: Option<IpAddr>, applier_stays: bool) -> Result<Baseline> {
    let applier = applier.filter(|address| !address.is_loopback());
    let routes = store.list::<RouteStatus>();
    let gateways = routes.iter().filter(|(_, route)| route.dst.prefix_len() == 0).filter_map(|(_, it)| it.gateway);
    let mut addresses: BTreeSet<_> = gateways.chain(applier.filter(|_| applier_stays)).collect();
    // It names no host without its link.
    addresses.retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
    let addresses = Vec::from_iter(addresses);
    let answers = ask(&addresses).await?;
    // After a move to another subnet, it is enough that some router leads to the former one.
    let expected = |(address, answer): (IpAddr, Answer)| {
        (address, if Some(address) == applier { answer } else { answer.min(Answer::NextHop) })
    };
    let witnesses = addresses.into_iter().zip(answers).filter(|(_, answer)| *answer != Answer::None);
    Ok(Baseline { applier, witnesses: witnesses.map(expected).collect() })
}

pub async fn ask(addresses: &[IpAddr]) -> Result<Vec<Answer>> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    let _connection = OwnedTask::spawn(connection);
    let mut hops = Vec::new();
    for address in addresses {
        hops.push(next_hop(&netlink, *address).await);
    }
    // What the kernel remembers of a neighbour may be from before the change.
    for (hop, entry) in known_neighbours(&netlink).await? {
        if hops.contains(&Some(hop)) {
            // It may have just expired.
            let _ = netlink.neighbours().del(entry).execute().await;
        }
    }
    let handshakes = join_all(addresses.iter().copied().map(answers_tcp)).await;
    let neighbours = known_neighbours(&netlink).await?;
    let answer = |(hop, has_answered): (Option<Hop>, bool)| match has_answered {
        true => Answer::Host,
        false if neighbours.iter().any(|(known, _)| Some(*known) == hop) => Answer::NextHop,
        false => Answer::None,
    };
    Ok(hops.into_iter().zip(handshakes).map(answer).collect())
}

async fn answers_tcp(address: IpAddr) -> bool {
    let handshake = tokio::time::timeout(ANSWER_TIME, TcpStream::connect((address, corten_api::PORT))).await;
    handshake.is_ok_and(|outcome| outcome.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused))
}

/// `None` if there is no route.
async fn next_hop(netlink: &Handle, address: IpAddr) -> Option<Hop> {
    let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, IpNet::from(address).prefix_len());
    let route = netlink.route().get(query.ok()?.build()).execute().try_next().await.ok()??;
    let (mut link, mut hop) = (None, address);
    for attribute in route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => link = Some(index),
            RouteAttribute::Gateway(RouteAddress::Inet(gateway)) => hop = gateway.into(),
            RouteAttribute::Gateway(RouteAddress::Inet6(gateway)) => hop = gateway.into(),
            _ => {}
        }
    }
    Some((link?, hop))
}

/// Those that the kernel has learned by hearing from them.
async fn known_neighbours(netlink: &Handle) -> Result<Vec<(Hop, NeighbourMessage)>> {
    use NeighbourState::{Delay, Probe, Reachable, Stale};
    let known = |entry: NeighbourMessage| {
        let address: IpAddr = entry.attributes.iter().find_map(|attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some((*address).into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => Some((*address).into()),
            _ => None,
        })?;
        matches!(entry.header.state, Reachable | Stale | Delay | Probe)
            .then_some(((entry.header.ifindex, address), entry))
    };
    let all: Vec<_> = netlink.neighbours().get().execute().try_collect().await?;
    Ok(all.into_iter().filter_map(known).collect())
}
