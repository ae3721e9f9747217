//! Reads and changes the kernel's network state over rtnetlink.

mod apply;
mod device;
pub mod options;
mod parse;

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, future};
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::packet_route::route::{RouteMessage, RouteProtocol};
use rtnetlink::{Handle, MulticastGroup};

use super::kernel::{Link, Observed, ObservedAddress};

/// Marks the addresses and routes that we added, and is the group of the links that we made.
/// So the kernel itself records what is ours.
/// The number has no other user in iproute2's `rt_protos`.
const PROTOCOL: u8 = 67;

pub struct Netlink {
    handle: Handle,
    scope: Arc<Scope>,
}

/// Which links matter. Those of pods come and go all day, and must not cost a pass each.
struct Scope {
    veth_uplinks: bool,
    /// The links of the last dump.
    links: Mutex<HashSet<u32>>,
    /// Its addresses. One with a short lifetime is announced again at each refresh.
    addresses: Mutex<BTreeSet<ObservedAddress>>,
}

impl Netlink {
    /// `wake` is called when something that [`Self::observe`] reports may have changed.
    pub fn connect(veth_uplinks: bool, wake: impl Fn() + Send + 'static) -> Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        // Events have a socket of their own. On a shared one an overrun can drop the answer to a request,
        // and the library takes an event for an answer when another program used the same sequence number.
        let (requests, handle, _) = rtnetlink::new_connection().context("opening a netlink socket")?;
        let (listener, _, mut events) =
            rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route])
                .context("subscribing to network events")?;
        let scope = Arc::new(Scope { veth_uplinks, links: Mutex::default(), addresses: Mutex::default() });
        let event_scope = Arc::clone(&scope);
        tokio::spawn(requests);
        tokio::spawn(listener);
        tokio::spawn(async move {
            while let Some((event, _)) = events.next().await {
                if event_scope.is_touched_by(&event.payload) {
                    wake();
                }
            }
        });
        Ok(Self { handle, scope })
    }

    /// A fresh dump, so events that were lost do no harm.
    pub async fn observe(&self) -> Result<Observed> {
        let links = self.handle.link().get().execute().try_filter_map(|link| future::ok(self.scope.link(&link)));
        let mut links: Vec<Link> = links.try_collect().await.context("listing links")?;
        links.sort_by_cached_key(Link::order);
        for link in links.iter_mut().filter(|link| link.kind.is_none() && link.physical) {
            link.device = device::device("/sys".as_ref(), &link.name);
        }
        *self.scope.links.lock().unwrap_or_else(PoisonError::into_inner) =
            links.iter().map(|link| link.index).collect();

        let mut observed = Observed { links, ..Observed::default() };
        let mut addresses = self.handle.address().get().execute();
        while let Some(message) = addresses.try_next().await.context("listing addresses")? {
            observed.addresses.extend(parse::address(&message).filter(|seen| self.scope.has(seen.address.link)));
        }
        *self.scope.addresses.lock().unwrap_or_else(PoisonError::into_inner) =
            observed.addresses.iter().copied().collect();
        let mut routes = self.handle.route().get(RouteMessage::default()).execute();
        while let Some(message) = routes.try_next().await.context("listing routes")? {
            observed.routes.extend(self.scope.routes(&message));
        }
        Ok(observed)
    }
}

impl Scope {
    fn has(&self, link: u32) -> bool {
        self.links.lock().unwrap_or_else(PoisonError::into_inner).contains(&link)
    }

    fn link(&self, message: &LinkMessage) -> Option<Link> {
        let link = parse::link(message, self.veth_uplinks);
        (link.physical || !matches!(link.kind.as_deref(), Some("veth" | "netkit"))).then_some(link)
    }

    /// Routing daemons can hold a route for every pod in the cluster. Those are left out too.
    fn routes(&self, message: &RouteMessage) -> Vec<super::kernel::ObservedRoute> {
        use RouteProtocol::{Bgp, Bird, Zebra};
        let from_daemon = matches!(message.header.protocol, Bgp | Bird | Zebra);
        let mut routes = parse::routes(message);
        routes.retain(|seen| self.has(seen.route.link) && (seen.route.is_default() || !from_daemon));
        routes
    }

    fn is_touched_by(&self, event: &NetlinkPayload<Message>) -> bool {
        // Anything else is an overrun, after which we cannot tell what we missed.
        let NetlinkPayload::InnerMessage(message) = event else { return true };
        match message {
            // Bridges report on their ports in a family of their own, without the port's kind.
            Message::NewLink(link) | Message::DelLink(link) => {
                self.has(link.header.index)
                    || (u8::from(link.header.interface_family) == 0 && self.link(link).is_some())
            }
            Message::NewAddress(address) => {
                let known = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
                self.has(address.header.index) && !parse::address(address).is_some_and(|seen| known.contains(&seen))
            }
            Message::DelAddress(address) => self.has(address.header.index),
            Message::NewRoute(route) | Message::DelRoute(route) => !self.routes(route).is_empty(),
            _ => false,
        }
    }
}
