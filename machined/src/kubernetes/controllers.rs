//! The components that only act on what the API server tells them.

use corten_node::accounts::{self, Account};
use serde_json::json;

use super::credentials::{
    ca_file, client_request, kubeconfig_file, local_kubeconfig_file, own_endpoint, proxy_request, server_file,
};
use crate::containers::Component;
use crate::facts::{ControlPlaneFacts, NodeFacts};
use crate::http::Endpoint;
use crate::services::{Flags, Privileges, Probe, Program, Service, ServiceFolder};

pub const CONTROLLER_MANAGER_PORT: u16 = 10257;
pub const SCHEDULER_PORT: u16 = 10259;
const PROXY_HEALTH_PORT: u16 = 10256;

/// What the controller manager and the scheduler share. `own_flags` adds the rest.
fn controller(
    node: &NodeFacts,
    binary: String,
    settings: &corten_config::Component,
    account: Account,
    port: u16,
    own_flags: impl FnOnce(&mut Flags, &mut ServiceFolder) -> anyhow::Result<()>,
) -> anyhow::Result<Service> {
    let mut folder = ServiceFolder::open(account.name, account)?;
    let kubeconfig = local_kubeconfig_file(&mut folder, node, &client_request(format!("system:{}", account.name)))?;
    let server = server_file(&folder, node, account.name, [])?;
    let mut flags = Flags::default();
    flags
        .set("kubeconfig", &kubeconfig)
        .set("authentication-kubeconfig", &kubeconfig)
        .set("authorization-kubeconfig", &kubeconfig)
        // For monitoring, which must bring a token. To Go this address means both families.
        .set("bind-address", "0.0.0.0")
        .set("tls-cert-file", &server)
        .set("tls-private-key-file", &server)
        .set("tls-min-version", "VersionTLS13")
        // On a lone control plane an election would only make these wait after a boot, and exit whenever a busy
        // node renews their lease late. No second member is promoted until they have restarted with one.
        .set("leader-elect", crate::etcd::Membership::load()?.is_none_or(|membership| membership.elects))
        .set("profiling", false);
    own_flags(&mut flags, &mut folder)?;

    let mut program = Program::new(binary, Privileges::of(account, &[]), 64);
    program.args = flags.with_extra(&settings.extra_args);
    program.files_digest = folder.digest();
    let probe = Probe::Http { endpoint: Endpoint { port, ..own_endpoint(node)? }, path: "/healthz" };
    Ok(Service::new(program, probe).needs(Component::ApiServer.name()))
}

pub fn controller_manager(node: &ControlPlaneFacts, binary: String) -> anyhow::Result<Service> {
    let (cluster, control_plane) = (&node.config().cluster, &node.control_plane);
    let settings = &control_plane.controller_manager;
    controller(node, binary, settings, accounts::CONTROLLER_MANAGER, CONTROLLER_MANAGER_PORT, |flags, folder| {
        let ca = &control_plane.kubernetes_ca;
        flags
            .set("use-service-account-credentials", true)
            .set(
                "service-account-private-key-file",
                folder.file("service-account.key", control_plane.service_account_key.pem())?,
            )
            .set("root-ca-file", ca_file(folder, node)?)
            .set("cluster-signing-cert-file", folder.trusted("signing-ca.crt", [ca.certificate()])?)
            .set("cluster-signing-key-file", folder.file("signing-ca.key", ca.key().pem())?)
            .set("controllers", "*,tokencleaner")
            .set("allocate-node-cidrs", true)
            .set_list("cluster-cidr", &cluster.pod_subnets)
            .set_list("service-cluster-ip-range", &cluster.service_subnets)
            .set("flex-volume-plugin-dir", folder.path("volume-plugins"))
            // At the default of 20 a second, making each controller's account delays the first pod.
            .set("kube-api-qps", 100)
            .set("kube-api-burst", 200);
        if cluster.external_cloud_provider {
            flags.set("cloud-provider", "external");
        }
        Ok(())
    })
}

pub fn scheduler(node: &ControlPlaneFacts, binary: String) -> anyhow::Result<Service> {
    controller(node, binary, &node.control_plane.scheduler, accounts::SCHEDULER, SCHEDULER_PORT, |flags, folder| {
        flags.set("authentication-tolerate-lookup-failure", false);
        if let Some(own) = &node.control_plane.scheduler_config {
            // Beside a file of settings, the scheduler passes over the flags for these two.
            let mut settings = json!({
                "apiVersion": "kubescheduler.config.k8s.io/v1",
                "kind": "KubeSchedulerConfiguration",
                "clientConnection": { "kubeconfig": folder.path("kubeconfig") },
                "enableProfiling": false,
            });
            json_patch::merge(&mut settings, &json!(own));
            flags.set("config", folder.json("config.json", settings)?);
        }
        Ok(())
    })
}

pub fn proxy(node: &NodeFacts, binary: String) -> anyhow::Result<Service> {
    let cluster = &node.config().cluster;
    let mut folder = ServiceFolder::open(Component::Proxy.name(), accounts::KUBE_PROXY)?;
    let mut flags = Flags::default();
    flags
        .set("kubeconfig", kubeconfig_file(&mut folder, node, &proxy_request())?)
        .set("hostname-override", &node.name)
        .set("proxy-mode", "nftables")
        .set_list("cluster-cidr", &cluster.pod_subnets)
        // Sizing the table takes root, so machined does it.
        .set("conntrack-max-per-core", 0);

    let capabilities = [caps::Capability::CAP_NET_ADMIN];
    let mut program = Program::new(binary, Privileges::of(accounts::KUBE_PROXY, &capabilities), 32);
    program.args = flags.with_extra(&cluster.proxy.extra_args);
    program.files_digest = folder.digest();
    let probe = Probe::Http { endpoint: Endpoint { port: PROXY_HEALTH_PORT, tls: None }, path: "/livez" };
    let api_server = node.is_control_plane().then_some(Component::ApiServer.name());
    let needs = api_server.into_iter().chain(crate::traffic::prism_if_on(node.config())).collect();
    Ok(Service { needs, ..Service::new(program, probe) })
}
