//! The controller of links, addresses and routes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use corten_config::{AddressOrder, Hostname, Network};
use futures_util::{StreamExt, stream};
use ipnet::IpNet;
use tokio::sync::watch;

use super::desired::desired;
use super::dhcp::Dhcp4;
use super::dhcp6::Dhcp6;
use super::kernel::Observed;
use super::memory::Memory;
use super::netlink::Netlink;
use super::plan::{Action, Desired, plan};
use super::resolve::{Resolved, give_aliases, resolve};
use super::resources::publish_kernel_state;
use super::session::Sessions;
use super::settings::{LinkSettings, assign};
use super::stack::{Change, Step, next_steps};
use super::{
    AddressStatus, AppliedConfig, Dhcp6Status, DhcpStatus, ExtraRoute, Host, LinkStatus, NodeAddress, RouteStatus,
};
use super::{node_address, since_boot};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Waker, Wiring};
use crate::state_file;

/// How long a better link's first lease is waited for. A server that pings an address first takes three seconds.
const BETTER_LINK_WAIT: Duration = Duration::from_secs(4);
/// How long other controllers have, after a restart, to ask for their routes again.
const EXTRA_ROUTE_GRACE: Duration = Duration::from_secs(30);
/// The pause before we repeat a change that did not last, so that it cannot become a busy loop.
const CONTEST_PAUSE: Duration = Duration::from_secs(1);
/// Without this, removing an address takes others in its subnet with it, whoever added them.
const PROMOTE_SECONDARIES: &str = "/proc/sys/net/ipv4/conf/all/promote_secondaries";
/// Enough for the tallest stack that the kernel allows. It ends a fight with a program that removes our links.
const MOST_ROUNDS: usize = 40;
/// A link goes down to join a bond or bridge. One that was refused gets this long to carry traffic on its own.
const JOIN_PAUSE: Duration = Duration::from_secs(60);
/// Few enough for the socket to hold all their answers.
const REQUESTS_AT_ONCE: usize = 32;
/// Of one pass, the changes that are logged and the failures that are named.
const MOST_REPORTED: usize = 20;

