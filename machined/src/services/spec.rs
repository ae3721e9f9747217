use std::collections::BTreeMap;
use std::time::Duration;

use corten_node::accounts::Account;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::mounts::Mount;
use super::{Limits, Probe};
use crate::runtime::{Definition, Resource};

/// What a controller wants of the service named by the id. With no spec, nothing is done to it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", tag = "wanted")]
pub enum ServiceSpec {
    Off,
    /// It does not start yet, for this reason. If it runs already, it runs on.
    Waiting {
        reason: String,
    },
    Running(Box<Service>),
}

impl ServiceSpec {
    pub fn waiting(reason: impl Into<String>) -> Self {
        Self::Waiting { reason: reason.into() }
    }
}

impl From<Service> for ServiceSpec {
    fn from(service: Service) -> Self {
        Self::Running(Box::new(service))
    }
}

impl Resource for ServiceSpec {
    // Arguments and the environment can hold passwords.
    const DEFINITION: Definition = Definition::new("runtime", "ServiceSpecs.runtime.corten.dev", "ServiceSpec")
        .columns(&[("Wanted", "{.wanted}")])
        .sensitive();
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub program: Program,
    /// These must be ready before it starts, and at shutdown they stop after it.
    pub needs: Vec<&'static str>,
    /// Its first start in a boot waits for this one too, but not for ever.
    pub prefers: Option<&'static str>,
    pub probe: Probe,
    /// From `SIGTERM` until its cgroup is killed.
    pub stop_timeout: Duration,
}

impl Service {
    pub fn new(program: Program, probe: Probe) -> Self {
        Self { program, needs: Vec::new(), prefers: None, probe, stop_timeout: Duration::from_secs(10) }
    }

    pub fn needs(mut self, other: &'static str) -> Self {
        self.needs.push(other);
        self
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Privileges {
    /// For services that start containers or manage devices, and so could regain anything.
    Root,
    User {
        id: u32,
        capabilities: Vec<String>,
    },
}

impl Privileges {
    pub fn of(account: Account, capabilities: &[caps::Capability]) -> Self {
        Self::User { id: account.id, capabilities: capabilities.iter().map(ToString::to_string).collect() }
    }
}

/// Everything that a running process cannot pick up: a change to any of it is a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Program {
    pub executable: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub privileges: Privileges,
    /// The kernel does not reclaim the service's memory below this.
    pub reserved_mib: u64,
    pub limits: Limits,
    /// With any, it has a mount namespace of its own.
    pub mounts: Vec<Mount>,
    /// Stands for the files that it reads once, at its start.
    pub files_digest: String,
}

impl Program {
    pub fn new(executable: impl Into<String>, privileges: Privileges, reserved_mib: u64) -> Self {
        let (args, env, limits, mounts, files_digest) = Default::default();
        Self { executable: executable.into(), args, env, privileges, reserved_mib, limits, mounts, files_digest }
    }

    pub fn fingerprint(&self) -> String {
        hex::encode(Sha256::digest(format!("{self:?}")))
    }
}
