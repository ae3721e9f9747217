//! The files and folders that the config asks for: `machine.files`, static pods, seccomp profiles and mounted folders.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use corten_config::{Config, File, Object};
use corten_node::paths;
use corten_pki::Secret;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::file_writer;
use crate::facts::ephemeral_is_ready;
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::storage::{BOUND, VolumeStatus};

/// Each record lasts as long as its files do: `/etc` is new at each boot. The name holds the format's version.
const IN_MEMORY: &str = "/run/corten/written-files.json";
const ON_DISK: &str = "/var/lib/corten/written-files.v1.json";
const SECCOMP_PROFILES: &str = "/var/lib/kubelet/seccomp/profiles";

/// The files that were tried.
#[derive(PartialEq, Serialize)]
pub struct HostFiles {
    paths: Vec<String>,
    /// Not shown: a short secret could be guessed from it.
    #[serde(skip)]
    digest: String,
}

impl Resource for HostFiles {
    const DEFINITION: Definition = Definition::new("runtime", "HostFiles.runtime.corten.dev", "HostFile");
}

impl HostFiles {
    const ID: &str = "config";

    /// Whether a service that starts now finds the config's files.
    pub fn are_written(store: &Store, config: &Config) -> bool {
        store.get::<Self>(Self::ID).is_some_and(|files| files.digest == digest_of_files_in(config, ["/"]))
    }
}

/// Changes whenever one of `machine.files` at or beneath these paths does.
pub fn digest_of_files_in<'a>(config: &Config, folders: impl IntoIterator<Item = &'a str> + Clone) -> String {
    let is_within = |path: &str| folders.clone().into_iter().any(|folder| Path::new(path).starts_with(folder));
    let files = config.machine.host.files.iter().filter(|(path, _)| is_within(path));
    let digest = files
        .fold(Sha256::new(), |digest, (path, file)| digest.chain_update(path).chain_update(file_writer::digest(file)));
    hex::encode(digest.finalize())
}

/// The kubelet reads one folder, so the config's pods share it with any others.
pub fn static_pod_folder(config: &Config) -> &'static str {
    if config.machine.kubelet.disable_manifests_directory {
        "/run/corten/static-pods"
    } else {
        "/etc/kubernetes/manifests"
    }
}

pub fn credential_provider_folder(config: &Config) -> &str {
    let chosen = config.machine.kubelet.extra_args.get("image-credential-provider-bin-dir");
    chosen.map_or("/opt/kubelet/credentialproviders", String::as_str)
}

fn wanted_files(config: &Config) -> BTreeMap<String, File> {
    let json = |object: &Object| {
        let mut value = json!(object);
        value.sort_all_objects();
        File { content: Secret::new(value.to_string()), mode: None, appends: false }
    };
    let (runtime, mut files) = (&config.machine.runtime, config.machine.host.files.clone());
    let pods = static_pod_folder(config);
    files.extend(runtime.static_pods.iter().map(|(name, pod)| (format!("{pods}/corten_{name}.json"), json(pod))));
    files.extend(runtime.seccomp_profiles.iter().map(|(name, it)| (format!("{SECCOMP_PROFILES}/{name}"), json(it))));
    files
}

fn is_on_disk(path: &str) -> bool {
    BOUND.iter().chain([&paths::EPHEMERAL]).any(|folder| Path::new(path).starts_with(folder))
}

/// Where a path can be written, which for most of `/etc` is not where it is read.
pub fn writable(path: &str) -> String {
    match path.strip_prefix("/etc/").filter(|_| !is_on_disk(path)) {
        Some(rest) => format!("{}/{rest}", paths::ETC),
        None => path.to_owned(),
    }
}

fn write(config: &Config) -> Result<Vec<(String, anyhow::Error)>> {
    let (on_disk, in_memory): (BTreeMap<_, _>, _) =
        wanted_files(config).into_iter().partition(|(path, _)| is_on_disk(path));
    let in_memory = in_memory.into_iter().map(|(path, file)| (writable(&path), file)).collect();
    let mut failures = file_writer::apply(Path::new(IN_MEMORY), &in_memory)?;
    failures.extend(file_writer::apply(Path::new(ON_DISK), &on_disk)?);
    // The others' sources are made when their service starts.
    let mounts = config.machine.kubelet.extra_mounts.iter().map(|mount| mount.source.as_str());
    for folder in mounts.chain([static_pod_folder(config)]).filter(|folder| !Path::new(folder).exists()) {
        failures.extend(std::fs::create_dir_all(writable(folder)).err().map(|error| (folder.to_owned(), error.into())));
    }
    Ok(failures)
}

pub struct Files;

impl Controller for Files {
    const NAME: &'static str = "files";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<VolumeStatus>().output::<HostFiles>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        // A reset must not be followed by the files that it erased.
        let Some(active) = MachineConfig::active(pass).filter(|_| PowerOperation::current(pass).is_none()) else {
            return Ok(());
        };
        if !ephemeral_is_ready(pass) {
            pass.waiting("EPHEMERAL to be mounted");
            return Ok(());
        }
        let config = &active.config;
        let tried =
            HostFiles { paths: wanted_files(config).into_keys().collect(), digest: digest_of_files_in(config, ["/"]) };
        let written = tokio::task::spawn_blocking({
            let active = active.clone();
            move || write(&active.config)
        });
        let written = written.await;
        // A file that cannot be written holds up no service.
        pass.put(HostFiles::ID, tried);
        for (path, error) in written?? {
            pass.failed(path.replace(paths::ETC, "/etc"), error);
        }
        for name in crate::kubernetes::missing_credential_providers(config) {
            pass.waiting(format!("the credential provider {}/{name}", credential_provider_folder(config)));
        }
        Ok(())
    }
}
