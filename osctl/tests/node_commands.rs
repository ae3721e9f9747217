//! The osctl binary against the real apid and a mock machined, on loopback.

// clippy exempts test functions, but not their helpers.
#![allow(clippy::unwrap_used)]

#[path = "../../apid/tests/support/mod.rs"]
pub mod support;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::SystemTime;

use corten_api::EventPayload;
use corten_api::machine::machine_status_event::MachineStage;
use corten_api::machine::{SequenceEvent, apply_configuration_request};
use corten_config::osconfig::{Context, OsConfig};
use corten_pki::{CertificateAuthority, Identity, Usage};
use serde_json::Value;
use support::machined::KUBECONFIG;
use support::{DAY, TestNode, authority, client, wait_until};

const CONFIG: &str = "\u{feff}version: v1alpha1\r\nmachine:\r\n  type: worker # as saved\r\n";

fn write_osconfig(node: &TestNode, file: &str, ca: &CertificateAuthority, identity: Identity) {
    let (endpoints, cas) = (vec![node.address.to_string()], vec![ca.certificate().clone()]);
    let context = Context { endpoints, cas, identity: Some(identity), ..Context::default() };
    let config = OsConfig { context: "demo".into(), contexts: [("demo".into(), context)].into() };
    fs::write(node.path(file), config.to_yaml()).unwrap();
}

fn with_role(node: TestNode, role: &str) -> TestNode {
    write_osconfig(&node, "osconfig", &node.authority, node.client(role));
    node
}

fn admin_node() -> TestNode {
    with_role(TestNode::configured(), "os:admin")
}

