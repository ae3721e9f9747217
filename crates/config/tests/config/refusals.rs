//! What is refused, and how it is said.

use corten_config::{MAX_CONFIG_BYTES, MachineType};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{SECRETS, control_plane, generated, parse, patched};

#[track_caller]
fn refusal(text: &str) -> String {
    parse(text).unwrap_err().to_string()
}

#[test]
fn every_error_is_reported_at_once_with_its_path_and_position() {
    let head = "version: v1alpha1
machine:
  type: worker
  certSans: []
  disk: /dev/sda
  install: {wipe: 'true'}
  network:
    nameservers: [10.0.0.1, 10.0.0.256]
  type: worker
";
    let worker = generated(MachineType::Worker);
    let tail = &worker[worker.find("cluster:").unwrap()..];
    let text = format!("{head}{tail}---\napiVersion: v1alpha1\nkind: HostNameConfig\n");
    let expected = format!(
        "line 2, column 1: machine.token: a value is required
line 2, column 1: machine.ca.crt: a value is required
line 4, column 3: machine.certSans: unknown key; did you mean `certSANs`?
line 5, column 3: machine.disk: unknown key; does it belong under `install`?
line 6, column 19: machine.install.wipe: expected true or false, without quotes
line 8, column 29: machine.network.nameservers[1]: expected an IP address
line 9, column 3: machine.type: the key appears twice; keep one
line {}, column 7: kind: unknown kind `HostNameConfig`; did you mean `HostnameConfig`?",
        text.lines().count()
    );
    assert_eq!(refusal(&text), expected);
}

#[test]
fn a_bad_value_is_refused_by_its_path() {
    for (path, value) in [
        ("machine.type", "master"),
        ("machine.certSANs", "['https://a']"),
        ("machine.install.disk", "sda"),
        ("machine.install.diskSelector", "{serial: ''}"),
        ("machine.install.diskSelector.size", "'=> 1TB'"),
        ("machine.sysctls", "{net/../../etc: 1}"),
        ("machine.nodeLabels", "{a: b c}"),
        ("machine.nodeTaints", "{a: 'b:Never'}"),
        ("machine.kubelet.image", "'a b'"),
        ("machine.kubelet.extraArgs", "{cert_dir: /tmp}"),
        ("machine.kubelet.extraArgs", "{--v: 2}"),
        ("machine.kubelet.extraArgs", "{v: \"2\\n3\"}"),
        ("machine.kubelet.extraConfig", "{authentication: {}}"),
        ("machine.network.hostname", "a_b"),
        ("machine.network.searchDomains", "[\"a\\nnameserver 10.0.0.1\"]"),
        ("machine.network.interfaces", "[{dhcp: true}]"),
        ("machine.network.interfaces", "[{interface: a, mtu: 10}]"),
        ("machine.network.interfaces", "[{interface: a, addresses: [010.0.0.1/24]}]"),
        ("machine.network.interfaces", "[{interface: a, routes: [{network: '::/0', gateway: 10.0.0.1}]}]"),
        ("machine.time.servers", "a"),
        ("cluster.token", "abc"),
        ("cluster.secretboxEncryptionSecret", "YWJj"),
        ("cluster.controlPlane.endpoint", "http://10.0.0.1:6443"),
        ("cluster.controlPlane.endpoint", "https://10.0.1:6443"),
        ("cluster.controlPlane.endpoint", "https://user@10.0.0.1:6443"),
        ("cluster.controlPlane.localAPIServerPort", "70000"),
        ("cluster.network.podSubnets", "[10.244.0.0/25]"),
        ("cluster.network.podSubnets", "[10.244.0.1/16]"),
        ("cluster.network.podSubnets", "[10.1.0.0/16, 10.2.0.0/16]"),
        ("cluster.network.serviceSubnets", "[10.244.8.0/24]"),
        ("cluster.network.serviceSubnets", "[10.96.0.0/29]"),
        ("cluster.network.serviceSubnets", "['fd00::/108']"),
        ("cluster.apiServer.extraArgs", "{tls-cert-file: /a}"),
        ("cluster.apiServer.auditPolicy", "{kind: Policy, rules: []}"),
        ("cluster.etcd.extraArgs", "{data-dir: /a}"),
        ("cluster.adminKubeconfig.certLifetime", "-1h"),
    ] {
        let patch = path.rsplit('.').fold(value.to_owned(), |inner, key| format!("{{{key}: {inner}}}"));
        let errors = patched(&patch).and_then(|text| parse(&text)).map(drop).expect_err(&patch).0;
        assert!(errors.len() == 1 && errors[0].path.starts_with(path), "{patch}: {errors:?}");
    }
}

