//! What a change to each key does to a running node. A path here covers the keys beneath it.

use std::collections::BTreeSet;
use std::path::Path;

use super::Review;
use crate::document::Document;
use crate::yaml::Node;

/// They decide whether packets reach the API.
const NETWORK: &[&str] = &[
    "machine.network.interfaces",
    "machine.network.kubespan",
    "machine.kernel",
    "machine.sysctls",
    "machine.sysfs",
    "machine.udev",
    "machine.install.extraKernelArgs",
    "BondConfig",
    "BridgeConfig",
    "DHCPv4Config",
    "DHCPv6Config",
    "DummyLinkConfig",
    "EthernetConfig",
    "LinkAliasConfig",
    "LinkConfig",
    "NetworkDefaultActionConfig",
    "NetworkRuleConfig",
    "PCIDriverRebindConfig",
    "VLANConfig",
    "WireguardConfig",
];

/// They decide whether a client and the node believe each other's certificates.
const TRUST: &[&str] =
    &["machine.ca", "machine.acceptedCAs", "machine.certSANs", "machine.network.hostname", "HostnameConfig"];

const REBOOT: &[&str] = &["machine.type", "machine.install.extraKernelArgs"];

const API_SERVER: &str = "kube-apiserver";
const CONTROLLERS: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";
const KUBELET: &str = "kubelet";
const PROXY: &str = "kube-proxy";
const KUBERNETES: &[&str] = &[API_SERVER, CONTROLLERS, SCHEDULER, KUBELET, PROXY];
const EVERY_SERVICE: &[&str] = &["containerd", "etcd", API_SERVER, CONTROLLERS, SCHEDULER, KUBELET, PROXY];

/// The first row that covers a key counts.
const RESTARTS: &[(&str, &[&str])] = &[
    ("machine.env", &["containerd", API_SERVER, CONTROLLERS, SCHEDULER, KUBELET, PROXY]),
    ("machine.features.hostDNS", &["dns"]),
    ("machine.kubelet", &[KUBELET]),
    ("machine.network.hostname", &["etcd", API_SERVER, KUBELET, PROXY]),
    ("HostnameConfig", &["etcd", API_SERVER, KUBELET, PROXY]),
    ("machine.features.kubePrism", &[KUBELET, PROXY]),
    ("machine.controlPlane.controllerManager", &[CONTROLLERS]),
    ("machine.controlPlane.scheduler", &[SCHEDULER]),
    ("machine.registries.config", &["containerd"]),
    ("machine.baseRuntimeSpecOverrides", &["containerd"]),
    ("RegistryAuthConfig", &["containerd"]),
    ("TrustedRootsConfig", &["containerd"]),
    ("KubernetesConfig", EVERY_SERVICE),
    ("cluster.ca", KUBERNETES),
    ("cluster.acceptedCAs", KUBERNETES),
    ("cluster.controlPlane.endpoint", &[API_SERVER]),
    ("cluster.controlPlane.localAPIServerPort", KUBERNETES),
    ("cluster.network.dnsDomain", &[KUBELET]),
    ("cluster.network.podSubnets", &[CONTROLLERS, PROXY]),
    ("cluster.network.serviceSubnets", &[API_SERVER, CONTROLLERS, KUBELET]),
    ("cluster.aescbcEncryptionSecret", &[API_SERVER]),
    ("cluster.secretboxEncryptionSecret", &[API_SERVER]),
    ("cluster.aggregatorCA", &[API_SERVER]),
    ("cluster.serviceAccount", &[API_SERVER, CONTROLLERS]),
    ("cluster.apiServer.certSANs", &[]),
    ("cluster.apiServer", &[API_SERVER]),
    ("cluster.controllerManager", &[CONTROLLERS]),
    ("cluster.scheduler", &[SCHEDULER]),
    ("cluster.proxy", &[PROXY]),
    ("cluster.etcd.image", &[]),
    ("cluster.etcd.ca", &["etcd", API_SERVER]),
    ("cluster.etcd", &["etcd"]),
    ("cluster.externalCloudProvider.enabled", &[CONTROLLERS, KUBELET]),
];

