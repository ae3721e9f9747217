//! The kernel modules, sysctls and sysfs settings that Kubernetes and the config ask for.

use std::collections::BTreeMap;
use std::path::Path;

use corten_config::Config;
use serde::Serialize;

use super::{modules, tunables};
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

const RESERVED_PORTS: &str = "net/ipv4/ip_local_reserved_ports";

/// What each setting was before we changed it, so that removing a key undoes it.
const ORIGINALS: &str = "/run/corten/original-tunables.json";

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

/// apid's ports lie in the range of outgoing connections. One could take them while apid restarts.
fn reserved_ports(configured: &str) -> String {
    let ours = format!("{}-{}", corten_api::PORT, corten_api::JOIN_PORT);
    match configured.trim() {
        "" => ours,
        others => format!("{ours},{others}"),
    }
}

/// In a sandbox the others belong to the host.
fn is_ours(sysctl: &str) -> bool {
    !corten_node::in_sandbox() || (sysctl.starts_with("net/") && sysctl != "net/netfilter/nf_conntrack_max")
}

#[derive(Default)]
pub struct KernelSettings {
    modules_loaded: bool,
}

impl KernelSettings {
    /// Returns what is left to set through sysfs.
    async fn load_modules(&mut self, pass: &mut Pass, config: &Config) -> anyhow::Result<BTreeMap<String, String>> {
        // The config's go first: they may be the same modules, with parameters.
        let parameters = modules::apply(pass, &config.machine.host.modules).await?;
        if config.kubernetes_enabled && !self.modules_loaded {
            tool::run("modprobe", &[&["--all"], &MODULES[..]].concat(), "").await?;
            self.modules_loaded = true;
        }
        Ok(parameters)
    }
}

impl Controller for KernelSettings {
    const NAME: &'static str = "kernel";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().output::<KernelStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let mut wanted = BTreeMap::from([(RESERVED_PORTS.to_owned(), reserved_ports(""))]);
        let Some(active) = MachineConfig::active(pass) else { return apply(pass, &wanted, BTreeMap::new()).await };
        let (host, mut sysfs) = (&active.config.machine.host, BTreeMap::new());
        if !corten_node::in_sandbox() {
            sysfs = self.load_modules(pass, &active.config).await?;
            sysfs.extend(host.sysfs.iter().map(|(key, value)| (format!("/sys/{key}"), value.clone())));
        } else if !(host.modules.is_empty() && host.sysfs.is_empty() && host.udev_rules.is_empty()) {
            pass.waiting("a kernel of its own: a sandbox has no modules, sysfs settings or udev rules");
        }
        if active.config.kubernetes_enabled {
            let ours = KUBERNETES_SYSCTLS.iter().filter(|(key, _)| is_ours(key));
            wanted.extend(ours.map(|(key, value)| (key.to_string(), value.to_string())));
            if active.config.cluster.pod_subnets.iter().any(|subnet| subnet.addr().is_ipv6()) {
                wanted.insert("net/ipv6/conf/all/forwarding".to_owned(), "1".to_owned());
            }
        }
        for (key, value) in &active.config.machine.sysctls {
            match is_ours(key) {
                true if key == RESERVED_PORTS => _ = wanted.insert(key.clone(), reserved_ports(value)),
                true => _ = wanted.insert(key.clone(), value.clone()),
                false => pass.waiting(format!("a kernel of its own: a sandbox cannot set {key}")),
            }
        }
        apply(pass, &wanted, sysfs).await?;
        pass.put(KernelStatus::ID, KernelStatus { sysctls: wanted });
        Ok(())
    }
}

async fn apply(
    pass: &mut Pass,
    sysctls: &BTreeMap<String, String>,
    mut all: BTreeMap<String, String>,
) -> anyhow::Result<()> {
    all.extend(sysctls.iter().map(|(key, value)| (format!("/proc/sys/{key}"), value.clone())));
    // A write can take long, as when it sets huge pages aside.
    for (path, error) in tokio::task::spawn_blocking(move || tunables::apply(Path::new(ORIGINALS), &all)).await?? {
        pass.failed(path, error);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_configs_reserved_ports_are_added_to_ours() {
        assert_eq!(["", " 80,9000-9100"].map(reserved_ports), ["50000-50001", "50000-50001,80,9000-9100"]);
    }
}
