use std::path::Path;

use corten_config::Config;
use corten_node::{accounts, paths};
use serde_json::json;

use super::{SERVICE, SOCKET, overrides, registries};
use crate::facts::{bundle, ephemeral_is_ready, kubernetes_config};
use crate::host::{HostFiles, KernelStatus, digest_of_files_in};
use crate::kubernetes::environment;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::{Cgroups, Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};
use crate::storage::VolumeStatus;

/// Shims live outside containerd's cgroup, so that restarting containerd stops no pod.
const SHIM_CGROUP: &str = "shims";

fn settings(folder: &mut ServiceFolder, hosts: &str, config: &Config) -> anyhow::Result<String> {
    let (registries, runtime) = (&config.registries, &config.machine.runtime);
    let mut settings = json!({
        "version": 3,
        "grpc": { "address": SOCKET },
        "disabled_plugins": ["io.containerd.internal.v1.opt", "io.containerd.internal.v1.tracing", "io.containerd.tracing.processor.v1.otlp"],
        "plugins": {
            "io.containerd.cri.v1.images": {
                "pinned_images": { "sandbox": bundle()?.pause.name },
                // Otherwise a power cut can leave an image that is recorded as whole and has empty files.
                "image_pull_with_sync_fs": true,
                // The transfer service does not know the credentials below.
                "use_local_image_pull": true,
                "registry": { "config_path": hosts, "configs": registries::credentials(registries) },
            },
            "io.containerd.cri.v1.runtime": {
                "restrict_oom_score_adj": corten_node::in_sandbox(),
                "disable_apparmor": true,
                "cni": { "bin_dirs": ["/opt/cni/bin", paths::CNI_PLUGINS], "use_internal_loopback": true },
                "containerd": {
                    "default_runtime_name": "runc",
                    "runtimes": { "runc": {
                        "runtime_type": "io.containerd.runc.v2",
                        "options": { "BinaryName": "/usr/bin/crun", "ShimCgroup": Cgroups::path(SHIM_CGROUP) },
                    } },
                },
            },
        },
    });
    if let Some(spec) = runtime.base_spec_overrides.as_ref().map(overrides::base_spec) {
        let runc = &mut settings["plugins"]["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"]["runc"];
        runc["base_runtime_spec"] = json!(folder.json("base-spec.json", spec)?);
    }
    runtime.containerd_parts.iter().for_each(|part| overrides::lay_over(&mut settings, &json!(part)));
    Ok(toml::to_string(&settings)?)
}

fn service(config: &Config) -> anyhow::Result<Service> {
    let registries = &config.registries;
    Cgroups::detect().create(SHIM_CGROUP)?;
    let mut folder = ServiceFolder::open(SERVICE, accounts::ROOT)?;
    let mut program = Program::new("/usr/bin/containerd", Privileges::Root, 96);
    let hosts = folder.path("hosts");
    registries::write_hosts(Path::new(&hosts), registries)?;
    let settings = settings(&mut folder, &hosts, config)?;
    program.args = vec![format!("--config={}", folder.file("config.toml", settings)?)];
    program.env = environment(config, &config.machine.host.env);
    // Go reads the system's bundle and then every file in this folder.
    let roots = folder.path("roots");
    std::fs::create_dir_all(&roots)?;
    folder.trusted("roots/trusted.pem", &registries.trusted_roots)?;
    program.env.insert("SSL_CERT_DIR".to_owned(), roots);
    program.files_digest = folder.digest() + &digest_of_files_in(config, ["/etc/ssl"]);
    Ok(Service::new(program, Probe::ContainerRuntime))
}

pub struct ContainerdService;

impl Controller for ContainerdService {
    const NAME: &'static str = "containerd";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<VolumeStatus>().input::<KernelStatus>().input::<HostFiles>();
        wiring.output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(active) = kubernetes_config(pass) else {
            if super::stop::stop_all_pods(pass).await? {
                pass.put(SERVICE, ServiceSpec::Off);
            }
            return Ok(());
        };
        let spec = if !ephemeral_is_ready(pass) {
            ServiceSpec::waiting("EPHEMERAL to be mounted")
        } else if pass.get::<KernelStatus>(KernelStatus::ID).is_none() {
            ServiceSpec::waiting("kernel modules to load")
        } else if !HostFiles::are_written(pass, &active.config) {
            ServiceSpec::waiting("the config's files")
        } else {
            service(&active.config)?.into()
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}
