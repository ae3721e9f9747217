//! The host's network: links, addresses, routes, DHCP, the hostname and the resolver.
//!
//! [`links`] makes the kernel match the config and the leases, with one task per DHCP client. [`names`] turns
//! the result into the hostname and the files in `/etc`. [`wireguard`] and [`ethernet`] set up links once they
//! exist. What must outlive machined is in `/run`, or is a tag on the kernel's own links, addresses and routes.

mod desired;
mod dhcp;
mod dhcp6;
mod dns_name;
mod etc_files;
mod ethernet;
mod kernel;
mod links;
mod memory;
mod names;
mod netlink;
mod node_address;
mod offers;
mod plan;
mod resolve;
mod resources;
mod session;
mod settings;
mod stack;
#[cfg(test)]
pub mod tests;
mod wireguard;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use corten_config::KernelNetwork;
use corten_node::{cmdline, paths, since_boot};
use tokio::sync::watch;

pub use etc_files::resolv_conf;
pub use resolve::link_name;
pub use resources::*;

use crate::machine_config::MachineConfig;
use crate::runtime::Runtime;
use dns_name::DnsName;

/// What differs between a machine, a sandbox and a test.
#[derive(Clone)]
struct Host {
    run: PathBuf,
    etc: PathBuf,
    state: PathBuf,
    /// Whether veths named `eth*` count as physical links.
    veth_uplinks: bool,
    /// Whether DHCP runs on physical links that the config does not mention.
    default_dhcp: bool,
    /// Stands in for a hostname from DHCP.
    given_hostname: Option<DnsName>,
    arguments: KernelNetwork,
}

/// The config that the published leases and addresses reflect. The store's can be a step ahead, and a
/// name must not be settled from a lease that the new config turns off.
type AppliedConfig = Option<Arc<MachineConfig>>;

pub fn spawn(runtime: &Runtime) -> anyhow::Result<()> {
    let sandbox = corten_node::in_sandbox();
    let uts_name = nix::unistd::gethostname().context("reading the hostname")?;
    let arguments = KernelNetwork::parse(&cmdline::read().unwrap_or_default());
    for error in &arguments.errors {
        tracing::error!("passing over the kernel argument {error}");
    }
    let host = Host {
        run: paths::RUN.into(),
        etc: paths::ETC.into(),
        state: paths::STATE.into(),
        veth_uplinks: sandbox,
        default_dhcp: !sandbox,
        given_hostname: arguments
            .hostname
            .as_deref()
            .or(uts_name.to_str().filter(|_| sandbox))
            .and_then(DnsName::parse),
        arguments,
    };
    spawn_on(runtime, host);
    Ok(())
}

fn spawn_on(runtime: &Runtime, host: Host) {
    let (applied, applied_config) = watch::channel(None);
    let names = runtime.spawn(names::Names::new(host.clone(), applied_config));
    runtime.spawn(ethernet::Ethernet::new(&host));
    runtime.spawn(wireguard::Wireguard::default());
    runtime.spawn(links::Links::new(host, applied, names));
}
