//! The kernel modules and sysctls that Kubernetes and the config ask for.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::tool;

/// Those whose sysctls or filesystem must exist before first use. The rest load on demand.
const MODULES: [&str; 3] = ["overlay", "br_netfilter", "nf_conntrack"];

const KUBERNETES_SYSCTLS: [(&str, &str); 10] = [
    ("net/ipv4/ip_forward", "1"),
    ("net/bridge/bridge-nf-call-iptables", "1"),
    ("net/bridge/bridge-nf-call-ip6tables", "1"),
    ("net/netfilter/nf_conntrack_max", "262144"),
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/aio-max-nr", "1048576"),
    ("kernel/pid_max", "262144"),
    ("kernel/kptr_restrict", "1"),
    ("fs/protected_symlinks", "1"),
    ("fs/protected_hardlinks", "1"),
];

/// What each sysctl was before we changed it, so that removing a key undoes it.
const ORIGINALS: &str = "/run/corten/original-sysctls.json";

/// The modules are loaded and the sysctls were tried.
#[derive(PartialEq, Serialize)]
pub struct KernelStatus {
    sysctls: BTreeMap<String, String>,
}

impl KernelStatus {
    pub const ID: &str = "kernel";
}

impl Resource for KernelStatus {
    const DEFINITION: Definition = Definition::new("runtime", "KernelStatuses.runtime.corten.dev", "KernelStatus");
}

/// In a sandbox the others belong to the host.
fn is_ours(sysctl: &str) -> bool {
    !corten_node::in_sandbox() || (sysctl.starts_with("net/") && sysctl != "net/netfilter/nf_conntrack_max")
}

#[derive(Default)]
pub struct KernelSettings {
    modules_loaded: bool,
}

impl Controller for KernelSettings {
    const NAME: &'static str = "kernel";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().output::<KernelStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        // The API's port lies in the range of outgoing connections. One could take it while apid restarts.
        let mut wanted =
            BTreeMap::from([("net/ipv4/ip_local_reserved_ports".to_owned(), corten_api::PORT.to_string())]);
        let Some(active) = MachineConfig::active(pass) else {
            apply(pass, &wanted)?;
            return Ok(());
        };
        if active.config.kubernetes_enabled {
            if !self.modules_loaded && !corten_node::in_sandbox() {
                tool::run("modprobe", &[&["--all"], &MODULES[..]].concat(), "").await?;
                self.modules_loaded = true;
            }
            let ours = KUBERNETES_SYSCTLS.iter().filter(|(key, _)| is_ours(key));
            wanted.extend(ours.map(|(key, value)| (key.to_string(), value.to_string())));
            if active.config.cluster.pod_subnets.iter().any(|subnet| subnet.addr().is_ipv6()) {
                wanted.insert("net/ipv6/conf/all/forwarding".to_owned(), "1".to_owned());
            }
        }
        for (key, value) in &active.config.machine.sysctls {
            match is_ours(key) {
                true => _ = wanted.insert(key.clone(), value.clone()),
                false => pass.waiting(format!("a kernel of its own: a sandbox cannot set {key}")),
            }
        }
        apply(pass, &wanted)?;
        pass.put(KernelStatus::ID, KernelStatus { sysctls: wanted });
        Ok(())
    }
}

fn apply(pass: &mut Pass, wanted: &BTreeMap<String, String>) -> std::io::Result<()> {
    for (key, error) in set_sysctls(Path::new("/proc/sys"), Path::new(ORIGINALS), wanted)? {
        pass.failed(format!("sysctl {key}"), error);
    }
    Ok(())
}

/// Returns those that failed.
fn set_sysctls(
    root: &Path,
    record: &Path,
    wanted: &BTreeMap<String, String>,
) -> std::io::Result<Vec<(String, std::io::Error)>> {
    let mut originals: BTreeMap<String, String> =
        fs::read(record).ok().and_then(|saved| serde_json::from_slice(&saved).ok()).unwrap_or_default();
    originals.retain(|key, original| wanted.contains_key(key) || fs::write(root.join(key), original).is_err());
    let mut failures = Vec::new();
    for (key, value) in wanted {
        let set = fs::read_to_string(root.join(key)).and_then(|current| {
            if current.split_whitespace().eq(value.split_whitespace()) {
                return Ok(());
            }
            originals.entry(key.clone()).or_insert(current);
            fs::write(root.join(key), value)
        });
        failures.extend(set.err().map(|error| (key.clone(), error)));
    }
    corten_node::fs::ensure(record, &serde_json::to_vec(&originals)?, 0o600, None)?;
    Ok(failures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_sysctl_blocks_no_other_and_a_removed_one_is_undone() {
        let root = tempfile::tempdir().unwrap();
        let (known, record) = (root.path().join("known"), root.path().join("record"));
        fs::write(&known, "0\n").unwrap();
        for value in ["1", "2"] {
            let wanted = [("absent", "1"), ("known", value)].map(|(key, value)| (key.to_owned(), value.to_owned()));
            let failures = set_sysctls(root.path(), &record, &wanted.into()).unwrap();
            assert_eq!(failures.iter().map(|(key, _)| key).collect::<Vec<_>>(), ["absent"]);
            assert_eq!(fs::read_to_string(&known).unwrap(), value);
        }
        assert!(set_sysctls(root.path(), &record, &BTreeMap::new()).unwrap().is_empty());
        assert_eq!(fs::read_to_string(&known).unwrap(), "0\n");
    }
}
