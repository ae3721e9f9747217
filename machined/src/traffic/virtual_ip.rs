//! Addresses that one control plane at a time holds, by an election in etcd.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use corten_config::{VirtualIp, vlan_name};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::claim::{Claim, Duty};
use super::floating_address::FloatingAddress;
use super::serving::{API_SERVER, Serving};
use crate::etcd::{self, Term};
use crate::facts::kubernetes_config;
use crate::machine_config::MachineConfig;
use crate::network::{LinkStatus, NodeAddress, link_name};
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::StopGuard;

const RENEWAL_INTERVAL: Duration = Duration::from_millis(700);
/// An announcement can be lost, so the first renewals each repeat it, and later one in this many.
const ANNOUNCE_EVERY: u64 = 16;
const FIRST_ANNOUNCEMENTS: u64 = 4;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// One for each address that this node holds or stands by for. The id is the address.
#[derive(PartialEq, Serialize)]
struct VirtualIpStatus {
    link: String,
    held: bool,
}

impl Resource for VirtualIpStatus {
    const DEFINITION: Definition = Definition::new("network", "VirtualIPs.net.corten.dev", "VirtualIP")
        .aliases(&["vip", "vips"])
        .columns(&[("Link", "{.link}"), ("Held", "{.held}")]);
}

fn key(address: IpAddr) -> String {
    format!("virtual-ips/{address}")
}

/// By any node.
pub async fn is_held(etcd: &etcd::Client, address: IpAddr) -> anyhow::Result<bool> {
    Ok(etcd.get::<serde::de::IgnoredAny>(&key(address)).await?.is_some())
}

struct Holding {
    floating: FloatingAddress,
    link: String,
    store: Store,
}

impl Holding {
    fn show(&self, held: bool) {
        self.store.put(&self.floating.address.to_string(), VirtualIpStatus { link: self.link.clone(), held });
    }

    async fn hold(&self, term: &mut Term) -> anyhow::Result<()> {
        for renewal in 0u64.. {
            let remaining = term.remaining();
            if remaining.is_zero() {
                break;
            }
            self.floating.keep_for(remaining).await?;
            self.show(true);
            if (renewal < FIRST_ANNOUNCEMENTS || renewal % ANNOUNCE_EVERY == 0)
                && let Err(error) = self.floating.announce()
            {
                tracing::warn!("announcing the virtual IP {}: {error:#}", self.floating.address);
            }
            if timeout(RENEWAL_INTERVAL, term.hold()).await.is_ok() {
                break;
            }
        }
        Ok(())
    }
}

impl Duty for Holding {
    async fn perform(&mut self, term: &mut Term) {
        tracing::info!("taking the virtual IP {}", self.floating.address);
        if let Err(error) = self.hold(term).await {
            tracing::warn!("the virtual IP {} on {}: {error:#}", self.floating.address, self.link);
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    async fn lay_down(&mut self) {
        self.floating.remove().await;
        self.show(false);
        tracing::info!("gave up the virtual IP {}", self.floating.address);
    }
}

/// The name and the index of its link, if that can carry traffic.
fn usable_link(store: &Store, wanted: &VirtualIp) -> Option<(String, u32)> {
    let parent = link_name(store, &wanted.link)?;
    let name = wanted.vlan.map_or(parent.clone(), |id| vlan_name(wanted.link.name().unwrap_or(&parent), id));
    let index = store.get::<LinkStatus>(&name).filter(|link| link.link_state)?.index;
    Some((name, index))
}

#[derive(Default)]
pub struct VirtualIps {
    /// By address and link.
    claims: BTreeMap<(IpAddr, u32), Claim>,
}

impl Controller for VirtualIps {
    const NAME: &'static str = "virtual-ip";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<Serving>().input::<LinkStatus>().input::<NodeAddress>();
        wiring.output::<VirtualIpStatus>().output::<StopGuard>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (active, own) = (kubernetes_config(pass), pass.get::<NodeAddress>(NodeAddress::ID).unwrap_or_default());
        let mut wanted = BTreeMap::new();
        for configured @ VirtualIp { address, .. } in active.iter().flat_map(|it| &it.config.traffic.virtual_ips) {
            match usable_link(pass, configured) {
                _ if own.all.contains(address) => {
                    pass.failed(address, anyhow::anyhow!("it is this node's own address; choose one that is unused"));
                }
                None => pass.waiting(format!("the link of {address} to be up")),
                Some(_) if Serving::address(pass).is_none() => pass.waiting("the API server to be ready"),
                Some((name, index)) => _ = wanted.insert((*address, index), name),
            }
        }

        let stale: Vec<_> = self.claims.extract_if(.., |place, _| !wanted.contains_key(place)).collect();
        let (places, claims): (Vec<_>, Vec<_>) = stale.into_iter().unzip();
        futures_util::future::join_all(claims.into_iter().map(Claim::end)).await;
        places.iter().for_each(|(address, _)| pass.remove::<VirtualIpStatus>(&address.to_string()));
        StopGuard::set(pass, Self::NAME, API_SERVER, !wanted.is_empty());
        wanted.retain(|place, _| !self.claims.contains_key(place));
        for ((address, index), link) in wanted {
            let holding = Holding { floating: FloatingAddress::new(address, index)?, link, store: Store::clone(pass) };
            holding.show(false);
            self.claims.insert((address, index), Claim::start(pass, key(address), holding));
        }
        Ok(())
    }
}
