//! Identities at the Kubernetes API.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use corten_config::{Cluster, Config};
use corten_node::accounts;
use corten_pki::{Certificate, LeafRequest, Usage};
use serde_json::{Value, json};

use crate::cluster::Member;
use crate::facts::NodeFacts;
use crate::http::{ClientFiles, Endpoint};
use crate::services::{LEAF_LIFETIME, ServiceFolder, read_identity};

const ADMINS: &str = "system:masters";

fn trusted_cas(cluster: &Cluster) -> impl Iterator<Item = &Certificate> {
    [&cluster.ca].into_iter().chain(&cluster.accepted_cas)
}

/// Without the slash that a URL prints after its host, which would change the issuer of tokens.
pub fn endpoint_text(cluster: &Cluster) -> &str {
    cluster.endpoint.as_str().trim_end_matches('/')
}

pub fn ca_file(folder: &mut ServiceFolder, node: &NodeFacts) -> anyhow::Result<String> {
    folder.trusted("ca.crt", trusted_cas(&node.config().cluster))
}

pub fn client_request(user: impl Into<String>) -> LeafRequest {
    LeafRequest::new(user, Usage::Client, LEAF_LIFETIME)
}

pub fn kubelet_request(node_name: &str) -> LeafRequest {
    client_request(format!("system:node:{node_name}")).organization("system:nodes")
}

pub fn proxy_request() -> LeafRequest {
    client_request("system:kube-proxy")
}

/// A control plane issues the certificate, and a worker has been given it.
fn identity_file(
    folder: &ServiceFolder,
    file: &str,
    node: &NodeFacts,
    request: &LeafRequest,
) -> anyhow::Result<String> {
    match &node.config().control_plane {
        Some(control_plane) => folder.identity(file, &control_plane.kubernetes_ca, request),
        None => {
            let issued = node.issued.find(request);
            folder.issued(file, issued.with_context(|| format!("a worker cannot act as {}", request.common_name))?)
        }
    }
}

/// A certificate from the Kubernetes CA for this node's names, and for `more`.
pub fn server_file(
    folder: &ServiceFolder,
    node: &NodeFacts,
    name: &str,
    more: impl IntoIterator<Item = corten_pki::San>,
) -> anyhow::Result<String> {
    let request = LeafRequest::new(name, Usage::Server, LEAF_LIFETIME).sans(node.own_names.clone()).sans(more);
    identity_file(folder, "server.pem", node, &request)
}

/// The file at `path` with the issuing CA as older CAs signed it, for pods that know only one of those.
pub fn chain_file(folder: &ServiceFolder, node: &NodeFacts, path: &str) -> anyhow::Result<String> {
    let cluster = &node.config().cluster;
    let bridges = cluster.accepted_cas.iter().filter(|ca| ca.has_key_of(&cluster.ca) && **ca != cluster.ca);
    folder.chain("server.chain", &read_identity(path)?, bridges)
}

fn client_files(folder: &mut ServiceFolder, node: &NodeFacts, request: &LeafRequest) -> anyhow::Result<ClientFiles> {
    let identity = identity_file(folder, "client.pem", node, request)?;
    Ok(ClientFiles { trusted: ca_file(folder, node)?, identity })
}

/// Where a client finds the Kubernetes API.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Server {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Server {
    pub fn on_loopback(port: u16) -> Self {
        Self { host: "127.0.0.1".to_owned(), port }
    }

    pub fn at_endpoint(cluster: &Cluster) -> Self {
        let host = cluster.endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Self { host, port: cluster.endpoint.port().unwrap_or(443) }
    }

    /// A control plane's, at each of its addresses.
    pub fn of_member(member: &Member) -> impl Iterator<Item = Self> {
        let at = |address: &std::net::IpAddr| Some(Self { host: address.to_string(), port: member.api_server_port? });
        member.addresses.iter().filter_map(at)
    }

    pub fn url(&self) -> String {
        let Self { host, port } = self;
        if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
    }
}

fn local_server(node: &NodeFacts) -> Server {
    Server::on_loopback(node.config().cluster.local_api_server_port)
}

/// The server that the kubelet, kube-proxy and a worker's machined call.
pub fn node_server(node: &NodeFacts) -> Server {
    match node.config().traffic.kube_prism_port {
        Some(port) => Server::on_loopback(port),
        None if node.is_control_plane() => local_server(node),
        None => Server::at_endpoint(&node.config().cluster),
    }
}

