//! The controller of the keys and peers of WireGuard links. It is apart from the links' own, since it waits for DNS.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use corten_config::{VirtualLink, WireguardPeer};
use futures_util::future::join_all;
use ipnet::IpNet;
use nl_wireguard::{
    WireguardHandle, WireguardIpAddress, WireguardParsed, WireguardParsedPeerFlags, WireguardPeerParsed,
};
use serde::Serialize;

use super::{LinkStatus, NodeAddress, ResolverStatus};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};

const LOOKUP_LIMIT: Duration = Duration::from_secs(5);
/// A session ends this long after its handshake. Until then a peer that has moved is left where it was last heard.
const SESSION: Duration = Duration::from_secs(180);
/// Setting it removes a preshared key.
const ZERO_KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

/// By the link's name. It holds no secret.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WireguardStatus {
    public_key: Option<String>,
    listen_port: Option<u16>,
    peers: Vec<PeerStatus>,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct PeerStatus {
    public_key: Option<String>,
    endpoint: Option<SocketAddr>,
    #[serde(rename = "allowedIPs")]
    allowed_ips: BTreeSet<IpNet>,
    last_handshake: Option<jiff::Timestamp>,
}

impl Resource for WireguardStatus {
    const DEFINITION: Definition = Definition::new("network", "WireguardStatuses.net.corten.dev", "WireguardStatus")
        .aliases(&["wireguard"])
        .columns(&[("Public Key", "{.publicKey}"), ("Port", "{.listenPort}")]);
}

/// By a peer's public key, the addresses that its endpoint stands for.
type Endpoints = BTreeMap<String, Vec<SocketAddr>>;

#[derive(Default)]
pub struct Wireguard {
    handle: Option<WireguardHandle>,
    /// By link, as of the last pass.
    endpoints: BTreeMap<String, Endpoints>,
}

impl Controller for Wireguard {
    const NAME: &'static str = "wireguard";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<LinkStatus>().input::<ResolverStatus>().input::<NodeAddress>();
        wiring.output::<WireguardStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let active = MachineConfig::active(pass);
        let mut links = Vec::new();
        for interface in active.iter().flat_map(|active| &active.config.network.interfaces) {
            if let (Some(name), Some(VirtualLink::Wireguard(wanted))) = (interface.link.name(), &interface.made)
                && pass.get::<LinkStatus>(name).is_some_and(|link| link.managed && link.kind == "wireguard")
            {
                links.push((name, wanted));
            }
        }
        // Keys and literal endpoints go first: the name server may be at the far end of a tunnel.
        let mut statuses = BTreeMap::new();
        for look_up in [false, true] {
            // All at once, since a config's trial waits for the pass.
            let mut searches = Vec::new();
            for (_, wanted) in &links {
                searches.push(endpoints(&wanted.peers, look_up));
            }
            let found = join_all(searches).await;
            for ((name, wanted), (endpoints, failures)) in links.iter().zip(found) {
                for (host, error) in failures {
                    pass.failed(format!("{name}: looking up {host}"), error);
                }
                match self.configure(name, wanted, endpoints).await {
                    Ok(status) => _ = statuses.insert((*name).to_owned(), status),
                    Err(error) if look_up => pass.failed(name, error),
                    Err(_) => {}
                }
            }
        }
        self.endpoints.retain(|name, _| statuses.contains_key(name));
        pass.replace_all(statuses);
        Ok(())
    }
}

