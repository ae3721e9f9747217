//! Where images come from, and changing the ones that a config names.

use corten_config::{ImageRef, KUBERNETES_OFF, RegistryAuth, StockImage, set_image};
use corten_pki::Secret;

use crate::{control_plane, parse, patched, with};

fn endpoints(patch: &str, registry: &str) -> Vec<(String, bool)> {
    let registries = with(patch).config.registries;
    registries.endpoints(registry).iter().map(|it| (it.api.to_string(), it.auth.is_some())).collect()
}

#[test]
fn both_forms_of_registry_settings_mean_the_same() {
    let old = with(
        "machine: { registries: {
           mirrors: { ghcr.io: { endpoints: ['https://m.test/ghcr'], overridePath: true, skipFallback: true } },
           config: { M.test: { auth: { auth: bWU6YTpiCg== }, tls: { insecureSkipVerify: true } } } } }",
    );
    let new = with(
        "{ apiVersion: v1alpha1, kind: RegistryMirrorConfig, name: ghcr.io, skipFallback: true,
           endpoints: [{ url: 'https://m.test/ghcr/', overridePath: true }] }\n---
         { apiVersion: v1alpha1, kind: RegistryAuthConfig, name: m.test, username: me, password: 'a:b' }\n---
         { apiVersion: v1alpha1, kind: RegistryTLSConfig, name: m.test, insecureSkipVerify: true }",
    );
    assert_eq!(old.config.registries, new.config.registries);
    assert!(old.warnings.is_empty() && new.warnings.is_empty());
    let auth = RegistryAuth::Password { username: "me".into(), password: Secret::new("a:b") };
    let found = new.config.registries.endpoints("ghcr.io");
    assert_eq!((found.len(), found[0].api.as_str(), found[0].auth), (1, "https://m.test/ghcr/", Some(&auth)));
}

#[test]
fn mirrors_come_first_and_get_only_their_own_credentials() {
    let patch = "machine: { registries: {
        mirrors: { '*': { endpoints: ['http://any.test'] }, quay.io: { endpoints: ['https://q.test/v2'] } },
        config: { docker.io: { auth: { identityToken: x } }, 'q.test:443': { auth: { identityToken: y } } } } }";
    let pairs = |pairs: [(&str, bool); 2]| pairs.map(|(api, has_auth)| (api.to_owned(), has_auth));
    let hub = [("http://any.test/v2/", false), ("https://registry-1.docker.io/v2/", true)];
    assert_eq!(endpoints(patch, "docker.io"), pairs(hub));
    assert_eq!(endpoints(patch, "quay.io"), pairs([("https://q.test/v2/", true), ("https://quay.io/v2/", false)]));
}

#[test]
fn bad_registry_settings_are_refused_without_quoting_a_secret() {
    for (settings, reason) in [
        ("mirrors: { ../x: { endpoints: ['https://a.test'] } }", "expected a host"),
        ("mirrors: { a.test: { endpoints: ['a.test:5000'] } }", "expected a URL"),
        ("mirrors: { a.test: { endpoints: ['https://me:hunter2@a.test'] } }", "cannot hold credentials"),
        ("mirrors: { a.test: { skipFallback: true } }", "at least one endpoint"),
        ("config: { '*': { auth: { identityToken: hunter2 } } }", "expected a host"),
        ("config: { a.test: { auth: { password: hunter2 } } }", "username: a value is required"),
        ("config: { a.test: { tls: { ca: aHVudGVyMg== } } }", "X.509"),
    ] {
        let text = patched(&format!("machine: {{ registries: {{ {settings} }} }}")).unwrap();
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(reason) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_reference_names_its_registry_as_docker_reads_it() {
    for (text, registry, path) in [
        ("busybox:1", "docker.io", "library/busybox"),
        ("me/app", "docker.io", "me/app"),
        ("localhost/app", "localhost", "app"),
        ("host:5000/a/b:1", "host:5000", "a/b"),
    ] {
        let image: ImageRef = text.parse().unwrap();
        assert_eq!((image.registry(), image.path().as_str()), (registry, path));
    }
}

#[test]
fn setting_an_image_changes_nothing_else_in_the_text() {
    let (old, new) = (StockImage::Proxy.at("1.34.3").to_string(), StockImage::Proxy.at("1.35.0"));
    let commented = format!("# Größe\n{}{KUBERNETES_OFF}", control_plane().replace(&old, &format!("'{old}' # {old}")));
    for text in [commented.replace('\n', "\r\n"), commented] {
        assert_eq!(set_image(&text, StockImage::Proxy, &new).unwrap(), text.replacen(&old, &new.to_string(), 1));
    }
}

#[test]
fn an_image_is_set_where_its_key_is_missing() {
    let new = StockImage::Proxy.at("1.35.0");
    let without = format!("# mine\n{}", patched("cluster: { proxy: { $patch: delete } }").unwrap());
    let in_braces = patched("cluster: { proxy: { image: { $patch: delete } } }").unwrap();
    let [without, in_braces] = [without, in_braces].map(|text| set_image(&text, StockImage::Proxy, &new).unwrap());
    assert!(without.starts_with("# mine\n"));
    for text in [without, in_braces] {
        assert_eq!(parse(&text).unwrap().config.cluster.proxy.image.as_ref(), Some(&new));
    }
}
