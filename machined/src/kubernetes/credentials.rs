//! Identities at the Kubernetes API.

use std::time::SystemTime;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use corten_config::{Cluster, Config};
use corten_node::accounts;
use corten_pki::{Certificate, LeafRequest, Usage};
use serde_json::{Value, json};

use crate::facts::NodeFacts;
use crate::http::{ClientFiles, Endpoint};
use crate::services::{LEAF_LIFETIME, ServiceFolder};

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

/// A certificate from the Kubernetes CA for this node's names, and for `more`.
pub fn server_file(
    folder: &ServiceFolder,
    node: &NodeFacts,
    name: &str,
    more: impl IntoIterator<Item = corten_pki::San>,
) -> anyhow::Result<String> {
    let request = LeafRequest::new(name, Usage::Server, LEAF_LIFETIME).sans(node.own_names.clone()).sans(more);
    folder.identity("server.pem", &node.control_plane.kubernetes_ca, &request)
}

fn client_files(folder: &mut ServiceFolder, node: &NodeFacts, request: &LeafRequest) -> anyhow::Result<ClientFiles> {
    let identity = folder.identity("client.pem", &node.control_plane.kubernetes_ca, request)?;
    Ok(ClientFiles { trusted: ca_file(folder, node)?, identity })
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

/// Writes a component's kubeconfig, which names the API server of its own node.
pub fn kubeconfig_file(folder: &mut ServiceFolder, node: &NodeFacts, request: &LeafRequest) -> anyhow::Result<String> {
    let files = client_files(folder, node, request)?;
    let server = format!("https://127.0.0.1:{}", node.config().cluster.local_api_server_port);
    let cluster = json!({ "server": server, "certificate-authority": files.trusted });
    let user = json!({ "client-certificate": files.identity, "client-key": files.identity });
    folder.file("kubeconfig", kubeconfig("local", &request.common_name, cluster, user).to_string())
}

/// The local API server, as machined calls it.
pub fn own_endpoint(node: &NodeFacts) -> anyhow::Result<Endpoint> {
    let request = client_request(format!("corten:machined:{}", node.name)).organization(ADMINS);
    let files = client_files(&mut ServiceFolder::open("machined", accounts::ROOT)?, node, &request)?;
    Ok(Endpoint { port: node.config().cluster.local_api_server_port, tls: Some(files) })
}

/// With a new key each time.
pub fn admin_kubeconfig(config: &Config) -> anyhow::Result<String> {
    let control_plane = config.control_plane.as_ref().context("only a control plane can issue a kubeconfig")?;
    let request =
        LeafRequest::new("admin", Usage::Client, control_plane.admin_kubeconfig_lifetime).organization(ADMINS);
    let identity = control_plane.kubernetes_ca.issue(&request, SystemTime::now())?;
    let cas: String = trusted_cas(&config.cluster).map(Certificate::pem).collect();
    let cluster =
        json!({ "server": endpoint_text(&config.cluster), "certificate-authority-data": BASE64_STANDARD.encode(cas) });
    let user = json!({
        "client-certificate-data": BASE64_STANDARD.encode(identity.certificate.pem()),
        "client-key-data": BASE64_STANDARD.encode(identity.key.pem()),
    });
    crate::yaml::to_string(&kubeconfig(&config.cluster.name, "admin", cluster, user))
}