/// Each service's list of mounts, and the key of the host's path. It restarts when a file there changes.
const MOUNTS: [(&str, &str, &str); 4] = [
    (API_SERVER, "cluster.apiServer.extraVolumes", "hostPath"),
    (CONTROLLERS, "cluster.controllerManager.extraVolumes", "hostPath"),
    (SCHEDULER, "cluster.scheduler.extraVolumes", "hostPath"),
    (KUBELET, "machine.kubelet.extraMounts", "source"),
];

fn covers(row: &str, path: &str) -> bool {
    path.strip_prefix(row).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub(crate) fn needs_reboot(path: &str) -> bool {
    REBOOT.iter().any(|row| covers(row, path))
}

impl Review {
    fn changes(&self, rows: &[&str]) -> bool {
        self.changed.iter().any(|path| rows.iter().any(|row| covers(row, path)))
    }

    pub fn changes_network(&self) -> bool {
        self.changes(NETWORK)
    }

    pub fn can_cut_off_api(&self) -> bool {
        self.changes_network() || self.changes(TRUST)
    }

    pub fn changes_kubernetes_switch(&self) -> bool {
        self.changes(&["KubernetesConfig"])
    }

    /// The changed keys that take effect only at a boot.
    pub fn keys_needing_reboot(&self) -> Vec<&str> {
        self.changed.iter().map(String::as_str).filter(|path| needs_reboot(path)).collect()
    }

    /// The services that would restart, start or stop, on a node that has them all.
    pub fn restarts(&self) -> BTreeSet<&'static str> {
        let rows = self.changed.iter().filter_map(|path| RESTARTS.iter().find(|(row, _)| covers(row, path)));
        rows.flat_map(|(_, services)| services.iter().copied()).chain(self.readers_of_changed_files()).collect()
    }

    fn readers_of_changed_files(&self) -> Vec<&'static str> {
        let [old, new] = [&self.old, &self.new].map(|config| items(config, "machine.files"));
        let is_in = |files: &[Node], file: &Node| files.iter().any(|other| other.to_json() == file.to_json());
        let changed = old.iter().chain(new).filter(|file| !(is_in(old, file) && is_in(new, file)));
        let changed: Vec<_> = changed.filter_map(|file| file.get("path")?.text()).collect();
        let mut folders = vec![("containerd", "/etc/cri/conf.d"), ("containerd", "/etc/ssl")];
        for (service, list, source) in MOUNTS {
            let text = |mount: &'_ Node, key| mount.get(key).map(Node::to_json);
            let moved = items(&self.new, list).iter().filter(|mount| text(mount, source) != text(mount, "destination"));
            folders.extend(moved.filter_map(|mount| Some((service, mount.get(source)?.text()?))));
        }
        folders.retain(|(_, folder)| changed.iter().any(|path| Path::new(path).starts_with(folder)));
        folders.into_iter().map(|(service, _)| service).collect()
    }
}

fn items<'a>(config: &'a [Document], path: &str) -> &'a [Node] {
    let main = config.iter().find(|document| document.is_main());
    main.and_then(|main| path.split('.').try_fold(&main.root, Node::get)).map_or(&[], Node::items)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::{KINDS, MAIN};

    #[test]
    fn every_row_names_a_key() {
        let restarting = RESTARTS.iter().map(|(row, _)| row);
        for row in NETWORK.iter().chain(TRUST).chain(REBOOT).chain(restarting) {
            let key = row.split('.').try_fold(&MAIN.root, |field, name| field.shape.field(name));
            assert!(key.is_some() || KINDS.iter().any(|kind| kind.root.name == *row), "{row}");
        }
    }
}