fn kubeconfig(name: &str, user_name: &str, cluster: Value, user: Value) -> Value {
    let context = format!("{user_name}@{name}");
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": name, "cluster": cluster }],
        "users": [{ "name": context, "user": user }],
        "contexts": [{ "name": context, "context": { "cluster": name, "namespace": "default", "user": context } }],
        "current-context": context,
    })
}

fn kubeconfig_for(
    server: &Server,
    folder: &mut ServiceFolder,
    node: &NodeFacts,
    request: &LeafRequest,
) -> anyhow::Result<String> {
    let files = client_files(folder, node, request)?;
    let cluster = json!({ "server": server.url(), "certificate-authority": files.trusted });
    let user = json!({ "client-certificate": files.identity, "client-key": files.identity });
    folder.file("kubeconfig", kubeconfig("local", &request.common_name, cluster, user).to_string())
}

/// Writes the kubeconfig of a component that every node runs.
pub fn kubeconfig_file(folder: &mut ServiceFolder, node: &NodeFacts, request: &LeafRequest) -> anyhow::Result<String> {
    kubeconfig_for(&node_server(node), folder, node, request)
}

/// Writes a kubeconfig that names the API server of its own node.
pub fn local_kubeconfig_file(
    folder: &mut ServiceFolder,
    node: &NodeFacts,
    request: &LeafRequest,
) -> anyhow::Result<String> {
    kubeconfig_for(&local_server(node), folder, node, request)
}

/// Who machined is: an admin on a control plane, and its kubelet on a worker.
pub fn own_files(node: &NodeFacts) -> anyhow::Result<ClientFiles> {
    let request = match node.is_control_plane() {
        true => client_request(format!("corten:machined:{}", node.name)).organization(ADMINS),
        false => kubelet_request(&node.name),
    };
    client_files(&mut ServiceFolder::open("machined", accounts::ROOT)?, node, &request)
}

/// An identity that may list and watch Nodes, Services and EndpointSlices, which a kubelet may not.
pub fn observer_files(node: &NodeFacts) -> anyhow::Result<ClientFiles> {
    match node.is_control_plane() {
        true => own_files(node),
        false => client_files(&mut ServiceFolder::open("machined-observer", accounts::ROOT)?, node, &proxy_request()),
    }
}

/// For asking API servers whether they are ready: the weakest identity that every node has.
pub fn readiness_files(folder: &mut ServiceFolder, node: &NodeFacts) -> anyhow::Result<ClientFiles> {
    client_files(folder, node, &proxy_request())
}

/// The server that machined calls.
pub fn own_server(node: &NodeFacts) -> Server {
    if node.is_control_plane() { local_server(node) } else { node_server(node) }
}

/// The local API server, as machined calls it.
pub fn own_endpoint(node: &NodeFacts) -> anyhow::Result<Endpoint> {
    Ok(Endpoint { port: local_server(node).port, tls: Some(own_files(node)?) })
}

/// Whom a kubeconfig is for.
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    pub lifetime: Duration,
}

impl User {
    pub fn admin(lifetime: Duration) -> Self {
        Self { name: "admin".to_owned(), groups: vec![ADMINS.to_owned()], lifetime }
    }
}

const NO_CA_KEY: &str = "only a control plane can issue a kubeconfig";

pub fn admin_kubeconfig(config: &Config) -> anyhow::Result<String> {
    user_kubeconfig(config, &User::admin(config.control_plane.as_ref().context(NO_CA_KEY)?.admin_kubeconfig_lifetime))
}

/// With a new key each time.
pub fn user_kubeconfig(config: &Config, user: &User) -> anyhow::Result<String> {
    let mut request = LeafRequest::new(&user.name, Usage::Client, user.lifetime);
    request.organizations.clone_from(&user.groups);
    let identity =
        config.control_plane.as_ref().context(NO_CA_KEY)?.kubernetes_ca.issue(&request, SystemTime::now())?;
    let cas: String = trusted_cas(&config.cluster).map(Certificate::pem).collect();
    let cluster =
        json!({ "server": endpoint_text(&config.cluster), "certificate-authority-data": BASE64_STANDARD.encode(cas) });
    let user = json!({
        "client-certificate-data": BASE64_STANDARD.encode(identity.certificate.pem()),
        "client-key-data": BASE64_STANDARD.encode(identity.key.pem()),
    });
    crate::yaml::to_string(&kubeconfig(&config.cluster.name, &request.common_name, cluster, user))
}
