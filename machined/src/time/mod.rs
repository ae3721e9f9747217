//! The clock: set to a plausible time at the start, then kept right over SNTP.
//!
//! Times and offsets are nanoseconds. A sandbox shares its host's clock, so there nothing here runs.

mod controller;
mod discipline;
mod floor;
mod leap;
mod sntp;
mod sources;

use std::time::{SystemTime, UNIX_EPOCH};

use corten_config::TimeSource;
use serde::{Deserialize, Serialize};

pub use sources::Asker;

use crate::machine_config::MachineConfig;
use crate::network::TimeServerHints;
use crate::runtime::{Definition, Resource, Runtime, Store};

const SECOND: i64 = 1_000_000_000;
/// As on Talos.
const DEFAULT_SERVER: &str = "time.cloudflare.com";

/// It changes seldom, since whatever issues certificates runs again when it does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TimeStatus {
    /// Also true when nothing is to set the clock, as on Talos.
    synced: bool,
    /// How often the clock was stepped in this boot.
    epoch: u32,
    sync_disabled: bool,
    /// The source that was heard last.
    server: Option<String>,
    /// etcd and Kubernetes no longer wait for the clock.
    wait_is_over: bool,
}

impl TimeStatus {
    const ID: &str = "node";
}

impl Resource for TimeStatus {
    const DEFINITION: Definition = Definition::new("runtime", "TimeStatuses.v1alpha1.talos.dev", "TimeStatus")
        .columns(&[("Synced", "{.synced}"), ("Server", "{.server}"), ("Steps", "{.epoch}")]);
}

/// Call it before anything issues a certificate.
pub fn spawn(runtime: &Runtime) {
    if corten_node::in_sandbox() {
        let status = TimeStatus { synced: true, sync_disabled: true, wait_is_over: true, ..TimeStatus::default() };
        runtime.store().put(TimeStatus::ID, status);
    } else {
        runtime.spawn(controller::Clock::resume(runtime.store()));
    }
}

/// Whether etcd and Kubernetes must not start yet.
pub fn is_pending(store: &Store) -> bool {
    store.get::<TimeStatus>(TimeStatus::ID).is_some_and(|status| !status.wait_is_over)
}

pub fn follows_a_server(store: &Store) -> bool {
    store.get::<TimeStatus>(TimeStatus::ID).is_some_and(|status| status.synced && !status.sync_disabled)
}

/// Best first. A node without a config asks no server that its network did not name.
pub fn sources(store: &Store) -> Vec<TimeSource> {
    let hints = store.get::<TimeServerHints>(TimeServerHints::ID);
    let hinted: Vec<_> = hints.iter().flat_map(|hints| &hints.servers).map(TimeSource::ntp).collect();
    match MachineConfig::active(store).as_ref().map(|active| &active.config.time) {
        Some(time) if time.disabled => Vec::new(),
        Some(time) if !time.sources.is_empty() => time.sources.clone(),
        Some(_) if hinted.is_empty() => vec![TimeSource::ntp(DEFAULT_SERVER)],
        _ => hinted,
    }
}

fn nanoseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(i64::MAX)
}

fn now() -> i64 {
    nanoseconds(SystemTime::now())
}

#[cfg(test)]
mod tests {
    use corten_config::TimeSync;

    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn the_config_outranks_dhcp_which_outranks_the_default() {
        let store = Store::default();
        let chosen = || sources(&store).iter().map(ToString::to_string).collect::<String>();
        let configure = |disabled, names: &[&str]| {
            let time = TimeSync { disabled, sources: names.iter().map(TimeSource::ntp).collect(), boot_timeout: None };
            let config = corten_config::Config { time, ..new_config() };
            store.put(MachineConfig::ID, MachineConfig { config, documents: Default::default() });
            chosen()
        };
        assert_eq!((chosen(), configure(false, &[])), (String::new(), DEFAULT_SERVER.to_owned()));
        store.put(TimeServerHints::ID, TimeServerHints { servers: vec![[192, 0, 2, 1].into()] });
        assert_eq!([configure(false, &[]), configure(false, &["a"]), configure(true, &["a"])], ["192.0.2.1", "a", ""]);
    }
}
