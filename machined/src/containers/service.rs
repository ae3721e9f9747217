use std::path::Path;

use corten_config::Registries;
use corten_node::{accounts, paths};
use serde_json::json;

use super::{SERVICE, SOCKET, registries};
use crate::facts::{bundle, ephemeral_is_ready, kubernetes_config};
use crate::kernel::KernelStatus;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::{Cgroups, Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};
use crate::storage::VolumeStatus;

/// Shims live outside containerd's cgroup, so that restarting containerd stops no pod.
const SHIM_CGROUP: &str = "shims";

fn settings(hosts: &str, registries: &Registries) -> anyhow::Result<String> {
    let settings = json!({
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
    Ok(toml::to_string(&settings)?)
}

fn service(registries: &Registries) -> anyhow::Result<Service> {
    Cgroups::detect().create(SHIM_CGROUP)?;
    let mut folder = ServiceFolder::open(SERVICE, accounts::ROOT)?;
    let mut program = Program::new("/usr/bin/containerd", Privileges::Root, 96);
    let hosts = folder.path("hosts");
    registries::write_hosts(Path::new(&hosts), registries)?;
    program.args = vec![format!("--config={}", folder.file("config.toml", settings(&hosts, registries)?)?)];
    // Go reads the system's bundle and then every file in this folder.
    let roots = folder.path("roots");
    std::fs::create_dir_all(&roots)?;
    folder.trusted("roots/trusted.pem", &registries.trusted_roots)?;
    program.env.insert("SSL_CERT_DIR".to_owned(), roots);
    program.files_digest = folder.digest();
    Ok(Service::new(program, Probe::ContainerRuntime))
}

pub struct ContainerdService;

impl Controller for ContainerdService {
    const NAME: &'static str = "containerd";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<VolumeStatus>().input::<KernelStatus>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let Some(active) = kubernetes_config(pass) else {
            pass.put(SERVICE, ServiceSpec::Off);
            return Ok(());
        };
        let spec = if !ephemeral_is_ready(pass) {
            ServiceSpec::waiting("EPHEMERAL to be mounted")
        } else if pass.get::<KernelStatus>(KernelStatus::ID).is_none() {
            ServiceSpec::waiting("kernel modules to load")
        } else {
            service(&active.config.registries)?.into()
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}
