//! How containers and the Kubernetes components run, and what is put into a new cluster.

use std::collections::BTreeMap;

use corten_pki::Secret;
use url::Url;

use super::Object;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runtime {
    /// To lay over containerd's settings, in this order.
    pub containerd_parts: Vec<Object>,
    /// To lay over the OCI spec that each container starts from.
    pub base_spec_overrides: Option<Object>,
    /// By file name.
    pub seccomp_profiles: BTreeMap<String, Object>,
    /// Whole Pods, by `NAMESPACE_NAME`.
    pub static_pods: BTreeMap<String, Object>,
}

/// A path of the host, as one service sees it. Both paths are absolute, without `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mount {
    /// First, so that sorting puts a mount before those within it. Never `/`.
    pub target: String,
    pub source: String,
    pub read_only: bool,
    /// Whether what the service mounts within it reaches the host.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub requests: Amounts,
    pub limits: Amounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifests {
    /// YAML, with its name.
    pub inline: Vec<(String, Secret)>,
    /// Those of the pod network come first.
    pub remote: Vec<RemoteManifest>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteManifest {
    /// `http` or `https`.
    pub url: Url,
    pub headers: BTreeMap<String, Secret>,
}
