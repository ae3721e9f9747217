//! From checked documents to the model, with every rule that a type alone does not state.
//!
//! A function reads all its keys before it gives up on a missing one, so that one run finds every error.

mod args;
mod cluster;
mod control_plane;
mod files;
mod firewall;
mod host;
mod host_services;
mod install;
mod links;
mod logging;
mod machine;
mod manifests;
mod network;
mod registry;
mod runtime;
mod traffic;
mod unsupported;
mod values;

pub use cluster::parse_endpoint;
pub(crate) use control_plane::default_audit_policy;
pub use manifests::manifest_objects;

use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::document::{self, Document};
use crate::{Config, Diagnostic, Errors, MachineType, Position, Proxies, schema};

#[derive(Clone, Debug)]
pub struct Parsed {
    pub config: Config,
    /// Keys that have no effect, and values that are allowed but unlikely to work.
    pub warnings: Vec<Diagnostic>,
}

/// Reads a whole machine config, in Talos's 1.11 or 1.12 form.
pub fn parse(bytes: &[u8]) -> Result<Parsed, Errors> {
    read(bytes, &Report::default())
}

/// Like [`parse`], for a config that a node has stored. A value that its release did not check yet only warns.
pub fn parse_stored(bytes: &[u8]) -> Result<Parsed, Errors> {
    read(bytes, &Report::of_stored_config())
}

fn read(bytes: &[u8], report: &Report) -> Result<Parsed, Errors> {
    let documents = document::load(bytes, report)?;
    let config = config(&Documents { all: &documents, report });
    report.finish(config).map(|(config, warnings)| Parsed { config, warnings })
}

struct Documents<'a> {
    all: &'a [Document],
    report: &'a Report,
}

impl<'a> Documents<'a> {
    fn of_kind(&self, kind: &'static str) -> impl Iterator<Item = Cursor<'a>> {
        self.all
            .iter()
            .filter(move |document| document.kind.root.name == kind)
            .map(|document| document.cursor(self.report))
    }
}

fn config(documents: &Documents) -> Option<Config> {
    let Some(main) = documents.all.iter().find(|document| document.is_main()) else {
        let message = "there is no v1alpha1 document, with `machine` and `cluster`; is this a patch?".to_owned();
        documents.report.error(Diagnostic { at: Position::default(), path: String::new(), message });
        return None;
    };
    let main = main.cursor(documents.report);
    main.get("version").required();
    let machine_type = machine_type(&main.get("machine.type"));
    for document in documents.all {
        let machine_type = machine_type.unwrap_or(MachineType::ControlPlane);
        schema::warn_of_unused(&document.cursor(documents.report), &document.kind.root, machine_type);
    }
    let cluster = cluster::cluster(&main.get("cluster"));
    let machine = machine::machine(&main.get("machine"), cluster.as_ref(), documents);
    let logging = logging::logging(&main, documents);
    unsupported::check(&main.get("machine"), documents);
    let network = network::network(&main.get("machine"), documents);
    let firewall = firewall::firewall(documents);
    let host_dns = host_services::host_dns(&main.get("machine.features.hostDNS"));
    let time = host_services::time_sync(&main.get("machine.time"), documents);
    let mut registries = registry::registries(&main.get("machine.registries"), documents);
    if let (Some(machine), Some(cluster)) = (&machine, &cluster) {
        registries.proxies = Proxies::of(&machine.host.env, cluster);
    }
    let control_plane = match machine_type? {
        MachineType::ControlPlane => Some(control_plane::control_plane(&main, cluster.as_ref())?),
        MachineType::Worker => {
            control_plane::refuse_keys_on_worker(&main);
            machine::warn_of_restricted_labels(&main.get("machine.nodeLabels"));
            None
        }
    };
    let traffic = traffic::traffic(&main.get("machine"), documents, &network, cluster.as_ref()?, machine_type?);
    let kubernetes_enabled = documents.of_kind("KubernetesConfig").all(|it| it.get("enabled").boolean() != Some(false));
    Some(Config {
        machine: machine?,
        logging,
        network,
        firewall,
        host_dns,
        time,
        registries,
        cluster: cluster?,
        traffic,
        control_plane,
        kubernetes_enabled,
    })
}

fn machine_type(cursor: &Cursor) -> Option<MachineType> {
    match cursor.required().text()? {
        "controlplane" => Some(MachineType::ControlPlane),
        "init" => {
            cursor.warn("`init` is read as `controlplane`: the cluster starts on `osctl bootstrap`, not by itself");
            Some(MachineType::ControlPlane)
        }
        "worker" | "join" => Some(MachineType::Worker),
        _ => None,
    }
}