#[test]
fn a_key_must_belong_to_its_certificate_and_stay_off_workers() {
    let crossed = patched("[{op: copy, from: /cluster/etcd/ca/key, path: /cluster/ca/key}]").unwrap();
    assert!(refusal(&crossed).ends_with("cluster.ca.key: the key does not belong to the certificate"));
    assert_eq!(refusal(&patched("machine: {type: worker}").unwrap()).matches("a worker must not hold").count(), 5);
}

#[test]
fn a_setting_may_be_given_only_once() {
    let link = "---\n{apiVersion: v1alpha1, kind: LinkConfig, name: eth0}\n";
    assert!(refusal(&(control_plane() + link + link)).contains("a second document of this kind and name"));
    assert!(refusal(&format!("{0}---\n{0}", control_plane())).contains("a second v1alpha1 document"));
    let old = patched("machine: {network: {hostname: a, interfaces: [{interface: eth0}]}}").unwrap();
    let errors = refusal(&(old + link + "---\n{apiVersion: v1alpha1, kind: HostnameConfig, hostname: b}"));
    assert!(errors.contains("this link is already described") && errors.contains("also set under machine.network"));
}

#[test]
fn a_wrong_type_is_not_followed_by_errors_for_the_keys_beneath() {
    assert_eq!(parse("{version: v1alpha1, machine: [], cluster: a}").unwrap_err().0.len(), 2);
}

#[test]
fn input_past_a_limit_is_refused() {
    let alias = |level| format!("a{}: &a{0} [{}]\n", level + 1, format!("*a{level},").repeat(9));
    let bomb = "a0: &a0 x\n".to_owned() + &(0..20).map(alias).collect::<String>();
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(100));
    for (text, limit) in [
        ("#".repeat(MAX_CONFIG_BYTES + 1), "4 MiB"),
        ("- ".repeat(100), "64 levels"),
        (bomb, "100000 keys and values"),
        (wide, "16 MiB of text"),
        ("a: &a [*a]".to_owned(), "refers to itself"),
        ((0..500).map(|index| format!("key{index}: 1\n")).collect(), "and more"),
    ] {
        assert!(refusal(&text).contains(limit), "{limit}");
    }
}

#[test]
fn text_that_is_not_a_config_is_named_for_what_it_is() {
    assert_eq!(refusal("# nothing\n---\n"), "the config is empty");
    assert!(refusal("version:\u{a0}v1alpha1\nmachine: {}").contains("line 1 has a no-break space"));
    assert!(refusal("a: [!10.0.0.0/8 ]").contains("quote a value that starts with `!`"));
    assert!(refusal("{apiVersion: v1alpha1, kind: HostnameConfig}").contains("is this a patch?"));
    assert!(refusal("{\"\\e[2J\": 1}").contains("\\u{1b}[2J: unknown key"));
    assert!(corten_config::parse(b"\xff\xfea\0").unwrap_err().to_string().contains("save the file as UTF-8"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_config_gives_a_reason_and_shows_no_secret(
        line: prop::sample::Index,
        column in 0..40_usize,
        removed in 0..3_usize,
        inserted in "[ :{}\\[\\]'\"*&!#|a\n-]{0,2}",
    ) {
        let mut text = control_plane();
        let starts: Vec<_> = text.match_indices('\n').map(|(end, _)| end).collect();
        let at = (line.get(&starts) + column).min(text.len() - removed);
        text.replace_range(at..at + removed, &inserted);
        let result = parse(&text);
        prop_assert!(result.as_ref().err().is_none_or(|errors| !errors.0.is_empty()));
        let shown = result.map_or_else(|errors| errors.to_string(), |parsed| format!("{parsed:?}"));
        for secret in [&SECRETS.machine_token, &SECRETS.bootstrap_token.secret, SECRETS.secretbox_secret.as_ref().unwrap()] {
            prop_assert!(!shown.contains(secret.expose()), "{shown}");
        }
    }
}
