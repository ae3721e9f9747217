use std::time::Duration;

use anyhow::Context;
use corten_config::{ControlPlane, SubnetFilter};
use corten_node::accounts;
use corten_pki::San;
use serde_json::{Value, json};

use super::credentials::{ca_file, chain_file, client_request, endpoint_text, own_endpoint, server_file};
use crate::containers::Component;
use crate::etcd;
use crate::facts::ControlPlaneFacts;
use crate::services::{Flags, Privileges, Probe, Program, Service, ServiceFolder, private_folder};

/// Who the API server is to a kubelet. A binding gives it the right to logs and `exec`.
pub const KUBELET_CLIENT: &str = "apiserver-kubelet-client";
const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
const AUDIT_FOLDER: &str = "/var/log/audit/kube";
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

fn admission(control_plane: &ControlPlane) -> Value {
    let plugins = control_plane.api_server.admission_control.iter();
    let plugins: Vec<_> =
        plugins.map(|plugin| json!({ "name": plugin.name, "configuration": plugin.configuration })).collect();
    json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins })
}

fn names(node: &ControlPlaneFacts) -> Vec<San> {
    let cluster = &node.config().cluster;
    let service = format!("kubernetes.default.svc.{}", cluster.dns_domain);
    let endpoint = cluster.endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let names = ["kubernetes", "kubernetes.default", "kubernetes.default.svc", &service, endpoint];
    let virtual_ips = node.config().traffic.virtual_ips.iter().map(|it| it.address);
    let addresses = cluster.api_service_addresses().into_iter().chain(virtual_ips).map(San::from);
    let configured = node.control_plane.api_server.cert_sans.iter().cloned();
    names.iter().filter_map(|name| name.parse().ok()).chain(addresses).chain(configured).collect()
}

/// Where pods find this API server.
pub fn advertised_address(node: &ControlPlaneFacts) -> anyhow::Result<std::net::IpAddr> {
    let configured = node.control_plane.api_server.extra_args.get("advertise-address");
    // The `kubernetes` Service has the family of the first service range.
    let is_ipv4 = node.config().cluster.service_subnets.first().is_some_and(|subnet| subnet.addr().is_ipv4());
    let best_in = |filter: &SubnetFilter| node.addresses_in(filter).find(|address| address.is_ipv4() == is_ipv4);
    let address = configured.and_then(|text| text.parse().ok().filter(|ip: &std::net::IpAddr| !ip.is_unspecified()));
    let address = address.or_else(|| best_in(&node.config().machine.kubelet.node_ip_subnets));
    address
        .or_else(|| best_in(&SubnetFilter::default()))
        .context("the node has no address of the first service subnet's family")
}

/// Without the readiness checks that every node makes every few seconds.
fn audit_policy(control_plane: &ControlPlane) -> Value {
    let mut policy = json!(control_plane.api_server.audit_policy);
    if let Some(rules) = policy["rules"].as_array_mut() {
        rules.insert(0, json!({ "level": "None", "users": ["system:kube-proxy"], "nonResourceURLs": ["/readyz"] }));
    }
    policy
}

