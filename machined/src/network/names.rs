//! The controller of the hostname, the machine id and the resolver.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use corten_config::{Hostname, Network};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use uuid::Uuid;

use super::dns_name::DnsName;
use super::{AppliedConfig, DhcpStatus, Host, HostnameStatus, NodeAddress, ResolverStatus, etc_files, since_boot};
use super::{Dhcp6Status, TimeServerHints, offers};
use crate::runtime::{Controller, Pass, Wiring};
use crate::state_file;

const IDENTITY_FILE: &str = "node-identity.json";
/// How long a node that has an address waits for DHCP to name it.
const LEASE_WAIT: Duration = Duration::from_secs(10);
/// The same for a node without one. Nothing that needs the name could run yet, so this can outlast a slow switch.
const ADDRESS_WAIT: Duration = Duration::from_secs(120);

/// Kept in STATE.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    machine_id: Uuid,
    hostname: DnsName,
}

pub struct Names {
    host: Host,
    config: watch::Receiver<AppliedConfig>,
    started: Duration,
    /// Becomes the saved one if STATE has none.
    provisional_id: Uuid,
    saved: Option<Identity>,
}

impl Controller for Names {
    const NAME: &'static str = "hostname";

    fn wire(wiring: &Wiring) {
        wiring.input::<DhcpStatus>().input::<Dhcp6Status>().input::<NodeAddress>();
        wiring.output::<HostnameStatus>().output::<ResolverStatus>().output::<TimeServerHints>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        // Until the first pass over the links, the leases are unknown rather than absent.
        let Some(address) = pass.get::<NodeAddress>(NodeAddress::ID) else {
            pass.waiting("the links to be listed");
            return Ok(());
        };
        let (active, no_config) = (self.config.borrow().clone(), Network::default());
        let network = active.as_ref().map_or(&no_config, |active| &active.config.network);
        let offers = offers::gather(pass, &self.host.arguments);
        pass.put(
            TimeServerHints::ID,
            TimeServerHints { servers: etc_files::without_repeats(offers.time_servers.clone()) },
        );

        let explicit = match &network.hostname {
            Hostname::Explicit(name) => Some(DnsName::try_from(name.clone()).map_err(anyhow::Error::msg)?),
            Hostname::Stable | Hostname::FromAddress => None,
        };
        let may_save = active.is_some() && self.load(explicit.is_some(), pass);
        let machine_id = self.saved.as_ref().map_or(self.provisional_id, |saved| saved.machine_id);
        let fixed =
            explicit.or_else(|| Some(self.saved.as_ref()?.hostname.clone())).or(self.host.given_hostname.clone());
        let wait = match address.primary {
            _ if fixed.is_some() => Duration::ZERO,
            Some(_) if !offers.name_may_come => Duration::ZERO,
            Some(_) => LEASE_WAIT,
            None => ADDRESS_WAIT,
        };
        let hostname = fixed
            .or_else(|| offers.hostname.clone())
            .or_else(|| generated(machine_id, address.primary.filter(|_| network.hostname == Hostname::FromAddress)))
            .context("the generated hostname is not a DNS name")?;
        let identity = Identity { machine_id, hostname };

        let wait = (self.started + wait).saturating_sub(since_boot());
        if may_save && !wait.is_zero() {
            pass.waiting("DHCP, which may name this node");
            pass.recheck_in(wait);
        } else if may_save && let Err(error) = self.save(&identity).await {
            pass.failed("saving the hostname", error);
        }

        let resolvers = etc_files::resolvers(network, &offers, &identity.hostname);
        let (hostname, domain) = identity.hostname.split();
        for (file, content) in [
            ("machine-id", format!("{}\n", machine_id.simple())),
            ("hostname", format!("{hostname}\n")),
            ("hosts", etc_files::hosts(network, address.primary, &identity.hostname)),
            ("resolv.conf", etc_files::resolv_conf(&crate::dns::for_host(active.as_deref(), &resolvers))),
        ] {
            corten_node::fs::ensure(&self.host.etc.join(file), content.as_bytes(), 0o644, None)?;
        }
        pass.put(ResolverStatus::ID, resolvers);
        nix::unistd::sethostname(hostname).context("setting the hostname")?;
        let settled = self.saved.as_ref() == Some(&identity);
        let status = HostnameStatus { hostname: hostname.to_owned(), domain: domain.map(str::to_owned), settled };
        pass.put(HostnameStatus::ID, status);
        Ok(())
    }
}

impl Names {
    pub fn new(host: Host, config: watch::Receiver<AppliedConfig>) -> Self {
        // An earlier machined of this boot may have shown a name made from this id.
        let earlier = std::fs::read_to_string(host.etc.join("machine-id")).unwrap_or_default();
        let provisional_id = earlier.trim().parse().unwrap_or_else(|_| Uuid::new_v4());
        Self { host, config, started: since_boot(), provisional_id, saved: None }
    }

    /// Tells whether the file may be written. Replacing one that we cannot read could rename the node.
    fn load(&mut self, config_names_node: bool, pass: &mut Pass) -> bool {
        if self.saved.is_none() {
            match state_file::read(&self.host.state.join(IDENTITY_FILE)) {
                Ok(saved) => self.saved = saved,
                Err(error) if config_names_node => tracing::warn!("making a new machine id: {error:#}"),
                Err(error) => {
                    pass.failed("the saved hostname is lost, so set one in the config", error);
                    return false;
                }
            }
        }
        true
    }

    async fn save(&mut self, identity: &Identity) -> Result<()> {
        if self.saved.as_ref() != Some(identity) {
            let (path, copy) = (self.host.state.join(IDENTITY_FILE), identity.clone());
            tokio::task::spawn_blocking(move || state_file::write_nested(&path, &copy)).await??;
            tracing::info!("this node is named {}", identity.hostname);
            self.saved = Some(identity.clone());
        }
        Ok(())
    }
}

/// A name from the address if one is given, else from a hash, which does not reveal the machine id.
fn generated(machine_id: Uuid, address: Option<IpAddr>) -> Option<DnsName> {
    let suffix = match address {
        Some(address) => address.to_string().replace(['.', ':'], "-").trim_end_matches('-').to_owned(),
        None => {
            let digest = Sha256::digest(machine_id.as_bytes());
            let word = |bytes: &[u8]| {
                String::from_iter(bytes.iter().filter_map(|byte| char::from_digit(u32::from(byte % 36), 36)))
            };
            format!("{}-{}", word(&digest[..3]), word(&digest[3..6]))
        }
    };
    DnsName::parse(&format!("corten-{suffix}"))
}
