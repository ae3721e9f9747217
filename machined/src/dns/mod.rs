//! The host DNS: a caching forwarder for the node and its pods.
//!
//! It is a process of its own, `machined dns`, so that it outlives machined and parses packets without privileges.
//! The controller here writes its settings, which it reads again when they change. Every `resolv.conf` lists
//! the upstream servers after it, so names resolve while it is down.

mod address;
mod cache;
mod question;
mod server;
mod settings;
#[cfg(test)]
mod tests;
mod upstream;

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use caps::Capability;
use corten_config::{Config, HostDns};
use corten_node::{accounts, paths};

pub use server::run;
use settings::Settings;

use crate::cluster::Member;
use crate::machine_config::MachineConfig;
use crate::network::{AddressStatus, HostnameStatus, NodeAddress, ResolverStatus, resolv_conf};
use crate::runtime::{Controller, Pass, Runtime, Store, Wiring};
use crate::services::{Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};

/// The subcommand of machined, and the name of the service.
pub const COMMAND: &str = "dns";
pub const PORT: u16 = 53;
const FOR_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// Talos's choice, which network policies name.
pub const FOR_PODS: Ipv4Addr = Ipv4Addr::new(169, 254, 116, 108);
/// What the kubelet gives to pods that take their node's resolvers. They cannot reach its loopback.
pub const POD_RESOLV_CONF: &str = "/run/corten/pod-resolv.conf";

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(HostDnsService);
}

fn is_own(server: &IpAddr) -> bool {
    [FOR_HOST, FOR_PODS].map(IpAddr::from).contains(&server.to_canonical())
}

fn led_by(first: Option<Ipv4Addr>, resolvers: &ResolverStatus) -> ResolverStatus {
    let others = resolvers.servers.iter().copied().filter(|server| first.is_none() || !is_own(server));
    let mut led = resolvers.clone();
    led.servers = first.map(IpAddr::from).into_iter().chain(others).collect();
    led
}

/// The resolvers as the node's own programs are to ask them.
pub fn for_host(active: Option<&MachineConfig>, resolvers: &ResolverStatus) -> ResolverStatus {
    led_by(active.is_some_and(|active| active.config.host_dns.enabled).then_some(FOR_HOST), resolvers)
}

/// The resolvers as pods are to ask them.
pub fn for_pods(config: &Config, resolvers: &ResolverStatus) -> ResolverStatus {
    let has_ipv4 = config.cluster.pod_subnets.iter().any(|subnet| subnet.addr().is_ipv4());
    let mut led = led_by((config.host_dns.serves_pods && has_ipv4).then_some(FOR_PODS), resolvers);
    led.servers.retain(|server| !server.is_loopback());
    led
}

fn settings(config: &Config, resolvers: &ResolverStatus, store: &Store) -> Settings {
    let own = store.get::<NodeAddress>(NodeAddress::ID).unwrap_or_default();
    let subnets = store.list::<AddressStatus>().into_iter().map(|(_, status)| status.address);
    let mut settings = Settings {
        upstreams: resolvers.servers.iter().filter(|server| !is_own(server)).map(|it| (*it, PORT).into()).collect(),
        clients: config.cluster.pod_subnets.iter().copied().chain(own.all.iter().map(|it| (*it).into())).collect(),
        neighbours: subnets.filter(|subnet| own.all.contains(&subnet.addr())).collect(),
        hosts: Default::default(),
    };
    for entry in &config.network.host_entries {
        entry.names.iter().for_each(|name| settings.add_host(name, [entry.address]));
    }
    if let Some(name) = store.get::<HostnameStatus>(HostnameStatus::ID) {
        settings.add_host(&name.hostname, own.primary);
        name.domain.iter().for_each(|domain| settings.add_host(&format!("{}.{domain}", name.hostname), own.primary));
    }
    for (_, member) in store.list::<Member>().iter().filter(|_| config.host_dns.resolves_members) {
        settings.add_host(&member.hostname, member.addresses.iter().copied());
    }
    settings
}

fn service(wanted: HostDns, settings: &Settings) -> anyhow::Result<Service> {
    let path = ServiceFolder::open(COMMAND, accounts::DNS)?.path("settings.json");
    corten_node::fs::ensure(Path::new(&path), &serde_json::to_vec(settings)?, 0o400, Some(accounts::DNS.id))?;
    let mut program =
        Program::new(paths::MACHINED, Privileges::of(accounts::DNS, &[Capability::CAP_NET_BIND_SERVICE]), 8);
    program.args = vec![COMMAND.to_owned(), path, FOR_HOST.to_string()];
    program.args.extend(wanted.serves_pods.then(|| FOR_PODS.to_string()));
    Ok(Service::new(program, Probe::TcpAt((FOR_HOST, PORT).into())))
}

struct HostDnsService;

impl Controller for HostDnsService {
    const NAME: &'static str = "host-dns";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<ResolverStatus>().input::<HostnameStatus>();
        wiring.input::<NodeAddress>().input::<AddressStatus>().input::<Member>();
        wiring.output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let active = MachineConfig::active(pass);
        let wanted = active.as_ref().map(|active| active.config.host_dns).unwrap_or_default();
        if let Err(error) = address::ensure(pass, wanted.serves_pods).await {
            pass.failed("the address for pods", error);
        }
        if !wanted.enabled {
            pass.put(COMMAND, ServiceSpec::Off);
        }
        let Some(active) = active else { return Ok(()) };
        let Some(resolvers) = pass.get::<ResolverStatus>(ResolverStatus::ID) else {
            pass.waiting("the node's resolvers");
            return Ok(());
        };
        let for_pods = resolv_conf(&for_pods(&active.config, &resolvers));
        corten_node::fs::ensure(Path::new(POD_RESOLV_CONF), for_pods.as_bytes(), 0o644, None)?;
        if wanted.enabled {
            pass.put(COMMAND, ServiceSpec::from(service(wanted, &settings(&active.config, &resolvers, pass))?));
        }
        Ok(())
    }
}
