//! The ingress firewall: one nftables table of our own, replaced in one transaction.
//!
//! A node whose config filters nothing never runs `nft`.

mod changes;
mod ruleset;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use corten_config::Config;
use corten_node::paths;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Runtime, Store, Wiring};
use crate::task::OwnedTask;
use crate::tool;

const TABLE: &str = "corten-ingress";
/// In `/run`, while the table may exist.
const MARKER: &str = "firewall-in-use";

/// There is one once the config's rules have been tried.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FirewallStatus {
    default_action: &'static str,
    rules: Vec<String>,
    in_force: bool,
}

impl FirewallStatus {
    const ID: &str = "ingress";
}

impl Resource for FirewallStatus {
    const DEFINITION: Definition = Definition::new("network", "FirewallStatuses.net.corten.dev", "FirewallStatus")
        .aliases(&["firewall"])
        .columns(&[("Default", "{.defaultAction}"), ("In Force", "{.inForce}")]);
}

/// Whether services must not listen yet.
pub fn is_pending(store: &Store, config: &Config) -> bool {
    config.firewall.filters() && store.get::<FirewallStatus>(FirewallStatus::ID).is_none()
}

/// Returns with the stored config's rules in force, so call it before any service starts.
pub async fn spawn(runtime: &Runtime) {
    spawn_in(runtime, Path::new(paths::RUN)).await;
}

async fn spawn_in(runtime: &Runtime, run: &Path) {
    let mut firewall = Firewall { marker: run.join(MARKER), loaded: None, confirmed: false, watch: None };
    // The API must start all the same. The first pass tries again, and reports the error.
    let _ = firewall.enforce(MachineConfig::active(runtime.store()).as_deref()).await;
    runtime.spawn(firewall);
}

struct Firewall {
    marker: PathBuf,
    /// The digest of what was loaded last, and of how `nft` listed it.
    loaded: Option<[u8; 32]>,
    /// Two loads in a row were listed alike. After one, the listing could already hold someone's change.
    confirmed: bool,
    watch: Option<OwnedTask>,
}

async fn digest_with_listing(ruleset: &str) -> Result<[u8; 32]> {
    let listing = tool::output("nft", &["--stateless", "--numeric", "list", "table", "inet", TABLE], "").await?;
    Ok(Sha256::new().chain_update(ruleset).chain_update(listing).finalize().into())
}

/// Declaring the table first lets its deletion succeed when it is absent.
async fn replace_table(ruleset: &str) -> Result<()> {
    let script = format!("add table inet {TABLE}\ndelete table inet {TABLE}\n{ruleset}");
    tool::run("nft", &["--file", "-"], &script).await
}

impl Firewall {
    async fn enforce(&mut self, active: Option<&MachineConfig>) -> Result<()> {
        let Some(config) = active.map(|active| &active.config).filter(|config| config.firewall.filters()) else {
            (self.loaded, self.watch) = (None, None);
            if self.marker.exists() {
                replace_table("").await?;
                std::fs::remove_file(&self.marker)?;
                tracing::info!("the firewall is off");
            }
            return Ok(());
        };
        let ruleset = ruleset::table(config);
        if self.loaded.is_none() || !self.confirmed || digest_with_listing(&ruleset).await.ok() != self.loaded {
            std::fs::write(&self.marker, "")?;
            replace_table(&ruleset).await?;
            let digest = digest_with_listing(&ruleset).await?;
            self.confirmed = self.loaded.replace(digest) == Some(digest);
            if self.confirmed {
                tracing::info!("loaded the firewall's {} rules", config.firewall.rules.len());
            }
        }
        Ok(())
    }
}

impl Controller for Firewall {
    const NAME: &'static str = "firewall";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().output::<FirewallStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let active = MachineConfig::active(pass);
        let wanted = active.as_ref().map(|active| &active.config.firewall);
        if wanted.is_some_and(|wanted| wanted.filters()) && self.watch.as_ref().is_none_or(OwnedTask::is_finished) {
            match changes::watch(TABLE, pass.waker()) {
                Ok(watch) => self.watch = Some(watch),
                Err(error) => pass.failed("watching the table", error),
            }
        }
        let outcome = self.enforce(active.as_deref()).await;
        pass.replace_all(wanted.map(|wanted| {
            let default_action = if wanted.block { "block" } else { "accept" };
            let rules = wanted.rules.iter().map(|rule| rule.name.clone()).collect();
            (FirewallStatus::ID.to_owned(), FirewallStatus { default_action, rules, in_force: outcome.is_ok() })
        }));
        outcome.context("loading the rules")
    }
}
