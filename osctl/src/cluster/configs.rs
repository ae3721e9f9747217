//! The configs of a local cluster, which are files in its folder.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use corten_config::osconfig::OsConfig;
use corten_config::{Config, GenerateOptions, MachineType, Patch, SecretsBundle};
use corten_provision::{Cluster, ProvisionerKind, Role};
use serde_json::{Value, json};

use crate::connection::Credentials;
use crate::files;

const KUBERNETES_PORT: u16 = 6443;

pub fn osconfig_path(cluster: &Cluster) -> PathBuf {
    cluster.folder.join("osconfig")
}

pub fn kubeconfig_path(cluster: &Cluster) -> PathBuf {
    cluster.folder.join("kubeconfig")
}

pub fn machine_config_path(cluster: &Cluster, role: Role) -> PathBuf {
    cluster.folder.join(format!("{role}.yaml"))
}

fn write(path: PathBuf, text: String) -> Result<()> {
    files::edit_private(&path, |_| Ok(text))
}

/// `None` for an image that came without its manifest.
fn bundled_kubernetes(images: &Path) -> Result<Option<String>> {
    let path = images.join("corten-vm.manifest.json");
    if !path.exists() {
        return Ok(None);
    }
    let read = || anyhow::Ok(serde_json::from_str::<Value>(&files::read_text(&path)?)?);
    let manifest = read().with_context(|| format!("reading {}", path.display()))?;
    Ok(manifest["bundle"]["kubernetes"].as_str().map(str::to_owned))
}

/// Writes a machine config for each role that a node has, and then the osconfig.
pub fn generate(cluster: &Cluster, images: &Path, patches: &[Patch], has_vip: bool) -> Result<()> {
    let record = &cluster.record;
    let (first, now) = (record.nodes.first().context("the cluster has no node")?, SystemTime::now());
    let secrets = SecretsBundle::generate(now)?;
    let host = if has_vip { record.virtual_ip() } else { first.cluster_address };
    let endpoint = format!("https://{host}:{KUBERNETES_PORT}").parse()?;
    let mut options = GenerateOptions { offline: true, ..GenerateOptions::new(record.name.as_str(), endpoint) };
    options.kubernetes_version = bundled_kubernetes(images)?.unwrap_or(options.kubernetes_version);
    let has = |role| record.nodes.iter().any(|node| node.role == role);

    for (role, machine_type) in [(Role::ControlPlane, MachineType::ControlPlane), (Role::Worker, MachineType::Worker)] {
        if !has(role) {
            continue;
        }
        let mut local = json!({ "machine": {} });
        if !has(Role::Worker) {
            local["cluster"] = json!({ "allowSchedulingOnControlPlanes": true });
        }
        let mut generated = corten_config::generate(&options, &secrets, machine_type);
        if has_vip && role == Role::ControlPlane {
            generated += &format!("---\napiVersion: v1alpha1\nkind: Layer2VIPConfig\nname: {host}\nlink: eth0\n");
        }
        let build = || {
            let mut text = corten_config::patch(generated.as_bytes(), &[&[as_patch(&local)?], patches].concat())?;
            // Last, because a list in a patch would be added to this one and not replace it.
            if parse(&text)?.network.nameservers.is_empty() {
                let resolver = json!({ "machine": { "network": { "nameservers": [record.name_server()] } } });
                text = corten_config::patch(text.as_bytes(), &[as_patch(&resolver)?])?;
            }
            let time = parse(&text)?.time;
            if !time.disabled && time.sources.is_empty() {
                let off = json!({ "machine": { "time": { "disabled": true } } });
                text = corten_config::patch(text.as_bytes(), &[as_patch(&off)?])?;
            }
            anyhow::Ok(text)
        };
        let text = build().with_context(|| format!("the patches make an invalid {role} config"))?;
        write(machine_config_path(cluster, role), text)?;
    }

    let mut osconfig = OsConfig::admin(record.name.as_str(), &secrets, vec![first.address.to_string()], now)?;
    osconfig.contexts.values_mut().for_each(|context| context.nodes = vec![first.cluster_address.to_string()]);
    write(osconfig_path(cluster), osconfig.to_yaml())
}

fn as_patch(value: &Value) -> Result<Patch> {
    Ok(Patch::parse(value.to_string().as_bytes())?)
}

fn parse(text: &str) -> Result<Config> {
    Ok(corten_config::parse(text.as_bytes())?.config)
}

pub fn runs_kubernetes(cluster: &Cluster) -> Result<bool> {
    Ok(parse(&files::read_text(&machine_config_path(cluster, Role::ControlPlane))?)?.kubernetes_enabled)
}

pub fn credentials(cluster: &Cluster) -> Result<Credentials> {
    let osconfig = OsConfig::parse(files::read_text(&osconfig_path(cluster))?.as_bytes())?;
    let context = osconfig.contexts.get(&osconfig.context).context("the cluster's osconfig has no current context")?;
    Credentials::mutual(&context.cas, context.identity.as_ref().context("the cluster's osconfig has no certificate")?)
}

/// The node's kubeconfig names the cluster's endpoint, which the host cannot always reach.
pub fn save_kubeconfig(cluster: &Cluster, fetched: &str, address: std::net::Ipv4Addr) -> Result<()> {
    let mut kubeconfig: Value = serde_saphyr::from_str(fetched).ok().context("the node's kubeconfig is not YAML")?;
    let server = kubeconfig.pointer_mut("/clusters/0/cluster/server").context("the node's kubeconfig has no server")?;
    let at = |address| Value::from(format!("https://{address}:{KUBERNETES_PORT}"));
    // Only a sandbox's network has the host in it.
    if cluster.record.provisioner != ProvisionerKind::Sandbox || *server != at(cluster.record.virtual_ip()) {
        *server = at(address);
    }
    write(kubeconfig_path(cluster), serde_saphyr::to_string(&kubeconfig)?)
}
