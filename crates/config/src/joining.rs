//! The config of a joining node, made from a control plane's. Only what is listed here is passed on, so nothing
//! that names one machine's hostname, links, addresses, disks or files is.

use corten_pki::San;
use serde_json::json;

use crate::diagnostic::Report;
use crate::yaml::{self, Entry, Node, Value};
use crate::{Errors, GenerateOptions, MachineType, SecretsBundle, generate};

/// The keys and kinds of document that hold no secret.
const OPEN_KEYS: &[&str] = &[
    "version",
    "machine.kubelet.image",
    "machine.kubelet.clusterDNS",
    "machine.kubelet.defaultRuntimeSeccompProfileEnabled",
    "machine.kubelet.disableManifestsDirectory",
    "machine.kubelet.registerWithFQDN",
    "machine.kubelet.nodeIP",
    "machine.network.nameservers",
    "machine.network.searchDomains",
    "machine.network.disableSearchDomain",
    "machine.network.extraHostEntries",
    "machine.features",
    "machine.sysctls",
    "machine.time",
    "cluster.clusterName",
    "cluster.controlPlane",
    "cluster.discovery",
    "cluster.externalCloudProvider.enabled",
    "cluster.network",
    "cluster.proxy",
];
const OPEN_KINDS: &[&str] = &[
    "KubernetesConfig",
    "NetworkDefaultActionConfig",
    "NetworkRuleConfig",
    "ResolverConfig",
    "StaticHostConfig",
    "TimeSyncConfig",
    "TrustedRootsConfig",
];

const SECRET_KEYS: &[&str] = &[
    "machine.token",
    "machine.ca.crt",
    "machine.acceptedCAs",
    "machine.env",
    "machine.kubelet.extraArgs",
    "machine.kubelet.extraConfig",
    "machine.logging",
    "machine.registries",
    "machine.seccompProfiles",
    "cluster.id",
    "cluster.secret",
    "cluster.token",
    "cluster.ca.crt",
    "cluster.acceptedCAs",
];
const SECRET_KINDS: &[&str] =
    &["EventSinkConfig", "KmsgLogConfig", "RegistryAuthConfig", "RegistryMirrorConfig", "RegistryTLSConfig"];

const CONTROL_PLANE_KEYS: &[&str] = &["machine.ca", "machine.certSANs", "machine.controlPlane", "cluster"];

/// Within the keys above: those that name one node, and lists whose items may.
const ONE_NODES_KEYS: &[&str] = &[
    "machine.kubelet.extraArgs.node-ip",
    "machine.kubelet.extraArgs.node-labels",
    "machine.kubelet.extraArgs.provider-id",
    "machine.kubelet.extraConfig.providerID",
    "machine.kubelet.extraConfig.address",
    "cluster.apiServer.extraArgs.advertise-address",
    "cluster.apiServer.extraArgs.bind-address",
];
const LISTS_OF_NAMES: &[&str] = &[
    "machine.certSANs",
    "machine.kubelet.nodeIP.validSubnets",
    "cluster.apiServer.certSANs",
    "cluster.etcd.advertisedSubnets",
    "cluster.etcd.listenSubnets",
];

fn find<'a>(root: &'a Node, path: &str) -> Option<&'a Node> {
    path.split('.').try_fold(root, Node::get)
}

/// Makes the maps on the way.
fn place<'a>(root: &'a mut Node, path: &str) -> &'a mut Node {
    path.split('.').fold(root, |node, key| {
        if !matches!(node.value, Value::Map(_)) {
            node.value = Value::Map(Vec::new());
        }
        let Value::Map(entries) = &mut node.value else { unreachable!("it was just made a map") };
        let index = entries.iter().position(|entry| entry.key == key).unwrap_or_else(|| {
            entries.push(Entry { key: key.to_owned(), at: Default::default(), node: Node::default() });
            entries.len() - 1
        });
        &mut entries[index].node
    })
}

fn drop_one_nodes(main: &mut Node, own: &[San]) {
    for (map, key) in ONE_NODES_KEYS.iter().filter_map(|path| path.rsplit_once('.')) {
        if find(main, map).is_some()
            && let Value::Map(entries) = &mut place(main, map).value
        {
            entries.retain(|entry| entry.key != key);
        }
    }
    let is_own = |item: &Node| {
        let text = item.text().unwrap_or_default();
        let single = text.parse::<ipnet::IpNet>().ok().filter(|subnet| subnet.prefix_len() == subnet.max_prefix_len());
        single.map(|subnet| subnet.addr().into()).or(text.parse().ok()).is_some_and(|name| own.contains(&name))
    };
    for path in LISTS_OF_NAMES {
        if find(main, path).is_some()
            && let Value::List(items) = &mut place(main, path).value
        {
            items.retain(|item| !is_own(item));
        }
    }
}

