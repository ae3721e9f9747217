//! Files as people save them, splitting, the secrets bundle and the client file.

use std::time::SystemTime;

use corten_config::osconfig::OsConfig;
use corten_config::{KUBERNETES_OFF, SecretsBundle, split};
use corten_pki::Usage;

use crate::{SECRETS, control_plane, parse, with};

fn as_saved(text: &str) -> [String; 5] {
    [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("# node 1\n---\n{text}\n---\n# nothing\n---\n"),
        format!("%YAML 1.2\n---\n{text}...\n"),
        text.trim_end().to_owned(),
    ]
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let config = control_plane() + KUBERNETES_OFF;
    for text in as_saved(&config) {
        assert_eq!(parse(&text).unwrap().config, parse(&config).unwrap().config);
    }
    for text in as_saved(&SECRETS.to_yaml()) {
        assert_eq!(SecretsBundle::parse(text.as_bytes()).unwrap(), *SECRETS);
    }
}

#[test]
fn anchors_and_merge_keys_are_expanded() {
    let machine =
        with("machine:\n  nodeLabels: &a {x: one, z: two}\n  nodeAnnotations: {z: three, <<: *a}").config.machine;
    assert_eq!(Vec::from_iter(machine.node_annotations.values()), ["one", "three"]);
}

#[test]
fn split_parts_our_documents_from_those_of_talos() {
    let main = control_plane();
    let hostname = "---\napiVersion: v1alpha1 # ünique\nkind: HostnameConfig\nhostname: a\n";
    let orders = [format!("{main}{hostname}{KUBERNETES_OFF}"), format!("{KUBERNETES_OFF}{hostname}---\n{main}")];
    for text in orders.iter().flat_map(|text| as_saved(text)) {
        let parts = split(text.as_bytes()).unwrap();
        assert!(parts.talos.contains("# ünique") && parts.corten.contains("enabled: false"));
        assert!(parse(&parts.talos).unwrap().config.kubernetes_enabled);
        assert_eq!(parse(&parts.join()).unwrap().config, parse(&text).unwrap().config);
    }
    let plain = split(main.as_bytes()).unwrap();
    assert_eq!((&plain.talos, plain.corten.as_str(), &plain.join()), (&main, "", &main));
}

#[test]
fn an_admin_client_file_reads_back_with_the_keys_of_other_clients() {
    let mut config = OsConfig::admin("no", &SECRETS, vec!["[fd00::1]:50000".into()], SystemTime::now()).unwrap();
    let context = config.contexts.get_mut("no").unwrap();
    let certificate = &context.identity.as_ref().unwrap().certificate;
    assert!(certificate.is_signed_by(&context.cas[0]));
    assert_eq!((certificate.organizations(), certificate.usage()), (vec!["os:admin".into()], Some(Usage::Client)));
    context.other.insert("auth".into(), serde_json::json!({ "basic": { "password": "hunter2" } }));
    for text in as_saved(&config.to_yaml()) {
        assert_eq!(OsConfig::parse(text.as_bytes()).unwrap(), config);
    }
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn one_kind_of_file_is_not_taken_for_another() {
    assert!(OsConfig::parse(control_plane().as_bytes()).unwrap_err().to_string().contains("a client file holds"));
    assert!(SecretsBundle::parse(control_plane().as_bytes()).unwrap_err().to_string().contains("machine: unknown key"));
    assert!(SecretsBundle::parse(b"").unwrap_err().to_string().contains("certs.os.crt: a value is required"));
}
