//! The keys for the host and for Kubernetes's components.

use corten_config::{MachineType, manifest_objects, parse_stored};

use crate::{generated, parse, patched, with};

const FAULTS: [(&str, &str); 20] = [
    (
        "cluster: {apiServer: {authorizationConfig: [{type: Node, name: a}]}}",
        "cluster.apiServer.authorizationConfig[0].name",
    ),
    ("machine: {files: [{path: var/a, op: create}]}", "machine.files[0].path"),
    ("machine: {files: [{path: /var/../system/state/a, op: create}]}", "machine.files[0].path"),
    (
        "machine: {files: [{path: /etc/cri/conf.d/a.part, op: create, content: 'a = hunter2'}]}",
        "machine.files[0].content",
    ),
    ("machine: {env: {https_proxy: 'ftp://a:hunter2@b'}}", "machine.env.https_proxy"),
    ("machine: {sysfs: {a/../../b: c}}", "machine.sysfs.a/../../b"),
    ("machine: {kernel: {modules: [{name: --first-time}]}}", "machine.kernel.modules[0].name"),
    ("machine: {install: {extraKernelArgs: [panic=0]}}", "machine.install.extraKernelArgs[0]"),
    ("machine: {install: {extraKernelArgs: ['a corten.root=b']}}", "machine.install.extraKernelArgs[0]"),
    ("machine: {logging: {destinations: [{endpoint: 'udp://a'}]}}", "machine.logging.destinations[0].endpoint"),
    ("machine: {seccompProfiles: [{name: ../a, value: {a: b}}]}", "machine.seccompProfiles[0].name"),
    ("machine: {pods: [{metadata: {name: a/b}, spec: {containers: [{}]}}]}", "machine.pods[0].metadata.name"),
    (
        "cluster: {scheduler: {extraVolumes: [{hostPath: /a, mountPath: /run}]}}",
        "cluster.scheduler.extraVolumes[0].mountPath",
    ),
    ("cluster: {scheduler: {resources: {limits: {memory: 512}}}}", "cluster.scheduler.resources.limits.memory"),
    ("cluster: {extraManifests: ['file:///a']}", "cluster.extraManifests[0]"),
    (
        "cluster: {apiServer: {extraArgs: {authorization-mode: Node}, authorizationConfig: [{type: RBAC, name: rbac}]}}",
        "cluster.apiServer.authorizationConfig",
    ),
    (
        "{apiVersion: v1alpha1, kind: WatchdogTimerConfig, device: /dev/watchdog0, timeout: 1s}",
        "WatchdogTimerConfig.timeout",
    ),
    ("{apiVersion: v1alpha1, kind: VolumeConfig, name: DATA}", "VolumeConfig.name"),
    (
        "{apiVersion: v1alpha1, kind: VolumeConfig, name: STATE, provisioning: {minSize: 2GB, maxSize: 1GB}}",
        "VolumeConfig.provisioning.minSize",
    ),
    ("machine: {systemDiskEncryption: {state: {keys: [{slot: 1}]}}}", "machine.systemDiskEncryption.state.keys[0]"),
];

#[test]
fn a_bad_value_is_refused_when_new_and_passed_over_when_stored() {
    let plain = with("debug: false").config;
    for (patch, path) in FAULTS {
        let text = patched(patch).unwrap();
        let errors = parse(&text).expect_err(patch);
        assert_eq!(errors.0.iter().map(|error| &error.path).collect::<Vec<_>>(), [path]);
        assert!(!errors.to_string().contains("hunter2"));
        let stored = parse_stored(text.as_bytes()).expect(patch);
        assert!(stored.warnings.iter().any(|warning| warning.is_passed_over()), "{patch}");
        assert!(stored.config.machine == plain.machine && stored.config.logging == plain.logging, "{patch}");
    }
}

#[test]
fn no_file_lands_on_the_nodes_own() {
    for path in
        ["/usr/bin/apid", "/system/state/config.json", "/etc//passwd", "/var/lib", "/var/run/a", "/opt", "/variant"]
    {
        let parsed = with(&format!("machine: {{files: [{{path: {path}, op: overwrite}}]}}"));
        assert!(parsed.config.machine.host.files.is_empty(), "{path}");
        assert_eq!(parsed.warnings[0].path, "machine.files[0].path");
    }
}