pub struct Links {
    host: Host,
    applied: watch::Sender<AppliedConfig>,
    names: Waker,
    started: Duration,
    netlink: Option<Netlink>,
    dhcp4: Sessions<Dhcp4>,
    dhcp6: Sessions<Dhcp6>,
    /// With when and why.
    refused_joins: Vec<(Step, Duration, String)>,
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
        wiring.output::<DhcpStatus>().output::<Dhcp6Status>().output::<NodeAddress>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let waker = pass.waker();
        let netlink = match self.netlink.take() {
            Some(netlink) => netlink,
            None => {
                if let Err(error) = fs::write(PROMOTE_SECONDARIES, "1") {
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
        let memory: Memory = state_file::read_or_default(&memory_file);
        let inherited_routes = memory.extra_routes.clone();
        Self {
            host,
            applied,
            names,
            started: since_boot(),
            netlink: None,
            dhcp4: Sessions::new(),
            dhcp6: Sessions::new(),
            refused_joins: Vec::new(),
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

        let (mut observed, resolved) = self.build_stack(netlink, network, pass).await?;
        let mut settings = assign(&resolved, &observed.links, self.host.default_dhcp);
        let is_left_to_config = |key: &str| config.is_some_and(|config| config.machine.sysctls.contains_key(key));
        settings.iter().for_each(|own| keep_slaac_when_forwarding(&own.link.name, is_left_to_config));
        self.run_dhcp(&settings, network, pass);
        self.gather_extra_routes(pass);
        let desired = desired(&settings, &mut self.memory, &observed);
        // Saved before the kernel changes, so that a crash in between forgets nothing.
        self.save(pass);

        if let Some(after) = apply(netlink, &desired, &observed, pass).await? {
            observed = after;
            give_aliases(&network.aliases, &mut observed.links, &mut self.memory.aliases);
            settings = assign(&resolved, &observed.links, self.host.default_dhcp);
            // A lease that has only just come is not in the kernel yet, so it is not published either.
            let in_kernel = (self.memory.leases.clone(), self.memory.leases6.clone());
            self.run_dhcp(&settings, network, pass);
            (self.memory.leases, self.memory.leases6) = in_kernel;
        }
        resolved.missing.into_iter().for_each(|missing| pass.waiting(missing));
        resolved.conflicts.into_iter().for_each(|(item, conflict)| pass.failed(item, anyhow!(conflict)));
        self.publish(&settings, &observed, &excluded.unwrap_or_default(), network.address_order, pass);
        self.save(pass);
        self.applied.send_replace(active);
        self.names.wake();
        Ok(())
    }

    /// Makes, joins and removes links, past any step that fails.
    async fn build_stack(
        &mut self,
        netlink: &Netlink,
        network: &Network,
        pass: &mut Pass,
    ) -> Result<(Observed, Resolved)> {
        let (mut tried, mut rounds) = (Vec::new(), 0..MOST_ROUNDS);
        self.refused_joins.retain(|(_, time, _)| since_boot() < *time + JOIN_PAUSE);
        loop {
            let mut observed = netlink.observe().await?;
            let unclear = give_aliases(&network.aliases, &mut observed.links, &mut self.memory.aliases);
            let mut resolved = resolve(&network.interfaces, &self.host.arguments.interfaces, &observed.links);
            resolved.conflicts.extend(unclear);
            let members: BTreeSet<_> =
                observed.links.iter().filter(|link| link.master.is_some()).map(|link| link.index).collect();
            self.memory.joined.retain(|link| members.contains(link));
            let steps = next_steps(&resolved, &observed, &self.memory.joined, &tried);
            if steps.is_empty() || rounds.next().is_none() {
                return Ok((observed, resolved));
            }
            self.memory
                .joined
                .extend(steps.iter().filter(|step| matches!(step.change, Change::Join(_))).map(|step| step.index));
            self.save(pass);
            for step in steps {
                if let Err(error) = self.take(netlink, &step).await {
                    pass.failed(&step, error);
                }
                tried.push(step);
            }
        }
    }

    async fn take(&mut self, netlink: &Netlink, step: &Step) -> Result<()> {
        if let Some((.., reason)) = self.refused_joins.iter().find(|(refused, ..)| refused == step) {
            return Err(anyhow!(reason.clone()));
        }
        let outcome = netlink.take(step).await;
        match (&outcome, &step.change) {
            (Ok(()), _) => tracing::info!("{step}"),
            (Err(error), Change::Join(_)) => self.refused_joins.push((step.clone(), since_boot(), error.to_string())),
            _ => {}
        }
        Ok(outcome?)
    }

    fn save(&self, pass: &mut Pass) {
        if let Err(error) = state_file::write_nested(&self.memory_file, &self.memory) {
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
        let ipv4 = settings.iter().filter_map(|own| Some((&own.link, own.wanted.dhcp.as_ref()?)));
        self.dhcp4.run(ipv4, hostname, &mut self.memory.leases, &pass.waker());
        let ipv6 = settings.iter().filter_map(|own| Some((&own.link, own.wanted.dhcp6.as_ref()?)));
        self.dhcp6.run(ipv6, hostname, &mut self.memory.leases6, &pass.waker());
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

    fn publish(
        &mut self,
        settings: &[LinkSettings],
        observed: &Observed,
        excluded: &[IpNet],
        order: Option<AddressOrder>,
        pass: &mut Pass,
    ) {
        publish_kernel_state(pass, observed);
        pass.replace_all(settings.iter().filter_map(|own| {
            let (dhcp, lease) = (own.wanted.dhcp.as_ref()?, self.memory.leases.get(&own.link.index).cloned());
            let status = DhcpStatus { route_metric: dhcp.route_metric, ignore_hostname: dhcp.ignore_hostname, lease };
            Some((own.link.name.clone(), status))
        }));
        pass.replace_all(settings.iter().filter_map(|own| {
            let (dhcp, lease) = (own.wanted.dhcp6.as_ref()?, self.memory.leases6.get(&own.link.index).cloned());
            let status = Dhcp6Status { route_metric: dhcp.route_metric, ignore_hostname: dhcp.ignore_hostname, lease };
            Some((own.link.name.clone(), status))
        }));

        // A lease that came during this pass is not in the kernel yet, so its link still counts as asking.
        let mut asking = Vec::new();
        for (link, since) in self.dhcp4.hopeful().filter(|(link, _)| !self.memory.leases.contains_key(link)) {
            if let Some(wait) = (since + BETTER_LINK_WAIT).checked_sub(since_boot()) {
                pass.recheck_in(wait);
                asking.push(link);
            }
        }
        let inputs = node_address::Inputs {
            settings,
            observed,
            excluded,
            asking: &asking,
            previous: self.memory.primary,
            order,
        };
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
    let (mut done, mut failures) = (Vec::new(), 0);
    // They are sent in order, and the kernel carries out each as it is sent.
    let requests =
        plan(desired, observed).into_iter().map(|action| async move { (action, netlink.apply(action).await) });
    let mut outcomes = stream::iter(requests).buffered(REQUESTS_AT_ONCE);
    while let Some((action, outcome)) = outcomes.next().await {
        failures += usize::from(outcome.is_err());
        match outcome {
            Ok(()) => done.push(action),
            Err(error) if failures <= MOST_REPORTED => pass.failed(describe(&action), error),
            Err(_) => {}
        }
    }
    done.iter().take(MOST_REPORTED).for_each(|action| tracing::info!("{}", describe(action)));
    if done.len() > MOST_REPORTED {
        tracing::info!("and {} more changes", done.len() - MOST_REPORTED);
    }
    if failures > MOST_REPORTED {
        pass.failed("other changes", anyhow!("{} more failed", failures - MOST_REPORTED));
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

/// The kernel's default of 1 ignores router advertisements once Kubernetes turns forwarding on.
fn keep_slaac_when_forwarding(link: &str, is_left_to_config: impl Fn(&str) -> bool) {
    let key = format!("net/ipv6/conf/{link}/accept_ra");
    let file = Path::new("/proc/sys").join(&key);
    if fs::read(&file).is_ok_and(|value| value == b"1\n")
        && !is_left_to_config(&key)
        && let Err(error) = fs::write(file, "2")
    {
        tracing::warn!("setting {key}: {error}");
    }
}

fn awaited_address(settings: &[LinkSettings]) -> String {
    let states = settings.iter().filter(|own| !own.link.loopback && own.link.master.is_none()).map(|own| {
        match (own.link.carrier, own.wanted.dhcp.as_ref().or(own.wanted.dhcp6.as_ref())) {
            (false, _) => format!("{} has no carrier", own.link.name),
            (true, Some(_)) => format!("{} runs DHCP", own.link.name),
            (true, None) => format!("{} has none outside the pod and service subnets, and DHCP is off", own.link.name),
        }
    });
    let states = states.collect::<Vec<_>>().join(", ");
    format!("an address ({})", if states.is_empty() { "there is no link to manage" } else { &states })
}
