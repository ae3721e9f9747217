//! The controller of links, addresses and routes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use corten_config::{Hostname, Network};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::desired::{desired, restore_mtus};
use super::dhcp::{Lease, Session};
use super::kernel::Observed;
use super::netlink::Netlink;
use super::plan::{Action, Desired, plan};
use super::resources::publish_kernel_state;
use super::settings::{LinkSettings, assign, unmatched};
use super::{AddressStatus, AppliedConfig, DhcpStatus, ExtraRoute, Host, LinkStatus, NodeAddress, RouteStatus};
use super::{node_address, since_boot, stored};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Waker, Wiring};

/// How long a better link's first lease is waited for. A server that pings an address first takes three seconds.
const BETTER_LINK_WAIT: Duration = Duration::from_secs(4);
/// How long other controllers have, after a restart, to ask for their routes again.
const EXTRA_ROUTE_GRACE: Duration = Duration::from_secs(30);
/// The pause before we repeat a change that did not last, so that it cannot become a busy loop.
const CONTEST_PAUSE: Duration = Duration::from_secs(1);
/// Without this, removing an address takes others in its subnet with it, whoever added them.
const PROMOTE_SECONDARIES: &str = "/proc/sys/net/ipv4/conf/all/promote_secondaries";

/// What the next machined needs to carry on unnoticed. Links are known by index.
#[derive(Default, Serialize, Deserialize)]
struct Memory {
    leases: BTreeMap<u32, Lease>,
    former_mtus: BTreeMap<u32, u32>,
    extra_routes: BTreeMap<String, ExtraRoute>,
    primary: Option<IpAddr>,
}

pub struct Links {
    host: Host,
    applied: watch::Sender<AppliedConfig>,
    names: Waker,
    started: Duration,
    netlink: Option<Netlink>,
    sessions: BTreeMap<u32, Session>,
    memory_file: PathBuf,
    memory: Memory,
    /// Those of the last machined that nobody has asked for again yet.
    inherited_routes: BTreeMap<String, ExtraRoute>,
}

impl Controller for Links {
    const NAME: &'static str = "network";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<ExtraRoute>();
        wiring.output::<LinkStatus>().output::<AddressStatus>().output::<RouteStatus>();
        wiring.output::<DhcpStatus>().output::<NodeAddress>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let waker = pass.waker();
        let netlink = match self.netlink.take() {
            Some(netlink) => netlink,
            None => {
                if let Err(error) = std::fs::write(PROMOTE_SECONDARIES, "1") {
                    tracing::warn!("writing {PROMOTE_SECONDARIES}: {error}");
                }
                Netlink::connect(self.host.veth_uplinks, move || waker.wake())?
            }
        };
        // After a failed dump, the next pass connects anew.
        self.converge(&netlink, pass).await?;
        self.netlink = Some(netlink);
        Ok(())
    }
}

impl Links {
    pub fn new(host: Host, applied: watch::Sender<AppliedConfig>, names: Waker) -> Self {
        let memory_file = host.run.join("network.json");
        let memory: Memory = stored::load(&memory_file)
            .inspect_err(|error| tracing::warn!("starting without the earlier leases: {error:#}"))
            .unwrap_or_default()
            .unwrap_or_default();
        let inherited_routes = memory.extra_routes.clone();
        Self {
            host,
            applied,
            names,
            started: since_boot(),
            netlink: None,
            sessions: BTreeMap::new(),
            memory_file,
            memory,
            inherited_routes,
        }
    }

    async fn converge(&mut self, netlink: &Netlink, pass: &mut Pass) -> Result<()> {
        let (active, no_config) = (MachineConfig::active(pass), Network::default());
        let config = active.as_ref().map(|active| &active.config);
        let network = config.map_or(&no_config, |config| &config.network);
        let cluster = config.filter(|config| config.kubernetes_enabled).map(|config| &config.cluster);
        let excluded = cluster.map(|cluster| [&cluster.pod_subnets[..], &cluster.service_subnets].concat());

        let mut observed = netlink.observe().await?;
        let mut settings = assign(network, &observed.links, self.host.default_dhcp);
        self.run_dhcp(&settings, network, pass);
        self.memory.leases =
            self.sessions.iter().filter_map(|(link, session)| Some((*link, session.lease()?))).collect();
        self.gather_extra_routes(pass);
        let mut desired = desired(&settings, &self.memory.leases, self.memory.extra_routes.values(), &observed);
        restore_mtus(&mut desired, &mut self.memory.former_mtus, &observed);
        // Saved before the kernel changes, so that a crash in between forgets nothing.
        self.save(pass);

        if let Some(after) = apply(netlink, &desired, &observed, pass).await? {
            observed = after;
            settings = assign(network, &observed.links, self.host.default_dhcp);
            self.run_dhcp(&settings, network, pass);
        }
        for missing in unmatched(network, &observed.links) {
            pass.waiting(missing);
        }
        self.publish(&settings, &observed, &excluded.unwrap_or_default(), pass);
        self.save(pass);
        self.applied.send_replace(active);
        self.names.wake();
        Ok(())
    }

