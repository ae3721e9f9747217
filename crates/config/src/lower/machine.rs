//! `machine`, apart from its network and its disk.

use std::collections::BTreeMap;

use super::values::{address, distinct, subnet_filter};
use super::{Documents, args, host, install, runtime};
use crate::cursor::Cursor;
use crate::{Cluster, Kubelet, Machine, Taint, TaintEffect, keys, kubelet_may_set_label};

/// The fields of a `KubeletConfiguration` that the node's security and layout rest on.
const MANAGED_KUBELET_FIELDS: [&str; 11] = [
    "apiVersion",
    "kind",
    "authentication",
    "authorization",
    "tlsCertFile",
    "tlsPrivateKeyFile",
    "containerRuntimeEndpoint",
    "cgroupRoot",
    "kubeletCgroups",
    "systemCgroups",
    "port",
];

pub(super) fn machine(cursor: &Cursor, cluster: Option<&Cluster>, documents: &Documents) -> Option<Machine> {
    let token = keys::secret(cursor.get("token").required());
    let ca = keys::authority_certificate(&cursor.get("ca"));
    let accepted_cas = cursor.get("acceptedCAs").list(keys::authority_certificate);
    let cert_sans = distinct(cursor.get("certSANs").list(Cursor::parse));
    let kubelet = kubelet(&cursor.get("kubelet"), cluster);
    let install = install::install(&cursor.get("install"));
    let (host, runtime) = (host::host(cursor, documents), runtime::runtime(cursor));
    let sysctl = |(name, value)| host::kernel_setting(name, &value, "net.ipv4.ip_forward");
    let sysctls = cursor.get("sysctls").entries().filter_map(sysctl).collect();
    let node_labels =
        qualified(&cursor.get("nodeLabels"), |value| label_value(value, value.text().unwrap_or_default()));
    let node_annotations = qualified(&cursor.get("nodeAnnotations"), |value| Some(value.string().unwrap_or_default()));
    let taints = qualified(&cursor.get("nodeTaints"), taint);
    let node_taints = taints.into_iter().map(|(key, (value, effect))| Taint { key, value, effect }).collect();
    Some(Machine {
        token: token?,
        ca: ca?,
        accepted_cas,
        cert_sans,
        kubelet,
        install,
        host,
        runtime,
        sysctls,
        node_labels,
        node_annotations,
        node_taints,
    })
}

fn kubelet(cursor: &Cursor, cluster: Option<&Cluster>) -> Kubelet {
    let extra_config = cursor.get("extraConfig");
    for (_, value) in extra_config.entries().filter(|(name, _)| MANAGED_KUBELET_FIELDS.contains(name)) {
        value.error(args::MANAGED);
    }
    let mut cluster_dns = distinct(cursor.get("clusterDNS").list(address));
    if cluster_dns.is_empty() {
        cluster_dns = cluster.map(Cluster::dns_service_addresses).unwrap_or_default();
    }
    Kubelet {
        image: cursor.get("image").parse(),
        cluster_dns,
        extra_args: args::extra_args(cursor, args::KUBELET),
        extra_config: extra_config.object().unwrap_or_default(),
        default_seccomp_profile: cursor.get("defaultRuntimeSeccompProfileEnabled").is_true(),
        node_ip_subnets: subnet_filter(&cursor.get("nodeIP.validSubnets").items()),
        disable_manifests_directory: cursor.get("disableManifestsDirectory").is_true(),
        extra_mounts: runtime::extra_mounts(cursor),
        credential_providers: cursor.get("credentialProviderConfig").alone(runtime::credential_providers),
        register_with_fqdn: cursor.get("registerWithFQDN").is_true(),
        skip_node_registration: cursor.get("skipNodeRegistration").is_true(),
    }
}

pub(super) fn warn_of_restricted_labels(labels: &Cursor) {
    for (_, value) in labels.entries().filter(|(key, _)| !kubelet_may_set_label(key)) {
        value.warn("has no effect: Kubernetes lets no worker give itself this label; use `kubectl label node`");
    }
}

/// A map whose keys Kubernetes takes for labels, annotations and taints.
fn qualified<T>(cursor: &Cursor, read: impl Fn(&Cursor) -> Option<T>) -> BTreeMap<String, T> {
    let is_prefix =
        |prefix: &str| corten_pki::is_dns_name(prefix) && !prefix.contains(|c: char| c.is_uppercase() || c == '_');
    let entry = |(key, value): (&str, Cursor)| {
        if !key.split_once('/').map_or(is_label(key), |(prefix, name)| is_prefix(prefix) && is_label(name)) {
            return value.refuse(format_args!("expected a key of {LABEL_RULE}, after an optional `dns.prefix/`"));
        }
        Some((key.to_owned(), read(&value)?))
    };
    cursor.entries().filter_map(entry).collect()
}

const LABEL_RULE: &str = "up to 63 letters, digits and inner `-`, `_` or `.`";

fn is_label(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
}

fn label_value(cursor: &Cursor, text: &str) -> Option<String> {
    if text.is_empty() || is_label(text) {
        Some(text.to_owned())
    } else {
        cursor.refuse(format_args!("expected {LABEL_RULE}"))
    }
}

fn taint(cursor: &Cursor) -> Option<(String, TaintEffect)> {
    let text = cursor.required().text()?;
    let (value, name) = text.split_once(':').unwrap_or(("", text));
    let effects = [TaintEffect::NoSchedule, TaintEffect::PreferNoSchedule, TaintEffect::NoExecute];
    let Some(effect) = effects.into_iter().find(|effect| effect.as_str() == name) else {
        return cursor.refuse("expected `value:Effect` or `Effect`, with NoSchedule, PreferNoSchedule or NoExecute");
    };
    Some((label_value(cursor, value)?, effect))
}
