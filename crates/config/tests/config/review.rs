//! Comparing two configs.

use corten_config::Review;

use crate::{SECRETS, control_plane, patched};

fn review(old_patch: &str, new_patch: &str) -> Review {
    Review::new(Some(&patched(old_patch).unwrap()), &patched(new_patch).unwrap()).unwrap()
}

#[test]
fn comments_and_the_order_of_keys_are_no_change() {
    let old = patched("machine: {sysctls: {a.b: 1, c.d: 2}}").unwrap();
    let new = patched("machine: {sysctls: {c.d: 2, a.b: 1}}").unwrap().replace('\n', " # note\r\n");
    let review = Review::new(Some(&old), &new).unwrap();
    assert_eq!((review.diff().as_str(), review.can_cut_off_api(), review.restarts().len()), ("", false, 0));
}

#[test]
fn a_diff_shows_that_a_secret_changed_but_not_its_value() {
    let secrets = |value: &str| {
        format!(
            "machine:
  token: {value}
  env: {{A: {value}}}
  files: [{{path: /var/a, content: {value}}}]
  registries:
    config: {{a.test: {{auth: {{password: {value}}}}}}}
    mirrors: {{a.test: {{endpoints: ['https://me:{value}@b.test']}}}}
  network: {{interfaces: [{{interface: wg0, wireguard: {{privateKey: {value}}}}}]}}
cluster:
  apiServer: {{extraArgs: {{oidc-client-secret: {value}, v: 4}}}}
  inlineManifests: [{{name: a, contents: {value}}}]
  extraManifests: ['https://a.test/m?sig={value}']
  extraManifestHeaders: {{Authorization: {value}}}
---
{{apiVersion: v1alpha1, kind: RegistryAuthConfig, name: c.test, identityToken: {value}}}"
        )
    };
    let diff = review(&secrets("hush1"), &secrets("hush2")).diff();
    assert!(!diff.contains("hush") && diff.contains("+  token: \"****** (new)\""), "{diff}");
    assert_eq!(diff.matches("(new)").count(), secrets("hush").matches("hush").count(), "{diff}");

    let whole = Review::new(None, &control_plane()).unwrap().diff();
    for secret in [&SECRETS.machine_token, &SECRETS.bootstrap_token.secret, &SECRETS.cluster_secret] {
        assert!(!whole.contains(secret.expose()));
    }
    let is_hidden = |line: &&str| line.contains("******");
    assert_eq!(whole.lines().filter(|line| line.contains(" key: ")).filter(is_hidden).count(), 5, "{whole}");
    assert!(whole.lines().filter(|line| line.contains("EncryptionSecret")).all(|line| is_hidden(&line)));
}

#[test]
fn a_change_names_its_services_and_its_risk() {
    let kubelet = review("", "machine: {kubelet: {extraArgs: {v: 2}}, nodeLabels: {a: b}}");
    assert_eq!((Vec::from_iter(kubelet.restarts()), kubelet.can_cut_off_api()), (vec!["kubelet"], false));
    let names = review("machine: {certSANs: [a.test]}", "");
    assert!(names.can_cut_off_api() && !names.changes_network());
    assert_eq!(review("", "machine: {type: worker}").keys_needing_reboot(), ["machine.type"]);
}

#[test]
fn a_changed_file_names_the_services_that_read_it() {
    for (path, services) in
        [("/var/a/b", &["kube-scheduler"][..]), ("/etc/cri/conf.d/a.part", &["containerd"]), ("/var/ab", &[])]
    {
        let config = |content: &str| {
            let volume = "cluster: {scheduler: {extraVolumes: [{hostPath: /var/a, mountPath: /var/a}]}}";
            format!("{volume}\nmachine: {{files: [{{path: {path}, op: create, content: '{content}'}}]}}")
        };
        assert_eq!(Vec::from_iter(review(&config("a = 1"), &config("a = 2")).restarts()), services);
    }
}

#[test]
fn new_addresses_are_found_in_both_forms() {
    let old = "machine: {network: {interfaces: [{interface: a, addresses: [10.0.0.1/24]}]}}";
    let new = "machine: {network: {interfaces: [{interface: a, cidr: 10.0.0.1/16, vlans: [{addresses: [10.0.0.2]}]}]}}
---\n{apiVersion: v1alpha1, kind: LinkConfig, name: b, addresses: [{address: 'fd00::3/64'}]}";
    let review = review(old, new);
    assert!(review.changes_network());
    assert_eq!(format!("{:?}", review.new_addresses()), "[10.0.0.2, fd00::3]");
}

#[test]
fn a_refused_key_is_named_unless_the_node_already_has_it() {
    let volume =
        |name| format!("---\n{{apiVersion: v1alpha1, kind: UserVolumeConfig, name: {name}, volumeType: directory}}\n");
    let refused = |old: &str, new: &str| {
        let errors = review(old, new).check_refused_keys().err().map(|errors| errors.0).unwrap_or_default();
        Vec::from_iter(errors.into_iter().map(|error| error.path))
    };
    assert_eq!(refused("", "machine: {network: {kubespan: {enabled: true}}}"), ["machine.network.kubespan"]);
    assert_eq!(refused(&volume("a"), &(volume("a") + &volume("b"))), ["UserVolumeConfig"]);
    assert_eq!(refused("", "machine: {disks: [], network: {kubespan: {enabled: false}}}"), [""; 0]);
}
