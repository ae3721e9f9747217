use std::path::Path;

use anyhow::ensure;
use corten_config::Config;
use corten_node::accounts;
use serde_json::{Value, json};

use super::credentials::{ca_file, kubeconfig_file, kubelet_request, server_file};
use super::node_metadata::wanted_taints;
use crate::containers::{self, Component};
use crate::facts::NodeFacts;
use crate::host::{credential_provider_folder, static_pod_folder};
use crate::http::Endpoint;
use crate::services::{Flags, Privileges, Probe, Program, Service, ServiceFolder};

const HEALTH_PORT: u16 = 10248;

fn settings(node: &NodeFacts, ca: &str, server: &str) -> Value {
    let (kubelet, cluster) = (&node.config().machine.kubelet, &node.config().cluster);
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": false }, "webhook": { "enabled": true }, "x509": { "clientCAFile": ca } },
        "authorization": { "mode": "Webhook" },
        "tlsCertFile": server,
        "tlsPrivateKeyFile": server,
        "tlsMinVersion": "VersionTLS13",
        "containerRuntimeEndpoint": format!("unix://{}", containers::SOCKET),
        "cgroupDriver": "cgroupfs",
        "clusterDomain": cluster.dns_domain,
        "clusterDNS": kubelet.cluster_dns,
        "resolvConf": crate::dns::POD_RESOLV_CONF,
        "seccompDefault": kubelet.default_seccomp_profile,
        "registerWithTaints": wanted_taints(node.config()),
        "systemReserved": { "cpu": "50m", "memory": "512Mi", "pid": "2000", "ephemeral-storage": "256Mi" },
        "failSwapOn": false,
        "serializeImagePulls": false,
        "makeIPTablesUtilChains": false,
        "staticPodPath": static_pod_folder(node.config()),
    });
    if kubelet.skip_node_registration {
        // With no API server to ask who may do what, it takes calls from this host alone.
        let (authentication, authorization) =
            (json!({ "webhook": { "enabled": false } }), json!({ "mode": "AlwaysAllow" }));
        let alone = json!({ "address": "127.0.0.1", "authentication": authentication, "authorization": authorization, "serverTLSBootstrap": false });
        json_patch::merge(&mut settings, &alone);
    }
    if corten_node::in_sandbox() {
        // The disk and the cgroups are the host's. A share of a large disk says nothing about the node.
        let floors = json!({ "memory.available": "100Mi", "nodefs.available": "100Mi", "imagefs.available": "100Mi" });
        json_patch::merge(
            &mut settings,
            &json!({ "evictionHard": floors, "imageGCHighThresholdPercent": 100, "failCgroupV1": false }),
        );
    }
    json_patch::merge(&mut settings, &Value::Object(kubelet.extra_config.clone()));
    settings
}

/// The kubelet would not start without one of these programs, and it takes a kubelet to install one.
pub fn missing_credential_providers(config: &Config) -> Vec<&str> {
    let providers = config.machine.kubelet.credential_providers.iter().filter_map(|it| it.get("providers")?.as_array());
    let names = providers.flatten().filter_map(|provider| provider["name"].as_str());
    names.filter(|name| !Path::new(credential_provider_folder(config)).join(name).is_file()).collect()
}

/// Those that can run, if any can.
fn credential_providers(config: &Config) -> Option<Value> {
    let mut settings = json!({ "apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig" });
    json_patch::merge(&mut settings, &json!(config.machine.kubelet.credential_providers.as_ref()?));
    let (missing, providers) = (missing_credential_providers(config), settings["providers"].as_array_mut()?);
    providers.retain(|provider| !missing.iter().any(|name| provider["name"] == *name));
    (!providers.is_empty()).then_some(settings)
}

fn asks_for_certificate(kubelet: &corten_config::Kubelet) -> bool {
    let setting = || kubelet.extra_config.get("serverTLSBootstrap") == Some(&Value::Bool(true));
    kubelet.extra_args.get("rotate-server-certificates").map_or_else(setting, |flag| flag == "true")
}

pub fn service(node: &NodeFacts, binary: String) -> anyhow::Result<Service> {
    let (kubelet, cluster) = (&node.config().machine.kubelet, &node.config().cluster);
    let mut folder = ServiceFolder::open(Component::Kubelet.name(), accounts::ROOT)?;
    let user = format!("system:node:{}", node.name);
    let (ca, server) = (ca_file(&mut folder, node)?, server_file(&folder, node, &user, [])?);

    let of_family = |subnet: &ipnet::IpNet| {
        node.addresses_in(&kubelet.node_ip_subnets).find(|address| address.is_ipv4() == subnet.addr().is_ipv4())
    };
    let addresses: Vec<_> = cluster.service_subnets.iter().filter_map(of_family).collect();
    ensure!(
        !addresses.is_empty(),
        "no address of this node fits the service subnets and machine.kubelet.nodeIP.validSubnets"
    );

    let (mut flags, mut settings) = (Flags::default(), settings(node, &ca, &server));
    if asks_for_certificate(kubelet) {
        json_patch::merge(&mut settings, &json!({ "tlsCertFile": null, "tlsPrivateKeyFile": null }));
        // It would go on using one from a CA that has been replaced.
        flags.set("cert-dir", folder.path(&hex::encode(cluster.ca.fingerprint())));
    } else {
        // Before 1.35 it shows a renewed certificate only to callers that give a server name.
        folder.restart_with(&server)?;
    }
    flags
        .set("config", folder.json_but("config.json", settings, "registerWithTaints")?)
        .set("kubeconfig", kubeconfig_file(&mut folder, node, &kubelet_request(&node.name))?)
        .set("hostname-override", &node.name)
        .set_list("node-ip", addresses);
    if kubelet.skip_node_registration {
        flags.set("kubeconfig", "");
    } else if cluster.external_cloud_provider {
        flags.set("cloud-provider", "external");
    }
    if let Some(providers) = credential_providers(node.config()) {
        flags
            .set("image-credential-provider-config", folder.json("credential-providers.json", providers)?)
            .set("image-credential-provider-bin-dir", credential_provider_folder(node.config()));
    }

    let mut program = Program::new(binary, Privileges::Root, 96);
    program.args = flags.with_extra(&kubelet.extra_args);
    program.files_digest = folder.digest();
    let probe = Probe::Http { endpoint: Endpoint { port: HEALTH_PORT, tls: None }, path: "/healthz" };
    // Started before the API server, it would be deep in back-off when that comes up.
    let prefers = (node.is_control_plane() && !kubelet.skip_node_registration).then_some(Component::ApiServer.name());
    let needs = [containers::SERVICE].into_iter().chain(crate::traffic::prism_if_on(node.config())).collect();
    Ok(Service { prefers, needs, ..Service::new(program, probe) })
}
