//! New machine configs. They hold only keys that take effect, in one document that talosctl also reads.

use corten_pki::{CertificateAuthority, Secret};
use serde_json::{Value, json};
use url::Url;

use crate::lower::default_audit_policy;
use crate::{
    DEFAULT_DNS_DOMAIN, DEFAULT_POD_SUBNET, DEFAULT_SERVICE_SUBNET, MachineType, SecretsBundle, StockImage, keys, yaml,
};

/// The version that images bundle.
pub const DEFAULT_KUBERNETES_VERSION: &str = "1.34.3";
pub const DEFAULT_INSTALL_DISK: &str = "/dev/sda";
/// Newer than the bundled one, so it needs a registry.
const CORE_DNS_VERSION: &str = "1.13.2";

#[derive(Clone, Debug)]
pub struct GenerateOptions {
    pub cluster_name: String,
    pub endpoint: Url,
    pub kubernetes_version: String,
    pub install_disk: String,
    pub dns_domain: String,
    /// For the certificates of both the node API and the Kubernetes API.
    pub additional_sans: Vec<String>,
    /// Use the bundled CoreDNS, so that the cluster starts without a registry.
    pub offline: bool,
}

impl GenerateOptions {
    pub fn new(cluster_name: &str, endpoint: Url) -> Self {
        Self {
            cluster_name: cluster_name.to_owned(),
            endpoint,
            kubernetes_version: DEFAULT_KUBERNETES_VERSION.to_owned(),
            install_disk: DEFAULT_INSTALL_DISK.to_owned(),
            dns_domain: DEFAULT_DNS_DOMAIN.to_owned(),
            additional_sans: Vec::new(),
            offline: false,
        }
    }
}

/// The options are written as they are: [`crate::parse`] the result to check them.
pub fn generate(options: &GenerateOptions, secrets: &SecretsBundle, machine_type: MachineType) -> String {
    let is_control_plane = machine_type == MachineType::ControlPlane;
    let on_control_plane = |value: Value| is_control_plane.then_some(value);
    let image = |image: StockImage| image.at(&options.kubernetes_version).to_string();
    let authority = |authority: &CertificateAuthority| {
        on_control_plane(keys::authority_json(authority))
            .unwrap_or_else(|| json!({ "crt": keys::encode(authority.certificate().pem()), "key": "" }))
    };
    let encryption_secret = |secret: &Option<Secret>| on_control_plane(secret.as_ref().map(Secret::expose).into());
    let core_dns = json!({ "image": StockImage::CoreDns.at(CORE_DNS_VERSION).to_string() });
    let machine = json!({
        "type": machine_type.as_str(),
        "token": secrets.machine_token.expose(),
        "ca": authority(&secrets.os_ca),
        "certSANs": options.additional_sans,
        "kubelet": {
            "image": image(StockImage::Kubelet),
            "defaultRuntimeSeccompProfileEnabled": true,
            "disableManifestsDirectory": true,
        },
        "network": {},
        "install": { "disk": options.install_disk, "wipe": false },
        "nodeLabels": on_control_plane(json!({ "node.kubernetes.io/exclude-from-external-load-balancers": "" })),
    });
    let cluster = json!({
        "id": secrets.cluster_id,
        "secret": secrets.cluster_secret.expose(),
        "controlPlane": { "endpoint": options.endpoint.as_str().trim_end_matches('/') },
        "clusterName": options.cluster_name,
        "network": {
            "dnsDomain": options.dns_domain,
            "podSubnets": [DEFAULT_POD_SUBNET],
            "serviceSubnets": [DEFAULT_SERVICE_SUBNET],
        },
        "token": secrets.bootstrap_token.joined().expose(),
        "aescbcEncryptionSecret": encryption_secret(&secrets.aescbc_secret),
        "secretboxEncryptionSecret": encryption_secret(&secrets.secretbox_secret),
        "ca": authority(&secrets.kubernetes_ca),
        "aggregatorCA": on_control_plane(authority(&secrets.aggregator_ca)),
        "serviceAccount": on_control_plane(json!({ "key": keys::encode(secrets.service_account_key.talos_pem()) })),
        "apiServer": on_control_plane(json!({
            "image": image(StockImage::ApiServer),
            "certSANs": options.additional_sans,
            "admissionControl": [pod_security()],
            "auditPolicy": default_audit_policy(),
        })),
        "controllerManager": on_control_plane(json!({ "image": image(StockImage::ControllerManager) })),
        "proxy": { "image": image(StockImage::Proxy) },
        "scheduler": on_control_plane(json!({ "image": image(StockImage::Scheduler) })),
        "etcd": on_control_plane(json!({ "ca": authority(&secrets.etcd_ca) })),
        "coreDNS": (is_control_plane && !options.offline).then_some(core_dns),
    });
    yaml::write_json(json!({ "version": "v1alpha1", "machine": machine, "cluster": cluster }))
}

fn pod_security() -> Value {
    json!({
        "name": "PodSecurity",
        "configuration": {
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": {
                "enforce": "baseline",
                "enforce-version": "latest",
                "audit": "restricted",
                "audit-version": "latest",
                "warn": "restricted",
                "warn-version": "latest",
            },
            "exemptions": { "namespaces": ["kube-system"], "runtimeClasses": [], "usernames": [] },
        },
    })
}
