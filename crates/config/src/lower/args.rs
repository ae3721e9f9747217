//! The flags and variables that users add to a service, and those that only the node may set.

use std::collections::BTreeMap;

use corten_pki::Secret;

use super::values::line;
use crate::Args;
use crate::cursor::Cursor;

pub(super) const MANAGED: &str = "the node manages this setting; remove it";

const SERVING: &[&str] =
    &["cert-dir", "client-ca-file", "requestheader-client-ca-file", "tls-cert-file", "tls-private-key-file"];
const KUBECONFIGS: &[&str] = &["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"];

type Managed = &'static [&'static [&'static str]];

pub(super) const KUBELET: Managed =
    &[SERVING, &["kubeconfig", "bootstrap-kubeconfig", "config", "root-dir", "container-runtime-endpoint"]];
pub(super) const PROXY: Managed = &[&["kubeconfig", "config"]];
pub(super) const SCHEDULER: Managed = &[SERVING, KUBECONFIGS];
pub(super) const CONTROLLER_MANAGER: Managed = &[
    SERVING,
    KUBECONFIGS,
    &["cluster-signing-cert-file", "cluster-signing-key-file", "root-ca-file", "service-account-private-key-file"],
];
pub(super) const API_SERVER: Managed = &[
    SERVING,
    &["secure-port", "etcd-servers", "etcd-cafile", "etcd-certfile", "etcd-keyfile", "encryption-provider-config"],
    &["kubelet-client-certificate", "kubelet-client-key", "proxy-client-cert-file", "proxy-client-key-file"],
    &["kubelet-certificate-authority", "service-account-key-file", "service-account-signing-key-file"],
];
pub(super) const ETCD: Managed = &[
    &["name", "data-dir", "wal-dir", "config-file", "force-new-cluster"],
    &[
        "cert-file",
        "key-file",
        "trusted-ca-file",
        "client-cert-auth",
        "client-cert-file",
        "client-key-file",
        "auto-tls",
    ],
    &["peer-cert-file", "peer-key-file", "peer-trusted-ca-file", "peer-client-cert-auth", "peer-auto-tls"],
    &["peer-client-cert-file", "peer-client-key-file"],
];

/// The `extraArgs` beneath `service`.
pub(super) fn extra_args(service: &Cursor, managed: Managed) -> Args {
    let read = |(name, value): (&str, Cursor)| {
        // Kubernetes reads an underscore in a flag as a hyphen.
        let name = name.replace('_', "-");
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            value.error("expected a flag's name as the key, without `--` or `=`");
        } else if managed.iter().any(|group| group.contains(&name.as_str())) {
            value.error(MANAGED);
        } else if ["listen-client-urls", "listen-client-http-urls", "listen-peer-urls"].contains(&name.as_str())
            && value.text().is_some_and(|urls| urls.to_ascii_lowercase().contains("http://"))
        {
            value.error("etcd would let anyone in over plain HTTP; use https://");
        }
        (name, line(&value))
    };
    service.get("extraArgs").entries().map(read).collect()
}

/// The `env` beneath `service`.
pub(super) fn env(service: &Cursor) -> BTreeMap<String, Secret> {
    service.get("env").entries().map(|(name, value)| variable(name, &value)).collect()
}

pub(super) fn variable(name: &str, value: &Cursor) -> (String, Secret) {
    let text = value.text().unwrap_or_default();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_graphic() && c != '=') {
        value.error("expected a variable's name as the key, without spaces or `=`");
    } else if text.contains('\0') {
        value.error("a variable cannot hold a NUL character");
    }
    (name.to_owned(), Secret::new(text))
}
