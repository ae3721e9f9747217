//! The address at which pods find the host DNS.

use anyhow::{Context, Result};
use rtnetlink::AddressMessageBuilder;
use rtnetlink::packet_route::address::AddressScope;

use super::FOR_PODS;
use crate::network::AddressStatus;
use crate::rtnetlink_session::Session;
use crate::runtime::Store;

/// The same in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

pub async fn ensure(store: &Store, wanted: bool) -> Result<()> {
    let is_present = store.get::<AddressStatus>(&format!("lo/{FOR_PODS}/32")).is_some();
    if is_present == wanted {
        return Ok(());
    }
    let handle = Session::open()?;
    if wanted {
        let mut request = handle.address().add(LOOPBACK_INDEX, FOR_PODS.into(), 32).replace();
        // So that the kernel never picks it as the source of a packet that leaves.
        request.message_mut().header.scope = AddressScope::Host;
        request.execute().await.with_context(|| format!("adding {FOR_PODS}"))
    } else {
        let address = AddressMessageBuilder::<std::net::Ipv4Addr>::new().index(LOOPBACK_INDEX).address(FOR_PODS, 32);
        handle.address().del(address.build()).execute().await.with_context(|| format!("removing {FOR_PODS}"))
    }
}
