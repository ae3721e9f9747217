//! What release 0.1.0 cannot take over. A rollback has no trial to notice it, and an upgrade's trial may pass.

use anyhow::{Result, ensure};
use corten_config::{Config, VirtualLink};

use crate::lifecycle::ApiTrust;
use crate::machine_config::MachineConfig;
use crate::runtime::Store;
use crate::{encryption, etcd, facts};

const FIRST_RELEASE: &str = "0.1.0";

fn has_plain_links(config: &Config) -> bool {
    let network = &config.network;
    network.aliases.is_empty()
        && network.interfaces.iter().all(|link| matches!(link.made, None | Some(VirtualLink::Dummy)))
}

/// Refuses a move to `version` that would lose the node or its Secrets.
pub fn check(store: &Store, version: &str) -> Result<()> {
    if version != FIRST_RELEASE || version == facts::version() {
        return Ok(());
    }
    ensure!(
        store.get::<ApiTrust>(ApiTrust::ID).is_none_or(|trust| !trust.is_worker),
        "release {version} cannot run a worker, so the node would be out of reach; choose a later release"
    );
    ensure!(
        !encryption::was_rotated()?,
        "release {version} cannot read Secrets once their key has been rotated; choose a later release"
    );
    ensure!(
        !etcd::has_peers(store)?,
        "release {version} cannot be one of several control planes; choose a later release, or remove the others first"
    );
    ensure!(
        MachineConfig::active(store).is_none_or(|active| has_plain_links(&active.config)),
        "release {version} has no bonds, bridges, VLANs, WireGuard or link aliases, so the node could be out of reach; \
         apply a config without them first"
    );
    Ok(())
}
