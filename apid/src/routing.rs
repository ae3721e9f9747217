//! Which nodes a call is for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use corten_api::{NODE_HEADER, NODES_HEADER, Replies};
use http::HeaderMap;
use tonic::Status;

/// Marks a call that another node has forwarded, and that must go no further.
pub const FORWARDED_HEADER: &str = "proxyfrom";

#[derive(Debug, PartialEq, Eq)]
pub enum Destination {
    ThisNode,
    Other(String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    /// The replies pass through unchanged.
    Plain(Destination),
    /// The replies are labelled with each name that the caller used for their node. Each node is called once.
    Labelled(Vec<(Destination, Vec<String>)>),
}

/// Reads and removes the routing headers.
pub fn take_route(headers: &mut HeaderMap, layout: Replies, local_names: &[String]) -> Result<Route, Status> {
    let (nodes, node) = (take_names(headers, NODES_HEADER)?, take_names(headers, NODE_HEADER)?);
    let destination = |name: &str| {
        if is_local(name, local_names) { Destination::ThisNode } else { Destination::Other(name.to_owned()) }
    };
    if headers.remove(FORWARDED_HEADER).is_some() {
        return Ok(Route::Plain(Destination::ThisNode));
    }
    match (node.as_slice(), nodes.is_empty()) {
        ([], true) => return Ok(Route::Plain(Destination::ThisNode)),
        ([name], true) => return Ok(Route::Plain(destination(name))),
        ([], false) => {}
        _ => return Err(Status::invalid_argument("a call takes one `node` header, or any number of `nodes` headers")),
    }
    if matches!(layout, Replies::Bare | Replies::BareStream) {
        return Err(Status::invalid_argument("these replies cannot name a node: use the `node` header, not `nodes`"));
    }
    let mut targets: Vec<(Destination, Vec<String>)> = Vec::new();
    for name in nodes {
        let destination = destination(&name);
        match targets.iter_mut().find(|(known, _)| *known == destination) {
            Some((_, names)) if names.contains(&name) => {}
            Some((_, names)) => names.push(name),
            None => targets.push((destination, vec![name])),
        }
    }
    Ok(Route::Labelled(targets))
}

fn take_names(headers: &mut HeaderMap, header: &str) -> Result<Vec<String>, Status> {
    let names = headers.get_all(header).iter().map(|name| name.to_str().map(str::to_owned)).collect::<Result<_, _>>();
    headers.remove(header);
    names.map_err(|_| Status::invalid_argument(format!("the `{header}` header is not ASCII")))
}

pub fn parse_address(text: &str) -> Option<IpAddr> {
    text.trim_matches(['[', ']']).parse().ok().map(|address: IpAddr| address.to_canonical())
}

fn is_local(name: &str, local_names: &[String]) -> bool {
    let own = || local_names.iter().filter_map(|local| parse_address(local));
    let is_usual = |address: IpAddr| address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
    // The host of a local cluster reaches each virtual machine at a loopback address of its own.
    let loopback_names_nodes = || own().any(|address| address.is_loopback() && !is_usual(address));
    match parse_address(name) {
        Some(target) if is_usual(target) || own().any(|address| address == target) => true,
        Some(target) => target.is_loopback() && !loopback_names_nodes(),
        None => {
            // `talosctl get --insecure` sends an empty name.
            let mut names = local_names.iter().map(String::as_str).chain(["localhost", ""]);
            names.any(|local| local.eq_ignore_ascii_case(name.trim_end_matches('.')))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Destination::{Other, ThisNode};
    use super::*;

    fn route(headers: &[(&'static str, &str)], layout: Replies) -> Result<Route, tonic::Code> {
        let mut headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        let local_names = ["10.0.0.2", "fd00::2", "Node-a"].map(String::from);
        let route = take_route(&mut headers, layout, &local_names).map_err(|status| status.code())?;
        assert!(headers.is_empty());
        Ok(route)
    }

    #[test]
    fn this_node_is_known_by_any_spelling() {
        for name in
            ["10.0.0.2", "::ffff:10.0.0.2", "FD00:0::2", "[fd00::2]", "node-A", "node-a.", "127.0.0.9", "::1", ""]
        {
            assert_eq!(route(&[("node", name)], Replies::Bare), Ok(Route::Plain(ThisNode)), "{name}");
        }
        for name in ["10.0.0.20", "node-a.example", "10.0.0.2:50000"] {
            assert_eq!(route(&[("node", name)], Replies::Bare), Ok(Route::Plain(Other(name.into()))));
        }
    }

    #[test]
    fn the_loopback_address_of_another_virtual_machine_is_not_this_node() {
        let own = ["127.0.0.1", "127.5.0.2"].map(String::from);
        assert_eq!(["127.0.0.1", "127.5.0.2", "127.5.0.3"].map(|name| is_local(name, &own)), [true, true, false]);
    }

    #[test]
    fn a_call_without_targets_or_from_another_node_is_local() {
        assert_eq!(route(&[], Replies::Envelope), Ok(Route::Plain(ThisNode)));
        assert_eq!(route(&[("nodes", "b"), ("proxyfrom", "c")], Replies::Envelope), Ok(Route::Plain(ThisNode)));
    }

    #[test]
    fn a_node_named_twice_is_called_once() {
        let headers = [("nodes", "node-a"), ("nodes", "b"), ("nodes", "10.0.0.2"), ("nodes", "node-a")];
        let expected =
            vec![(ThisNode, vec!["node-a".into(), "10.0.0.2".into()]), (Other("b".into()), vec!["b".into()])];
        assert_eq!(route(&headers, Replies::Stream), Ok(Route::Labelled(expected)));
    }

    #[test]
    fn unclear_targets_are_refused() {
        let refused = Err(tonic::Code::InvalidArgument);
        assert_eq!(route(&[("node", "a"), ("node", "b")], Replies::Envelope), refused);
        assert_eq!(route(&[("node", "a"), ("nodes", "b")], Replies::Envelope), refused);
        assert_eq!(route(&[("nodes", "node-a")], Replies::BareStream), refused);
    }
}
