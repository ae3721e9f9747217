//! What only a control plane reads.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::json;

use super::values::{distinct, subnet_filter};
use super::{args, manifests, runtime};
use crate::cursor::Cursor;
use crate::{AdmissionPlugin, ApiServer, Args, Cluster, Component, ControlPlane, Etcd, Object, keys};

const YEAR: Duration = Duration::from_hours(24 * 365);

/// `main` is the whole `v1alpha1` document.
pub(super) fn control_plane(main: &Cursor, ranges: Option<&Cluster>) -> Option<ControlPlane> {
    let cluster = main.get("cluster");
    let os_ca = keys::authority(&main.get("machine.ca"));
    let kubernetes_ca = keys::authority(&cluster.get("ca"));
    let aggregator_ca = keys::authority(&cluster.get("aggregatorCA"));
    let service_account_key = keys::service_account_key(&cluster.get("serviceAccount.key"));
    let (secretbox_secret, aescbc_secret) =
        keys::encryption_secrets(&cluster.get("secretboxEncryptionSecret"), &cluster.get("aescbcEncryptionSecret"));
    let component = |name, managed| Component {
        disabled: main.get("machine.controlPlane").get(name).get("disabled").is_true(),
        image: cluster.get(name).get("image").parse(),
        extra_args: args::extra_args(&cluster.get(name), managed),
        env: args::env(&cluster.get(name)),
        extra_volumes: runtime::extra_volumes(&cluster.get(name)),
        resources: runtime::resources(&cluster.get(name)),
    };
    let api_server = api_server(&cluster.get("apiServer"));
    let controller_manager = component("controllerManager", args::CONTROLLER_MANAGER);
    let scheduler = component("scheduler", args::SCHEDULER);
    let scheduler_config = runtime::scheduler_config(&cluster.get("scheduler"));
    let manifests = manifests::manifests(&cluster);
    let etcd = etcd(&cluster.get("etcd"));
    let lifetime = cluster.get("adminKubeconfig.certLifetime").parse_with(lifetime);
    let allow_scheduling =
        ["allowSchedulingOnControlPlanes", "allowSchedulingOnMasters"].map(|key| cluster.get(key).boolean());
    if let Some(ranges) = ranges {
        check_node_ranges(&cluster.get("network.podSubnets"), ranges, &controller_manager.extra_args);
    }
    Some(ControlPlane {
        os_ca: os_ca?,
        kubernetes_ca: kubernetes_ca?,
        aggregator_ca: aggregator_ca?,
        service_account_key: service_account_key?,
        secretbox_secret,
        aescbc_secret,
        api_server,
        controller_manager,
        scheduler,
        scheduler_config,
        manifests,
        etcd: etcd?,
        admin_kubeconfig_lifetime: lifetime.unwrap_or(YEAR),
        allow_scheduling: allow_scheduling.into_iter().flatten().next().unwrap_or(false),
    })
}

/// Whoever takes over a worker must not get the cluster with it.
pub(super) fn refuse_keys_on_worker(main: &Cursor) {
    let keys = ["machine.ca", "cluster.ca", "cluster.aggregatorCA", "cluster.etcd.ca", "cluster.serviceAccount"];
    for key in keys.map(|path| main.get(path).get("key")).iter().filter(|key| key.is_set()) {
        key.error("a worker must not hold this key; remove it, or start from worker.yaml");
    }
}

fn api_server(cursor: &Cursor) -> ApiServer {
    let mut names = std::collections::HashSet::new();
    let mut plugin = |plugin: &Cursor| {
        let name = plugin.get("name").required().text().map(str::to_owned)?;
        if !names.insert(name.clone()) {
            return plugin.get("name").refuse("the plugin is configured twice; keep one");
        }
        Some(AdmissionPlugin { name, configuration: plugin.get("configuration").object().unwrap_or_default() })
    };
    ApiServer {
        image: cursor.get("image").parse(),
        extra_args: args::extra_args(cursor, args::API_SERVER),
        env: args::env(cursor),
        cert_sans: distinct(cursor.get("certSANs").list(Cursor::parse)),
        admission_control: cursor.get("admissionControl").items().iter().filter_map(&mut plugin).collect(),
        audit_policy: audit_policy(&cursor.get("auditPolicy")),
        authorizers: runtime::authorizers(cursor),
        extra_volumes: runtime::extra_volumes(cursor),
        resources: runtime::resources(cursor),
    }
}

fn audit_policy(cursor: &Cursor) -> Object {
    let Some(policy) = cursor.object().filter(|policy| !policy.is_empty()) else { return default_audit_policy() };
    // A patch replaces the whole policy, and the API server does not start on part of one.
    for key in ["apiVersion", "kind", "rules"] {
        cursor.get(key).required();
    }
    policy
}

pub(crate) fn default_audit_policy() -> Object {
    [("apiVersion", json!("audit.k8s.io/v1")), ("kind", json!("Policy")), ("rules", json!([{ "level": "Metadata" }]))]
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

fn etcd(cursor: &Cursor) -> Option<Etcd> {
    let mut subnets = cursor.get("advertisedSubnets").items();
    subnets.extend(Some(cursor.get("subnet")).filter(Cursor::is_set));
    let (extra_args, advertised_subnets) = (args::extra_args(cursor, args::ETCD), subnet_filter(&subnets));
    let listen_subnets = subnet_filter(&cursor.get("listenSubnets").items());
    Some(Etcd { ca: keys::authority(&cursor.get("ca"))?, extra_args, advertised_subnets, listen_subnets })
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<SignedDuration>().ok().and_then(|duration| Duration::try_from(duration).ok()) {
        Some(Duration::ZERO) => Ok(YEAR),
        Some(duration) if (Duration::from_mins(1)..=YEAR * 100).contains(&duration) => Ok(duration),
        _ => Err("expected a duration from a minute to 100 years, in hours, minutes and seconds, such as 8760h"),
    }
}

/// The controller manager exits if it cannot cut a range for each node from the pod range.
fn check_node_ranges(cursor: &Cursor, cluster: &Cluster, args: &Args) {
    if args.get("allocate-node-cidrs").is_some_and(|value| value == "false") {
        return;
    }
    for subnet in &cluster.pod_subnets {
        let is_ipv4 = subnet.addr().is_ipv4();
        let (flag, default) = if is_ipv4 { ("node-cidr-mask-size-ipv4", 24) } else { ("node-cidr-mask-size-ipv6", 64) };
        let chosen = args.get(flag).or(args.get("node-cidr-mask-size"));
        let node: u8 = chosen.and_then(|size| size.parse().ok()).unwrap_or(default);
        let shortest = if is_ipv4 { 8 } else { node.saturating_sub(16) };
        if !(shortest..=node).contains(&subnet.prefix_len()) {
            cursor.error(format_args!(
                "each node takes a /{node}, so expected a prefix length from {shortest} to {node}; \
                 or set {flag} in cluster.controllerManager.extraArgs"
            ));
        }
    }
}