/// `own` are the names and addresses of the control plane whose `config` this is. With `stand_ins`, the result has
/// those secrets and none of the cluster's.
pub fn for_another_node(
    config: &str,
    role: MachineType,
    own: &[San],
    stand_ins: Option<&SecretsBundle>,
) -> Result<String, Errors> {
    let read = |text: &str| yaml::read(text.as_bytes(), &Report::default());
    let documents: Vec<_> = read(config)?.into_iter().map(|document| document.root).collect();
    let is_control_plane = role == MachineType::ControlPlane;
    let (mut keys, mut kinds) = (OPEN_KEYS.to_vec(), OPEN_KINDS.to_vec());
    let mut main = Node::from(json!({ "version": "v1alpha1", "machine": { "type": role.as_str() } }));
    if let Some(secrets) = stand_ins {
        let endpoint =
            crate::parse_endpoint("https://replaced.invalid").map_err(|error| Errors::one(main.at, error))?;
        let options = GenerateOptions { offline: true, ..GenerateOptions::new("replaced", endpoint) };
        main = yaml::read_one(generate(&options, secrets, role).as_bytes(), &Report::default())?;
    } else {
        keys.extend(SECRET_KEYS.iter().chain(CONTROL_PLANE_KEYS.iter().filter(|_| is_control_plane)));
        kinds.extend(SECRET_KINDS);
        if is_control_plane {
            *place(&mut main, "machine.nodeLabels") =
                json!({ "node.kubernetes.io/exclude-from-external-load-balancers": "" }).into();
        }
    }
    // Empty, for a patch to fill.
    *place(&mut main, "machine.install") = json!({}).into();
    let kind = |document: &Node| document.get("kind").and_then(Node::text).map(str::to_owned);
    for source in documents.iter().filter(|document| kind(document).is_none()) {
        for (path, node) in keys.iter().filter_map(|path| Some((path, find(source, path)?))) {
            *place(&mut main, path) = node.clone();
        }
    }
    drop_one_nodes(&mut main, own);
    let others = documents.iter().filter(|document| kind(document).is_some_and(|kind| kinds.contains(&kind.as_str())));
    Ok(yaml::write([&main].into_iter().chain(others)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Patch, parse, parse_endpoint, patch};

    const OWN: &str = "
machine:
  certSANs: [lb.example, 10.0.0.7]
  network: {hostname: first, nameservers: [10.0.0.53], interfaces: [{interface: eth0, addresses: [10.0.0.7/24]}]}
  kubelet: {nodeIP: {validSubnets: [10.0.0.7/32, 10.1.0.0/16]}}
  registries: {config: {r.example: {auth: {username: u, password: hunter2}}}}
---
apiVersion: v1alpha1
kind: LinkConfig
name: eth1
";

    #[test]
    fn a_joining_node_gets_the_clusters_part_for_its_role_and_a_rehearsal_no_secret() {
        let [secrets, stand_ins] = [(); 2].map(|()| SecretsBundle::generate(std::time::SystemTime::now()).unwrap());
        let options = GenerateOptions::new("test", parse_endpoint("https://lb.example:6443").unwrap());
        let text = generate(&options, &secrets, MachineType::ControlPlane);
        let text = patch(text.as_bytes(), &[Patch::parse(OWN.as_bytes()).unwrap()]).unwrap();
        let (first, own) = (parse(text.as_bytes()).unwrap().config, ["10.0.0.7".parse().unwrap()]);

        for role in [MachineType::Worker, MachineType::ControlPlane] {
            let [real, rehearsal] = [None, Some(&stand_ins)].map(|it| for_another_node(&text, role, &own, it).unwrap());
            for text in [&real, &rehearsal] {
                assert!(["first", "10.0.0.7", "eth", "/dev/"].iter().all(|own| !text.contains(own)), "{role:?}");
                assert!(["10.0.0.53", "10.1.0.0/16", "https://lb.example:6443"].iter().all(|it| text.contains(it)));
                assert_eq!(parse(text.as_bytes()).unwrap().config.machine_type(), role);
            }
            let config = parse(real.as_bytes()).unwrap().config;
            assert!(config.machine.token == first.machine.token && config.registries == first.registries);
            assert!(config.control_plane == first.control_plane.clone().filter(|_| role == MachineType::ControlPlane));

            let bundle = secrets.to_yaml();
            let values = || bundle.split_whitespace().filter(|word| word.len() > 20 && !word.ends_with(':'));
            assert!(values().chain(["hunter2"]).all(|secret| !rehearsal.contains(secret)));
            // A worker's are the id, the cluster's secret, two tokens and two certificates.
            assert!(role != MachineType::Worker || values().filter(|value| real.contains(value)).count() == 6);
        }
    }
}