impl Wireguard {
    async fn configure(
        &mut self,
        name: &str,
        wanted: &corten_config::Wireguard,
        endpoints: Endpoints,
    ) -> Result<WireguardStatus> {
        let handle = match &mut self.handle {
            Some(handle) => handle,
            empty => {
                let (connection, handle, _) = nl_wireguard::new_connection().context("opening a netlink socket")?;
                tokio::spawn(connection);
                empty.insert(handle)
            }
        };
        // Only an error's text is kept: the rest of it holds the request.
        let plain = |error: nl_wireguard::WireguardError| anyhow!(error.msg);
        let mut seen = handle.get_by_name(name).await.map_err(plain)?;
        let earlier = self.endpoints.entry(name.to_owned()).or_default();
        if let Some(mut change) =
            plan(wanted, &seen, &endpoints, earlier, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
        {
            change.iface_name = Some(name.to_owned());
            // The kernel stops at the first part that it refuses, and a port that is taken must not cost the keys.
            let mut port = WireguardParsed::default();
            (port.iface_name, port.listen_port) = (change.iface_name.clone(), change.listen_port.take());
            let bound = handle.set(port).await.map_err(plain).context("setting the port");
            handle.set(change).await.map_err(plain).context("setting the keys and peers")?;
            bound?;
            tracing::info!("{name}: updated the WireGuard settings");
            seen = handle.get_by_name(name).await.map_err(plain)?;
        }
        earlier.retain(|key, _| wanted.peers.iter().any(|peer| peer.public_key == *key));
        earlier.extend(endpoints);
        let peers = seen.peers.iter().flatten().map(|peer| PeerStatus {
            public_key: peer.public_key.clone(),
            endpoint: peer.endpoint,
            allowed_ips: allowed_ips(peer),
            last_handshake: peer.last_handshake.and_then(|time| jiff::Timestamp::UNIX_EPOCH.checked_add(time).ok()),
        });
        Ok(WireguardStatus {
            public_key: seen.public_key.clone(),
            listen_port: seen.listen_port,
            peers: peers.collect(),
        })
    }
}

/// Also gives the hosts that could not be looked up.
async fn endpoints(peers: &[WireguardPeer], look_up: bool) -> (Endpoints, Vec<(String, std::io::Error)>) {
    let with_endpoint = peers.iter().filter_map(|peer| Some((peer.public_key.clone(), peer.endpoint.clone()?)));
    let mut lookups = Vec::new();
    for (key, (host, port)) in
        with_endpoint.filter(|(_, (host, _))| look_up || host.parse::<std::net::IpAddr>().is_ok())
    {
        lookups.push(async move {
            let found = tokio::time::timeout(LOOKUP_LIMIT, tokio::net::lookup_host((host.clone(), port))).await;
            (key, host, found.unwrap_or_else(|late| Err(late.into())).map(Vec::from_iter))
        });
    }
    let (mut endpoints, mut failures) = (Endpoints::new(), Vec::new());
    for (key, host, found) in join_all(lookups).await {
        match found {
            Ok(addresses) => _ = endpoints.insert(key, addresses),
            Err(error) => failures.push((host, error)),
        }
    }
    (endpoints, failures)
}

fn allowed_ips(peer: &WireguardPeerParsed) -> BTreeSet<IpNet> {
    peer.allowed_ips.iter().flatten().filter_map(|range| IpNet::new(range.ip_addr, range.prefix_length).ok()).collect()
}

/// Only what differs, so that the sessions of other peers go on. `now` is the time since 1970.
fn plan(
    wanted: &corten_config::Wireguard,
    seen: &WireguardParsed,
    endpoints: &Endpoints,
    earlier: &Endpoints,
    now: Duration,
) -> Option<WireguardParsed> {
    let seen_peers: BTreeMap<_, _> =
        seen.peers.iter().flatten().filter_map(|peer| Some((peer.public_key.as_ref()?, peer))).collect();
    let unwanted = seen_peers.keys().filter(|key| !wanted.peers.iter().any(|peer| peer.public_key == ***key));
    let mut peers: Vec<_> = unwanted.map(|key| WireguardPeerParsed::remove(key)).collect();
    // One list of peers is often shared by all, and the kernel passes over a link's own key.
    for peer in wanted.peers.iter().filter(|peer| seen.public_key.as_ref() != Some(&peer.public_key)) {
        let (key, old) = (&peer.public_key, seen_peers.get(&peer.public_key));
        let endpoint = endpoints.get(key).filter(|addresses| {
            let is_alive = old.and_then(|old| old.last_handshake).is_some_and(|time| now.abs_diff(time) < SESSION);
            let is_there = old.and_then(|old| old.endpoint).is_some_and(|endpoint| addresses.contains(&endpoint));
            !is_there && (!is_alive || earlier.get(key).is_some_and(|before| before != *addresses))
        });
        let preshared_key = peer.preshared_key.as_ref().map(|key| key.expose());
        let is_same = old.is_some_and(|old| {
            old.preshared_key.as_deref() == preshared_key
                && old.persistent_keepalive.unwrap_or(0) == peer.keepalive_seconds
                && allowed_ips(old) == peer.allowed_ips
        });
        if is_same && endpoint.is_none() {
            continue;
        }
        let mut new = WireguardPeerParsed::default();
        new.public_key = Some(key.clone());
        new.endpoint = endpoint.and_then(|addresses| addresses.first().copied());
        if !is_same {
            let range = |range: &IpNet| WireguardIpAddress {
                ip_addr: range.addr(),
                prefix_length: range.prefix_len(),
                flags: None,
            };
            new.preshared_key = Some(preshared_key.unwrap_or(ZERO_KEY).to_owned());
            new.persistent_keepalive = Some(peer.keepalive_seconds);
            new.allowed_ips = Some(peer.allowed_ips.iter().map(range).collect());
            new.flags = Some(vec![WireguardParsedPeerFlags::ReplaceAllowedIps]);
        }
        peers.push(new);
    }

    let mut change = WireguardParsed::default();
    change.private_key =
        Some(wanted.private_key.expose().to_owned()).filter(|key| seen.private_key.as_ref() != Some(key));
    change.listen_port = wanted.listen_port.filter(|port| seen.listen_port != Some(*port));
    change.fwmark = Some(wanted.firewall_mark).filter(|mark| seen.fwmark.unwrap_or(0) != *mark);
    change.peers = Some(peers).filter(|peers| !peers.is_empty());
    (change != WireguardParsed::default()).then_some(change)
}

#[cfg(test)]
mod tests {
    use corten_pki::Secret;

