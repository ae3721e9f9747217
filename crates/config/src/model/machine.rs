//! The node itself: its trust, its disk and its kubelet.

use std::collections::BTreeMap;
use std::net::IpAddr;

use corten_pki::{Certificate, San, Secret};

use super::{Args, Glob, Host, ImageRef, Mount, Object, Runtime, SubnetFilter};

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    /// Lets a node join.
    pub token: Secret,
    /// The CA of the node API. Its key is in [`super::ControlPlane::os_ca`].
    pub ca: Certificate,
    /// Trusted besides `ca`.
    pub accepted_cas: Vec<Certificate>,
    /// More names for the node API's certificate.
    pub cert_sans: Vec<San>,
    pub kubelet: Kubelet,
    pub install: Install,
    pub host: Host,
    pub runtime: Runtime,
    /// Values by path beneath `/proc/sys`, such as `net/ipv4/ip_forward`. No path leaves that folder.
    pub sysctls: BTreeMap<String, String>,
    pub node_labels: BTreeMap<String, String>,
    pub node_annotations: BTreeMap<String, String>,
    pub node_taints: Vec<Taint>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kubelet {
    /// `None` means the bundled kubelet.
    pub image: Option<ImageRef>,
    /// By default [`super::Cluster::dns_service_addresses`].
    pub cluster_dns: Vec<IpAddr>,
    pub extra_args: Args,
    /// Fields of a `KubeletConfiguration`, to lay over the node's own.
    pub extra_config: Object,
    pub default_seccomp_profile: bool,
    /// Which of the node's addresses Kubernetes may use.
    pub node_ip_subnets: SubnetFilter,
    /// Whether static pods in `/etc/kubernetes/manifests` are ignored.
    pub disable_manifests_directory: bool,
    pub extra_mounts: Vec<Mount>,
    /// A `CredentialProviderConfig`, in which each provider has a name.
    pub credential_providers: Option<Object>,
    pub register_with_fqdn: bool,
    /// The kubelet runs static pods only, and never calls the API server.
    pub skip_node_registration: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Install {
    /// `None` when the config names no disk, which suits a node that is already installed.
    pub target: Option<InstallTarget>,
    /// Whether foreign data on the disk may be destroyed.
    pub wipe: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstallTarget {
    /// A path beneath `/dev`.
    Disk(String),
    Selector(Box<DiskSelector>),
}

/// A disk must match every field that is set. At least one is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskSelector {
    pub size: Option<SizeMatcher>,
    /// Against `/sys/block/<disk>/device/name`.
    pub name: Option<Glob>,
    pub model: Option<Glob>,
    pub serial: Option<Glob>,
    pub modalias: Option<Glob>,
    pub uuid: Option<Glob>,
    pub wwid: Option<Glob>,
    pub kind: Option<DiskKind>,
    pub bus_path: Option<Glob>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskKind {
    Ssd,
    Hdd,
    Nvme,
    Sd,
}

/// A condition such as `>= 1TB`, as the sizes in bytes that meet it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeMatcher {
    pub min: u64,
    pub max: u64,
}

impl SizeMatcher {
    pub fn matches(self, bytes: u64) -> bool {
        (self.min..=self.max).contains(&bytes)
    }
}

/// Whether the NodeRestriction admission plugin lets a kubelet put this label on its Node.
pub fn kubelet_may_set_label(key: &str) -> bool {
    const ALLOWED: [&str; 10] = [
        "kubernetes.io/hostname",
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "beta.kubernetes.io/arch",
        "beta.kubernetes.io/os",
        "beta.kubernetes.io/instance-type",
        "failure-domain.beta.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/zone",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
    ];
    let Some((prefix, _)) = key.split_once('/') else { return true };
    let is_in = |domain: &str| format!(".{prefix}").ends_with(&format!(".{domain}"));
    let is_reserved = is_in("kubernetes.io") || is_in("k8s.io");
    !is_reserved || is_in("kubelet.kubernetes.io") || is_in("node.kubernetes.io") || ALLOWED.contains(&key)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    /// May be empty.
    pub value: String,
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TaintEffect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}
