//! What any link can have: an MTU, addresses, routes and DHCP. The caller says which link it is.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::cursor::Cursor;
use crate::lower::values::{address, distinct, prefix};
use crate::{ClientId, DEFAULT_ROUTE_METRIC, Dhcp, Interface, LinkMatch, MAIN_TABLE, Route};

pub(super) fn legacy_addressing(cursor: &Cursor) -> Interface {
    let addresses = cursor.get("addresses").list(link_address).into_iter().chain(link_address(&cursor.get("cidr")));
    let (options, enabled) = (cursor.get("dhcpOptions"), cursor.get("dhcp").is_true());
    let dhcp = Dhcp { route_metric: metric(&options.get("routeMetric")), ..Dhcp::default() };
    let dhcp6 = Dhcp { client_id: options.get("duidv6").alone(duid).unwrap_or_default(), ..dhcp.clone() };
    if options.get("ipv6").is_true() && !enabled {
        options.get("ipv6").warn("has no effect without `dhcp: true`");
    }
    Interface {
        addresses: distinct(addresses),
        routes: routes(cursor, "network"),
        mtu: mtu(cursor),
        dhcp: Some(dhcp).filter(|_| enabled && options.get("ipv4").boolean() != Some(false)),
        dhcp6: Some(dhcp6).filter(|_| enabled && options.get("ipv6").is_true()),
        ..Interface::new(LinkMatch::First)
    }
}

pub(super) fn document_addressing(cursor: &Cursor) -> Interface {
    let addresses = cursor.get("addresses").list(|item| {
        let priority = item.get("routePriority").nonzero(1..=u32::MAX.into());
        Some((link_address(item.get("address").required())?, priority))
    });
    Interface {
        priorities: addresses.iter().filter_map(|(address, priority)| Some((*address, (*priority)?))).collect(),
        addresses: distinct(addresses.into_iter().map(|(address, _)| address)),
        routes: routes(cursor, "destination"),
        mtu: mtu(cursor),
        ..Interface::new(LinkMatch::First)
    }
}

pub(super) fn dhcp_document(document: &Cursor) -> Dhcp {
    let raw = document.get("duidRaw");
    let client_id = raw.alone(|raw| match document.get("clientIdentifier").text() {
        Some("duid") => duid(raw.required()),
        _ if raw.is_set() => raw.refuse("it needs `clientIdentifier: duid`"),
        Some("none") => Some(ClientId::None),
        _ => None,
    });
    let ignore_hostname = document.get("ignoreHostname").is_true();
    Dhcp {
        route_metric: metric(&document.get("routeMetric")),
        ignore_hostname,
        client_id: client_id.unwrap_or_default(),
    }
}

fn duid(cursor: &Cursor) -> Option<ClientId> {
    cursor.parse_with(|text| {
        let bytes = hex::decode(text.replace([':', '-'], "")).ok().filter(|bytes| (3..=130).contains(&bytes.len()));
        bytes
            .map(ClientId::Duid)
            .ok_or("expected a DUID: from 3 to 130 bytes in hex, such as 00:03:00:01:02:00:00:00:00:01")
    })
}

fn link_address(cursor: &Cursor) -> Option<IpNet> {
    let address = prefix(cursor)?;
    if address.addr().is_unspecified() || address.addr().is_multicast() {
        return cursor.refuse("expected a unicast address");
    }
    if !cursor.text()?.contains('/') {
        cursor.warn(format_args!(
            "has no prefix length, so it is read as /{} and reaches no neighbour",
            address.prefix_len()
        ));
    }
    Some(address)
}

fn metric(cursor: &Cursor) -> u32 {
    cursor.nonzero(1..=u32::MAX.into()).unwrap_or(DEFAULT_ROUTE_METRIC)
}

fn mtu(parent: &Cursor) -> Option<u32> {
    parent.get("mtu").nonzero(68..=65536)
}

fn table(text: &str) -> Result<u32, &'static str> {
    match text {
        "main" | "unspec" | "0" => Ok(MAIN_TABLE),
        "default" => Ok(253),
        "local" => Ok(255),
        number => number.parse().map_err(|_| "expected a table's number, or one of: main, default, local"),
    }
}

fn routes(parent: &Cursor, destination_key: &str) -> Vec<Route> {
    distinct(parent.get("routes").items().iter().filter_map(|item| item.alone(|item| route(item, destination_key))))
}

fn route(cursor: &Cursor, destination_key: &str) -> Option<Route> {
    let (gateway, source) = (address(&cursor.get("gateway")), address(&cursor.get("source")));
    let (metric, mtu) = (metric(&cursor.get("metric")), mtu(cursor));
    let table = cursor.get("table").parse_with(table).unwrap_or(MAIN_TABLE);
    let destination = cursor.get(destination_key);
    let destination = if destination.is_set() {
        prefix(&destination)?.trunc()
    } else if cursor.get("gateway").is_set() {
        IpNet::new(gateway?, 0).ok()?.trunc()
    } else {
        return cursor.refuse(format_args!("expected a `{destination_key}`, a `gateway` or both"));
    };
    if gateway.iter().chain(&source).any(|address| address.is_ipv4() != destination.addr().is_ipv4()) {
        return cursor.refuse("the route mixes IPv4 and IPv6 addresses");
    }
    let gateway = gateway.filter(|gateway: &IpAddr| !gateway.is_unspecified());
    Some(Route { destination, gateway, source, metric, mtu, table })
}