pub fn service(node: &ControlPlaneFacts, binary: String) -> anyhow::Result<Service> {
    let (cluster, control_plane) = (&node.config().cluster, &node.control_plane);
    let name = Component::ApiServer.name();
    let mut folder = ServiceFolder::open(name, accounts::API_SERVER)?;
    private_folder(AUDIT_FOLDER, accounts::API_SERVER)?;

    let ca = ca_file(&mut folder, node)?;
    let server = chain_file(&folder, node, &server_file(&folder, node, name, names(node))?)?;
    let to_etcd = etcd::client_files(&mut folder, &control_plane.etcd, name)?;
    let to_kubelet =
        folder.identity("kubelet-client.pem", &control_plane.kubernetes_ca, &client_request(KUBELET_CLIENT))?;
    let front_proxy =
        folder.identity("front-proxy.pem", &control_plane.aggregator_ca, &client_request(FRONT_PROXY_CLIENT))?;

    let mut flags = Flags::default();
    flags
        .set("advertise-address", advertised_address(node)?)
        // machined writes the endpoints, and takes a dead server out of them sooner.
        .set("endpoint-reconciler-type", "none")
        .set("secure-port", cluster.local_api_server_port)
        .set_list("service-cluster-ip-range", &cluster.service_subnets)
        .set("tls-cert-file", &server)
        .set("tls-private-key-file", &server)
        .set("tls-min-version", "VersionTLS12")
        .set("profiling", false)
        .set("anonymous-auth", false)
        .set("client-ca-file", &ca)
        .set("allow-privileged", true)
        .set("enable-admission-plugins", "NodeRestriction")
        .set("admission-control-config-file", folder.json("admission.json", admission(control_plane))?)
        .set("audit-policy-file", folder.json("audit.json", audit_policy(control_plane))?)
        .set("audit-log-path", format!("{AUDIT_FOLDER}/{name}.log"))
        .set("audit-log-maxage", 30)
        .set("audit-log-maxbackup", 10)
        .set("audit-log-maxsize", 100)
        .set("etcd-servers", format!("https://127.0.0.1:{}", etcd::CLIENT_PORT))
        .set("etcd-cafile", to_etcd.trusted)
        .set("etcd-certfile", &to_etcd.identity)
        .set("etcd-keyfile", &to_etcd.identity)
        .set("kubelet-certificate-authority", &ca)
        .set("kubelet-client-certificate", &to_kubelet)
        .set("kubelet-client-key", &to_kubelet)
        .set("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname")
        .set("proxy-client-cert-file", &front_proxy)
        .set("proxy-client-key-file", &front_proxy)
        .set(
            "requestheader-client-ca-file",
            folder.trusted("aggregator-ca.crt", [control_plane.aggregator_ca.certificate()])?,
        )
        .set("requestheader-allowed-names", FRONT_PROXY_CLIENT)
        .set("requestheader-extra-headers-prefix", "X-Remote-Extra-")
        .set("requestheader-group-headers", "X-Remote-Group")
        .set("requestheader-username-headers", "X-Remote-User")
        .set("service-account-issuer", endpoint_text(cluster))
        .set("api-audiences", endpoint_text(cluster))
        .set(
            "service-account-key-file",
            folder.file("service-account.pub", control_plane.service_account_key.public_key_pem())?,
        )
        .set(
            "service-account-signing-key-file",
            folder.file("service-account.key", control_plane.service_account_key.pem())?,
        )
        // Open watches would otherwise hold a stop until it is killed.
        .set("shutdown-watch-termination-grace-period", "2s")
        .set("shutdown-send-retry-after", true);
    let authorizers = &control_plane.api_server.authorizers;
    if !authorizers.is_empty() {
        let (version, kind) = ("apiserver.config.k8s.io/v1", "AuthorizationConfiguration");
        let settings = json!({ "apiVersion": version, "kind": kind, "authorizers": authorizers });
        flags.set("authorization-config", folder.json("authorization.json", settings)?);
    } else if !control_plane.api_server.extra_args.contains_key("authorization-config") {
        flags.set("authorization-mode", "Node,RBAC");
    }
    crate::encryption::set_flags(&mut flags, &folder, control_plane);

    let low_port = [caps::Capability::CAP_NET_BIND_SERVICE];
    let capabilities = if cluster.local_api_server_port < 1024 { &low_port[..] } else { &[] };
    let mut program = Program::new(binary, Privileges::of(accounts::API_SERVER, capabilities), 384);
    program.args = flags.with_extra(&control_plane.api_server.extra_args);
    program.files_digest = folder.digest();
    let probe = Probe::Http { endpoint: own_endpoint(node)?, path: "/readyz" };
    Ok(Service { stop_timeout: STOP_TIMEOUT, ..Service::new(program, probe).needs(etcd::SERVICE) })
}
