//! The certificates that this node holds, and whether they are yet those that its config asks for.

use std::path::PathBuf;

use corten_config::Config;
use corten_pki::{Certificate, CertificateAuthority};

use crate::containers::Component;
use crate::lifecycle::served_api_identity;
use crate::runtime::Store;
use crate::services::{SERVICE_FOLDERS, ServiceSpec, ServiceStatus, read_identity};

const TRUSTED_FILE: &str = "ca.crt";

fn files(folder: impl Into<PathBuf>) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder.into()).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn leaves(folder: PathBuf) -> impl Iterator<Item = (String, Certificate)> {
    files(folder).filter_map(|path| {
        let path = path.to_str()?;
        let name = path.strip_prefix(SERVICE_FOLDERS)?.strip_suffix(".pem")?.trim_start_matches('/');
        Some((name.to_owned(), read_identity(path).ok()?.certificate))
    })
}

fn other_authorities(config: &Config) -> impl Iterator<Item = (&'static str, &CertificateAuthority)> {
    let planes = config.control_plane.iter();
    planes.flat_map(|plane| [("cluster.aggregatorCA", &plane.aggregator_ca), ("cluster.etcd.ca", &plane.etcd.ca)])
}

/// Each with a name: a CA's key in the config, or a service and its file.
pub fn list(config: &Config) -> Vec<(String, Certificate)> {
    let mut cas = vec![("machine.ca", &config.machine.ca), ("cluster.ca", &config.cluster.ca)];
    cas.extend(config.machine.accepted_cas.iter().map(|ca| ("machine.acceptedCAs", ca)));
    cas.extend(config.cluster.accepted_cas.iter().map(|ca| ("cluster.acceptedCAs", ca)));
    cas.extend(other_authorities(config).map(|(key, ca)| (key, ca.certificate())));
    let api = served_api_identity().and_then(|file| Certificate::from_pem(file.certificate).ok());
    let mut leaves: Vec<_> = files(SERVICE_FOLDERS).flat_map(leaves).collect();
    leaves.extend(api.map(|certificate| ("apid/server".to_owned(), certificate)));
    leaves.sort_by(|a, b| a.0.cmp(&b.0));
    cas.into_iter().map(|(key, ca)| (key.to_owned(), ca.clone())).chain(leaves).collect()
}

fn are_the_same(found: &[Certificate], issuer: &Certificate, accepted: &[Certificate]) -> bool {
    found.iter().eq([issuer].into_iter().chain(accepted))
}

pub fn api_pending(config: &Config) -> Option<&'static str> {
    let (machine, file) = (&config.machine, served_api_identity());
    let cas = file.as_ref().and_then(|file| Certificate::all_from_pem(file.client_cas.as_ref()?.concat()).ok());
    // A worker's first is one of its own.
    let cas: Vec<_> = cas.into_iter().flatten().skip(config.control_plane.is_none().into()).collect();
    if !are_the_same(&cas, &machine.ca, &machine.accepted_cas) {
        return Some("apid to trust the config's CAs");
    }
    let certificate = file.and_then(|file| Certificate::from_pem(file.certificate).ok());
    certificate.is_none_or(|it| !it.is_signed_by(&machine.ca)).then_some("a certificate for apid")
}

pub fn kubernetes_pending(store: &Store, config: &Config) -> Vec<String> {
    let cluster = &config.cluster;
    let issuers: Vec<_> = other_authorities(config).map(|(_, ca)| ca.certificate()).chain([&cluster.ca]).collect();
    let pending = |component: Component| {
        let name = component.name();
        // One that has never run, as before the bootstrap, will start on whatever is current then.
        let status = store.get::<ServiceStatus>(name).filter(|status| !status.program.is_empty())?;
        let folder = PathBuf::from(SERVICE_FOLDERS).join(name);
        let trusted = std::fs::read(folder.join(TRUSTED_FILE)).ok().and_then(|pem| Certificate::all_from_pem(pem).ok());
        if !are_the_same(&trusted.unwrap_or_default(), &cluster.ca, &cluster.accepted_cas) {
            return Some(format!("{name} to trust the config's CAs"));
        }
        if let Some((file, _)) = leaves(folder).find(|(_, leaf)| !issuers.iter().any(|ca| leaf.is_signed_by(ca))) {
            return Some(format!("a new certificate for {file}"));
        }
        match store.get::<ServiceSpec>(name).as_deref() {
            Some(ServiceSpec::Running(service)) if service.program.fingerprint() == status.program => {
                (!status.healthy).then(|| format!("{name} to be healthy: {}", status.reason()))
            }
            _ => Some(format!("{name} to restart")),
        }
    };
    let running = Component::ALL.into_iter().filter(|it| config.kubernetes_enabled && it.is_enabled(config));
    running.filter_map(pending).collect()
}