fn start(node: &TestNode, arguments: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_osctl"));
    command.args(arguments.replace("ADDRESS", &node.address.to_string()).split_whitespace()).current_dir(&node.folder);
    command.env_clear().env("HOME", node.folder.path()).env("OSCONFIG", "osconfig");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Whether it succeeded, and its standard output followed by its standard error.
fn finish(child: Child) -> (bool, String) {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
fn expect(node: &TestNode, arguments: &str, success: bool, expected: &str) -> String {
    let (succeeded, text) = finish(start(node, arguments));
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(succeeded == success && words.contains(expected) && !text.contains('\x1b'), "osctl {arguments}:\n{text}");
    text
}

/// Reads the child's standard error up to a line that holds `expected`.
fn await_progress(child: &mut Child, expected: &str) {
    let lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    assert!(lines.map(Result::unwrap).any(|line| line.contains(expected)), "no line said {expected:?}");
}

#[test]
fn a_first_config_goes_in_unchanged_and_each_wrong_way_names_the_right_one() {
    let node = with_role(TestNode::in_maintenance(), "os:admin");
    fs::write(node.path("config.yaml"), CONFIG).unwrap();
    let apply = "apply-config -f config.yaml --insecure -n ADDRESS --cert-fingerprint";
    let fingerprint = node.maintenance.certificate.fingerprint();
    expect(&node, "apply-config -f config.yaml", false, "maintenance mode and has no config yet: use --insecure");
    expect(&node, &format!("{apply} {}", node.authority.certificate().fingerprint()), false, &fingerprint);
    assert!(node.mock.record().applied.is_empty());

    expect(&node, "get links -i -n ADDRESS", true, "eth0 3 1500");
    expect(&node, &format!("{apply} {fingerprint}"), true, "warning: a warning");
    assert_eq!(node.mock.record().applied[0].1.data, CONFIG.as_bytes());
    expect(&node, &format!("{apply} {fingerprint}"), false, "already has a config");
    expect(&node, "version -i -n ADDRESS", false, "already has a config");
    expect(&node, "version", true, "7.8.9 v1.12.6+corten.7.8.9");
    assert!(corten_api::is_corten_client(&node.mock.record().headers));

    let patch = r#"{"machine":{"type":"controlplane"}}"#;
    expect(&node, &format!("apply-config -f config.yaml -m try --timeout 1m30s --dry-run -p {patch}"), true, "Applied");
    let (_, request) = node.mock.record().applied.pop().unwrap();
    assert_eq!((request.mode(), request.dry_run), (apply_configuration_request::Mode::Try, true));
    assert_eq!(request.try_mode_timeout.unwrap().seconds, 90);
    assert!(String::from_utf8(request.data).unwrap().contains("type: controlplane"));
}

#[test]
fn wrong_credentials_are_told_apart() {
    let (node, now) = (with_role(TestNode::configured(), "os:reader"), SystemTime::now());
    expect(&node, "bootstrap", false, "needs one of the roles [os:admin]");
    expect(&node, "version --osconfig absent", false, "there is no osconfig at absent");
    expect(&node, "version --context other", false, "no context \"other\"");
    let other = authority(now - 9 * DAY);
    write_osconfig(&node, "osconfig", &other, client(&other, "os:admin", Usage::Client, now));
    expect(&node, "version", false, "another cluster");
    write_osconfig(&node, "osconfig", &node.authority, client(&other, "os:admin", Usage::Client, now));
    expect(&node, "version", false, "refused the client certificate");
    node.trust(&other);
    write_osconfig(&node, "osconfig", &node.authority, client(&other, "os:admin", Usage::Client, now - 2 * DAY));
    expect(&node, "version", false, "client certificate has expired");
}

#[test]
fn one_failing_node_fails_the_command_and_hides_no_other() {
    let text = expect(&admin_node(), "service -n node-a,node-b", false, "node-a etcd Running OK");
    assert!(text.contains("node-b: \"node-b\" is not this node"), "{text}");
}

#[test]
fn listings_come_as_tables_json_and_yaml() {
    let node = admin_node();
    for (command, row, pointer, expected) in [
        ("service", "etcd Running OK", "/events/0/message", "started \x1b[2J"),
        ("service etcd", "EVENTS [Running]: started \\u001b[2J", "/state", "Running"),
        ("get LINKS", "ID VERSION MTU", "/metadata/id", "eth0"),
        ("get linkstatuses.net.talos.dev lo", "lo 3 1500", "/metadata/id", "lo"),
        ("image list", "pause:1 2.00 KiB", "/name", "pause:1"),
        ("version --client", "(osctl)", "/version", corten_node::VERSION),
    ] {
        expect(&node, command, true, row);
        let json: Value = serde_json::from_str(&expect(&node, &format!("{command} -o json"), true, "")).unwrap();
        let yaml: Value = serde_saphyr::from_str(&expect(&node, &format!("{command} -o yaml"), true, "")).unwrap();
        assert_eq!((json.pointer(pointer).unwrap().as_str(), &json), (Some(expected), &yaml));
    }
    expect(&node, "get lynx", false, "the node has linkstatuses");
    expect(&node, "service etdc", false, "the node has etcd");
}

#[test]
fn actions_report_what_the_node_said() {
    let node = admin_node();
    for (action, said) in [("start", ": started etcd"), ("stop", ": stopped etcd"), ("restart", ": restarted etcd")] {
        expect(&node, &format!("service etcd {action}"), true, said);
    }
    expect(&node, "image pull app:1", false, "no registry has app:1");
    expect(&node, "bootstrap -n node-a,127.0.0.1", false, "takes one node");
    expect(&node, "bootstrap", true, "bootstrapped");
    expect(&node, "bootstrap", false, "etcd already has data");
}

#[test]
fn a_watch_prints_changes_and_fails_when_the_node_goes() {
    let mut node = admin_node();
    let mut watch = start(&node, "get links -w");
    let lines = BufReader::new(watch.stdout.as_mut().unwrap()).lines().take(3);
    let events = lines.map(|line| line.unwrap().split_whitespace().nth(1).unwrap().to_owned());
    assert_eq!(Vec::from_iter(events), ["EVENT", "created", "destroyed"]);
    node.machined = None;
    assert!(!finish(watch).0);
}

#[test]
fn logs_are_whole_safe_lines_and_end_quietly_on_a_closed_pipe() {
    let node = admin_node();
    assert_eq!(expect(&node, "logs etcd --tail -1", true, ""), "one\ntwo \\u001b[2J\n");
    assert_eq!(expect(&node, "dmesg", true, ""), "first record\nsecond record\n");
    expect(&node, "logs etcd -n node-a,127.0.0.1", true, "node-a: one");
    let mut flood = start(&node, "logs flood -f");
    flood.stdout = None;
    assert_eq!(finish(flood), (true, String::new()));
}

#[test]
fn an_archive_arrives_whole_and_unzipped() {
    let node = admin_node();
    let archive: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(&archive).unwrap();
    let zipped = zipped.finish().unwrap();
    for content in [&archive, &zipped] {
        fs::write(node.path("app"), content).unwrap();
        expect(&node, "image import app", true, "app:1 sha256:00");
        assert!(std::mem::take(&mut node.mock.record().imported) == archive);
    }
    fs::write(node.path("app"), &zipped[..zipped.len() / 2]).unwrap();
    expect(&node, "image import app", false, "reading app");
    expect(&node, "image import -", false, "is empty");
    expect(&with_role(node, "os:operator"), "image import osconfig", false, "needs one of the roles");
}

#[test]
fn a_kubeconfig_is_private_and_replaces_nothing_unasked() {
    let node = admin_node();
    assert_eq!(expect(&node, "kubeconfig -", true, ""), KUBECONFIG);
    expect(&node, "kubeconfig", true, "wrote");
    assert_eq!(fs::metadata(node.path(".kube/config")).unwrap().permissions().mode() & 0o777, 0o600);

    let theirs = "clusters: [{name: theirs, cluster: {server: 'https://b'}}]\n";
    fs::write(node.path("real"), theirs).unwrap();
    std::os::unix::fs::symlink("real", node.path("kubeconfig")).unwrap();
    expect(&node, "kubeconfig --merge=false", false, "use --force");
    expect(&node, "kubeconfig .", true, "the current context is now admin@demo");
    let merged = fs::read_to_string(node.path("real")).unwrap();
    assert!(merged.contains("theirs") && merged.contains("admin@demo"), "{merged}");
    expect(&node, "kubeconfig --merge=false --force", true, "wrote");
    assert_eq!(fs::read_to_string(node.path("real")).unwrap(), KUBECONFIG);
}

#[test]
fn health_waits_through_maintenance_mode_and_a_restart() {
    let mut node = with_role(TestNode::in_maintenance(), "os:reader");
    expect(&node, "health --wait-timeout 1ms", false, "timed out after");
    let mut health = start(&node, "health");
    await_progress(&mut health, "the node is in maintenance mode");
    node.trust(&node.authority);
    await_progress(&mut health, "waiting for etcd");
    node.machined = None;
    node.mock.record().bootstrapped = true;
    node.start_machined();
    let (succeeded, text) = finish(health);
    assert!(succeeded && text.ends_with("the cluster is healthy\n"), "{text}");
}

#[test]
fn a_reboot_is_over_only_when_a_new_boot_is_ready() {
    for role in ["os:admin", "os:operator"] {
        let mut node = with_role(TestNode::configured(), role);
        let mut reboot = start(&node, "reboot");
        await_progress(&mut reboot, "stopAllServices");
        // The old boot's history, which says that it is ready, comes back once more.
        node.machined = None;
        node.start_machined();
        wait_until(|| node.mock.record().has_subscriber());
        node.mock.record().boot();
        await_progress(&mut reboot, "booting");
        node.mock.record().report(MachineStage::Running, true);
        let (succeeded, text) = finish(reboot);
        assert!(succeeded && text.ends_with("rebooted and ready\n"), "{text}");
        assert_eq!(node.mock.record().power_requests, 1);
    }
}

#[test]
fn a_shutdown_waits_unless_told_not_to_and_reports_a_failure() {
    let mut node = admin_node();
    expect(&node, "shutdown --wait=false", true, "shutting down");
    let mut shutdown = start(&node, "shutdown");
    await_progress(&mut shutdown, "stopAllServices");
    node.machined = None;
    assert!(finish(shutdown).0);

    node.start_machined();
    let error = Some(corten_api::common::Error { message: "a disk is busy".into(), ..Default::default() });
    node.mock
        .record()
        .emit(EventPayload::Sequence(SequenceEvent { sequence: "shutdown".into(), action: 0, error }), "actor");
    expect(&node, "shutdown", false, "the shutdown failed: a disk is busy");
}

#[test]
fn merging_osconfigs_loses_no_key_and_no_address() {
    let node = TestNode::configured();
    write_osconfig(&node, "admin", &node.authority, node.client("os:admin"));
    write_osconfig(&node, "reader", &node.authority, node.client("os:reader"));
    expect(&node, "config merge admin", true, "now demo");
    expect(&node, "config node node-a", true, "");
    expect(&node, "config merge reader", true, "now demo-1");
    expect(&node, "config endpoint a,b:7", true, "");
    expect(&node, "config endpoint a/b", false, "not an address");
    expect(&node, "config context absent", false, "no context");
    expect(&node, "config merge admin", true, "now demo");
    expect(&node, "config contexts", true, &format!("* demo {} node-a demo-1 a,b:7", node.address));
    expect(&node, "bootstrap", true, "node-a: bootstrapped");
}