    use super::*;

    #[test]
    fn a_peer_that_roams_is_left_alone_until_it_falls_silent_or_its_endpoint_changes() {
        let peer = WireguardPeer {
            public_key: "peer".into(),
            preshared_key: Some(Secret::new("shared")),
            endpoint: Some(("peer.test".into(), 1)),
            keepalive_seconds: 25,
            allowed_ips: ["10.0.0.0/8".parse().unwrap()].into(),
        };
        let mut wanted = corten_config::Wireguard {
            private_key: Secret::new("own"),
            listen_port: Some(1),
            firewall_mark: 0,
            peers: vec![peer],
        };
        let at = |address: &str| Endpoints::from([("peer".to_owned(), vec![address.parse().unwrap()])]);
        let (first, second, now) = (at("192.0.2.1:1"), at("192.0.2.2:1"), Duration::from_secs(1000));
        let mut seen = plan(&wanted, &WireguardParsed::default(), &first, &first, now).unwrap();
        assert_eq!(plan(&wanted, &seen, &first, &first, now), None);

        let roamed = &mut seen.peers.as_mut().unwrap()[0];
        (roamed.endpoint, roamed.last_handshake) = ("192.0.2.9:9".parse().ok(), Some(now));
        let endpoint =
            |found, now| plan(&wanted, &seen, found, &first, now).and_then(|change| change.peers?[0].endpoint);
        assert_eq!(endpoint(&first, now), None);
        assert_eq!(endpoint(&first, now + SESSION), Some(first["peer"][0]));
        assert_eq!(endpoint(&second, now), Some(second["peer"][0]));

        wanted.peers.clear();
        assert_eq!(
            plan(&wanted, &seen, &first, &first, now).unwrap().peers,
            Some(vec![WireguardPeerParsed::remove("peer")])
        );
    }
}