#[test]
fn values_are_read_as_talos_reads_them() {
    let config = with(
        "machine:
  files: [{path: /var/a, op: create, content: a, permissions: 0644}, {path: /var/a/, op: append, content: b}]
  install: {extraKernelArgs: [a=1, a=2, a=1, -console, 'talos.logging.kernel=udp://[::1]:5/']}
cluster:
  apiServer: {resources: {requests: {cpu: 0.5, memory: 1Gi}, limits: {cpu: 1500m}}, authorizationConfig: [{type: AlwaysDeny, name: alwaysdeny}]}",
    )
    .config;
    let (host, api_server) = (config.machine.host, config.control_plane.unwrap().api_server);
    assert_eq!((host.files["/var/a"].content.expose(), host.files["/var/a"].mode), ("a\nb", Some(0o644)));
    assert_eq!((&*host.kernel_arguments, &*config.logging.kernel[0].address), ("a=2 a=1", "[::1]:5"));
    let (requests, limits) = (api_server.resources.requests, api_server.resources.limits);
    assert_eq!([requests.millicores, requests.memory_bytes, limits.millicores], [Some(500), Some(1 << 30), Some(1500)]);
    assert_eq!(api_server.authorizers.iter().map(|it| &it["type"]).collect::<Vec<_>>(), ["Node", "RBAC", "AlwaysDeny"]);
}

#[test]
fn a_proxy_gets_nothing_of_the_clusters_own() {
    let env = "machine: {env: {https_proxy: 'p:1', no_proxy: 'a.test, .b.test,c.test:8443,172.16.0.0/12,fd00::1'}}";
    let proxies = with(env).config.registries.proxies;
    let is_proxied = |host: &str| proxies.for_url(&format!("https://{host}").parse().unwrap()).is_some();
    for host in [
        "a.test",
        "x.a.test",
        "x.b.test",
        "c.test:8443",
        "172.17.0.1",
        "[fd00::1]",
        "[::1]",
        "10.96.0.1",
        "192.168.1.10:6443",
        "a.b.svc",
    ] {
        assert!(!is_proxied(host), "{host}");
    }
    for host in ["xa.test", "b.test", "c.test", "172.32.0.1", "[fd00::2]"] {
        assert!(is_proxied(host), "{host}");
    }
    assert_eq!(proxies.for_url(&"http://d.test".parse().unwrap()), None);
}

#[test]
fn a_worker_is_warned_of_labels_that_it_cannot_set() {
    let labels = "machine:\n  nodeLabels: {node-role.kubernetes.io/a: '', node.kubernetes.io/a: b, notk8s.io/a: b}\n";
    let warnings = parse(&generated(MachineType::Worker).replacen("machine:\n", labels, 1)).unwrap().warnings;
    assert_eq!(
        warnings.iter().map(|it| &it.path).collect::<Vec<_>>(),
        ["machine.nodeLabels.node-role.kubernetes.io/a"]
    );
}

#[test]
fn a_manifest_gives_its_objects_and_no_name_leaves_its_path() {
    let object = |name: &str| format!("{{apiVersion: v1, kind: Pod, metadata: {{name: '{name}'}}, mode: 0644}}");
    let text =
        format!("\u{feff}---\r\n---\r\n{}\r\n---\r\n{{kind: List, items: [{}]}}", object("a"), object("system:b"));
    let objects = manifest_objects(text.as_bytes()).unwrap();
    assert_eq!(objects.iter().map(|it| &it["metadata"]["name"]).collect::<Vec<_>>(), ["a", "system:b"]);
    assert_eq!(objects[0]["mode"], 0o644);
    for text in [object("../a"), object("a?b"), object(""), "text".to_owned(), "[a]".to_owned()] {
        assert!(manifest_objects(text.as_bytes()).is_err(), "{text}");
    }
}
