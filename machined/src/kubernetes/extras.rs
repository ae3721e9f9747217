//! What the config adds to a component's process: variables, mounts and limits.

use std::collections::BTreeMap;

use corten_config::{Config, Mount, Proxies, Resources, is_proxy_variable};
use corten_pki::Secret;

use crate::containers::Component;
use crate::host::digest_of_files_in;
use crate::services::{Limits, Program};

/// The kubelet mounts pods' volumes here, and containerd must see them.
const KUBELET_FOLDER: &str = "/var/lib/kubelet";

/// With the cluster's own addresses exempt from any proxy.
pub fn environment(config: &Config, env: &BTreeMap<String, Secret>) -> BTreeMap<String, String> {
    let variables = env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
    variables.chain(Proxies::of(env, &config.cluster).exemptions()).collect()
}

/// The kubelet sees the whole host, so it needs a namespace only for a path that moves.
fn kubelet_mounts(config: &Config) -> Vec<Mount> {
    let mut mounts = config.machine.kubelet.extra_mounts.clone();
    mounts.retain(|mount| mount.source != mount.target);
    if !mounts.is_empty() {
        let folder = KUBELET_FOLDER.to_owned();
        mounts.push(Mount { source: folder.clone(), target: folder, read_only: false, shared: true });
    }
    mounts
}

pub fn add_to(program: &mut Program, component: Component, config: &Config) {
    let (plane, none) = (config.control_plane.as_ref(), BTreeMap::new());
    let of = |it: &'_ corten_config::Component| (it.env.clone(), it.extra_volumes.clone(), it.resources);
    let (own_env, mut mounts, resources) = match (component, plane) {
        (Component::ApiServer, Some(plane)) => {
            (plane.api_server.env.clone(), plane.api_server.extra_volumes.clone(), plane.api_server.resources)
        }
        (Component::ControllerManager, Some(plane)) => of(&plane.controller_manager),
        (Component::Scheduler, Some(plane)) => of(&plane.scheduler),
        (Component::Kubelet, _) => (none, kubelet_mounts(config), Resources::default()),
        _ => (none, Vec::new(), Resources::default()),
    };
    // The others call kubelets and webhooks, at addresses that no list of exemptions can know.
    let mut env = config.machine.host.env.clone();
    env.retain(|name, _| component == Component::Kubelet || !is_proxy_variable(name));
    env.extend(own_env);
    if let Some(limit) = resources.limits.memory_bytes {
        // Go then collects its garbage before the kernel steps in.
        env.entry("GOMEMLIMIT".to_owned()).or_insert(Secret::new((limit / 20 * 19).to_string()));
    }
    program.env.extend(environment(config, &env));

    mounts.sort();
    program.files_digest += &digest_of_files_in(config, mounts.iter().map(|mount| mount.source.as_str()));
    program.mounts = mounts.iter().map(Into::into).collect();
    let Resources { requests, limits } = resources;
    program.reserved_mib = requests.memory_bytes.map_or(program.reserved_mib, |bytes| bytes >> 20);
    program.limits = Limits {
        memory_bytes: limits.memory_bytes,
        millicores: limits.millicores,
        weight_millicores: requests.millicores,
    };
}