    fn save(&self, pass: &mut Pass) {
        if let Err(error) = stored::save(&self.memory_file, &self.memory) {
            pass.failed("saving the leases", error);
        }
    }

    /// Starts, informs and stops the clients.
    fn run_dhcp(&mut self, settings: &[LinkSettings], network: &Network, pass: &Pass) {
        // Only a name from the config is sent: servers echo what they are told.
        let hostname = match &network.hostname {
            Hostname::Explicit(name) => name.split('.').next(),
            Hostname::Stable | Hostname::FromAddress => None,
        };
        let mut running = std::mem::take(&mut self.sessions);
        for link in settings.iter().filter(|own| own.dhcp.is_some()).map(|own| &own.link) {
            let Some(mac) = link.mac else { continue };
            let session = running.remove(&link.index).filter(|session| session.mac == mac).unwrap_or_else(|| {
                Session::start(link, mac, self.memory.leases.get(&link.index).cloned(), pass.waker())
            });
            session.update(link, hostname, since_boot());
            self.sessions.insert(link.index, session);
        }
    }

    fn gather_extra_routes(&mut self, pass: &mut Pass) {
        let asked: BTreeMap<_, _> =
            pass.list::<ExtraRoute>().into_iter().map(|(id, route)| (id, (*route).clone())).collect();
        let grace = (self.started + EXTRA_ROUTE_GRACE).saturating_sub(since_boot());
        self.inherited_routes.retain(|id, _| !grace.is_zero() && !asked.contains_key(id));
        if !self.inherited_routes.is_empty() {
            pass.recheck_in(grace);
        }
        self.memory.extra_routes = asked.into_iter().chain(self.inherited_routes.clone()).collect();
    }

    fn publish(&mut self, settings: &[LinkSettings], observed: &Observed, excluded: &[ipnet::IpNet], pass: &mut Pass) {
        publish_kernel_state(pass, observed);
        pass.replace_all(settings.iter().filter_map(|own| {
            let (dhcp, lease) = (own.dhcp?, self.memory.leases.get(&own.link.index).cloned());
            let status = DhcpStatus { route_metric: dhcp.route_metric, ignore_hostname: dhcp.ignore_hostname, lease };
            Some((own.link.name.clone(), status))
        }));

        // A lease that came during this pass is not in the kernel yet, so its link still counts as asking.
        let mut asking = Vec::new();
        for (link, session) in self.sessions.iter().filter(|(link, _)| !self.memory.leases.contains_key(link)) {
            let wait = session.carrier_since().and_then(|since| (since + BETTER_LINK_WAIT).checked_sub(since_boot()));
            if let Some(wait) = wait {
                pass.recheck_in(wait);
                asking.push(*link);
            }
        }
        let inputs =
            node_address::Inputs { settings, observed, excluded, asking: &asking, previous: self.memory.primary };
        let chosen = node_address::choose(&inputs);
        if chosen.primary.is_none() {
            pass.waiting(awaited_address(settings));
        }
        self.memory.primary = chosen.primary;
        pass.put(NodeAddress::ID, chosen);
    }
}

/// Carries out the plan, past any step that fails. Gives the new state if anything changed.
async fn apply(netlink: &Netlink, desired: &Desired, observed: &Observed, pass: &mut Pass) -> Result<Option<Observed>> {
    let describe =
        |action: &Action| format!("{}: {action}", observed.link(action.link()).map_or("", |link| &link.name));
    let mut done = Vec::new();
    for action in plan(desired, observed) {
        match netlink.apply(action).await {
            Ok(()) => {
                tracing::info!("{}", describe(&action));
                done.push(action);
            }
            Err(error) => pass.failed(describe(&action), error),
        }
    }
    if done.is_empty() {
        return Ok(None);
    }
    let after = netlink.observe().await?;
    if let Some(action) = plan(desired, &after).iter().find(|action| done.contains(action)) {
        pass.failed(describe(action), anyhow!("the kernel or another program undid it"));
        tokio::time::sleep(CONTEST_PAUSE).await;
    }
    Ok(Some(after))
}

fn awaited_address(settings: &[LinkSettings]) -> String {
    let states = settings.iter().filter(|own| !own.link.loopback).map(|own| match (own.link.carrier, own.dhcp) {
        (false, _) => format!("{} has no carrier", own.link.name),
        (true, Some(_)) => format!("{} runs DHCP", own.link.name),
        (true, None) => format!("{} has none outside the pod and service subnets, and DHCP is off", own.link.name),
    });
    let states = states.collect::<Vec<_>>().join(", ");
    format!("an address ({})", if states.is_empty() { "there is no link to manage" } else { &states })
}
