use corten_node::{accounts, paths};
use serde_json::json;

use super::{SERVICE, SOCKET};
use crate::facts::{bundle, ephemeral_is_ready, kubernetes_config};
use crate::kernel::KernelStatus;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::{Cgroups, Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};
use crate::storage::VolumeStatus;

/// Shims live outside containerd's cgroup, so that restarting containerd stops no pod.
const SHIM_CGROUP: &str = "shims";

fn settings() -> anyhow::Result<String> {
    let settings = json!({
        "version": 3,
        "grpc": { "address": SOCKET },
        "disabled_plugins": ["io.containerd.internal.v1.opt", "io.containerd.internal.v1.tracing", "io.containerd.tracing.processor.v1.otlp"],
        "plugins": {
            "io.containerd.cri.v1.images": {
                "pinned_images": { "sandbox": bundle()?.pause.name },
                // Otherwise a power cut can leave an image that is recorded as whole and has empty files.
                "image_pull_with_sync_fs": true,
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

fn service() -> anyhow::Result<Service> {
    Cgroups::detect().create(SHIM_CGROUP)?;
    let mut folder = ServiceFolder::open(SERVICE, accounts::ROOT)?;
    let mut program = Program::new("/usr/bin/containerd", Privileges::Root, 96);
    program.args = vec![format!("--config={}", folder.file("config.toml", settings()?)?)];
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
        let spec = if kubernetes_config(pass).is_none() {
            ServiceSpec::Off
        } else if !ephemeral_is_ready(pass) {
            ServiceSpec::waiting("EPHEMERAL to be mounted")
        } else if pass.get::<KernelStatus>(KernelStatus::ID).is_none() {
            ServiceSpec::waiting("kernel modules to load")
        } else {
            service()?.into()
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}
