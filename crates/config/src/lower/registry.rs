//! `machine.registries` and the documents that replace it. Where both name a host, the document wins.

use std::collections::BTreeMap;

use corten_pki::{Certificate, Identity, PrivateKey, Secret};
use url::Url;

use super::Documents;
use super::values::line;
use crate::cursor::Cursor;
use crate::model::registry_api;
use crate::{ANY_REGISTRY, Mirror, Registries, RegistryAuth, RegistryTls, keys};

pub(super) fn registries(cursor: &Cursor, documents: &Documents) -> Registries {
    let mut registries = Registries::default();
    for (name, entry) in cursor.get("mirrors").entries() {
        let override_path = entry.get("overridePath").is_true();
        let endpoints = entry.get("endpoints").list(|url| endpoint(url, override_path));
        insert(&mut registries.mirrors, mirrored(name, &entry), mirror(&entry, endpoints), &entry);
    }
    for (name, entry) in cursor.get("config").entries() {
        let host = host(name, &entry);
        insert(&mut registries.tls, host.clone(), tls(&entry.get("tls")), &entry);
        insert(&mut registries.auth, host, auth(&entry.get("auth")), &entry);
    }

    let named = |kind| documents.of_kind(kind).filter_map(|it| Some((it.get("name").text()?, it.get("name"), it)));
    for (name, at, document) in named("RegistryMirrorConfig") {
        let read = |item: &Cursor| endpoint(item.get("url").required(), item.get("overridePath").is_true());
        let endpoints = document.get("endpoints").list(read);
        insert(&mut registries.mirrors, mirrored(name, &at), mirror(&document, endpoints), &at);
    }
    for (name, at, document) in named("RegistryTLSConfig") {
        insert(&mut registries.tls, host(name, &at), tls(&document), &at);
    }
    for (name, at, document) in named("RegistryAuthConfig") {
        insert(&mut registries.auth, host(name, &at), auth(&document), &at);
    }
    for document in documents.of_kind("TrustedRootsConfig") {
        registries.trusted_roots.extend(certificates(document.get("certificates").required()));
    }
    registries
}

fn insert<T>(settings: &mut BTreeMap<String, T>, host: Option<String>, value: Option<T>, at: &Cursor) {
    if host.zip(value).is_some_and(|(host, value)| settings.insert(host, value).is_some()) {
        at.warn("this replaces what the config says elsewhere about the same host");
    }
}

fn host(name: &str, at: &Cursor) -> Option<String> {
    match registry_api(name) {
        Some(_) => Some(name.to_ascii_lowercase()),
        None => at.refuse("expected a host and an optional port, such as registry.example.com:5000"),
    }
}

fn mirrored(name: &str, at: &Cursor) -> Option<String> {
    if name == ANY_REGISTRY { Some(name.to_owned()) } else { host(name, at) }
}

fn mirror(cursor: &Cursor, endpoints: Vec<Url>) -> Option<Mirror> {
    let skip_fallback = cursor.get("skipFallback").is_true();
    if cursor.get("endpoints").items().is_empty() {
        return cursor.get("endpoints").refuse("a mirror needs at least one endpoint");
    }
    Some(Mirror { endpoints: super::values::distinct(endpoints), skip_fallback })
}

fn endpoint(cursor: &Cursor, override_path: bool) -> Option<Url> {
    cursor.parse_with(|text| {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or("expected a URL, such as https://mirror.example.com:5000")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a URL cannot hold credentials; put them in a RegistryAuthConfig");
        }
        if url.query().is_some() || url.fragment().is_some() || registry_api(url.authority()).is_none() {
            return Err("expected only a scheme, a host, a port and a path");
        }
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(&if override_path || path.ends_with("/v2") { path + "/" } else { path + "/v2/" });
        Ok(url)
    })
}

/// `machine.registries` holds PEM in base64 and the documents hold it as it is. Either is taken for both.
fn pem(cursor: &Cursor) -> Option<Vec<u8>> {
    let text = cursor.text()?;
    if text.contains("-----BEGIN") { Some(text.into()) } else { keys::decode(cursor) }
}

fn certificates(cursor: &Cursor) -> Vec<Certificate> {
    pem(cursor).and_then(|pem| cursor.accept(Certificate::all_from_pem(pem))).unwrap_or_default()
}

fn client_identity(cursor: &Cursor) -> Option<Identity> {
    cursor.node()?;
    let (crt, key) = (cursor.get(if cursor.get("cert").is_set() { "cert" } else { "crt" }), cursor.get("key"));
    if cursor.get("cert").is_set() && cursor.get("crt").is_set() {
        return cursor.refuse("expected only one of `cert` and `crt`");
    }
    let certificate = pem(crt.required()).and_then(|pem| crt.accept(Certificate::from_pem(pem)));
    let private_key = pem(key.required()).and_then(|pem| key.accept(PrivateKey::from_pem(pem)));
    key.accept(Identity::new(certificate?, private_key?))
}

fn tls(cursor: &Cursor) -> Option<RegistryTls> {
    let tls = RegistryTls {
        cas: certificates(&cursor.get("ca")),
        client_identity: client_identity(&cursor.get("clientIdentity")),
        insecure_skip_verify: cursor.get("insecureSkipVerify").is_true(),
    };
    (tls != RegistryTls::default()).then_some(tls)
}

fn auth(cursor: &Cursor) -> Option<RegistryAuth> {
    let [username, password, joined, token] =
        ["username", "password", "auth", "identityToken"].map(|key| cursor.get(key));
    let has_password = username.is_set() || password.is_set();
    if [has_password, joined.is_set(), token.is_set()].into_iter().filter(|is_set| *is_set).count() > 1 {
        return cursor.refuse("expected only one of `username` with `password`, `auth` and `identityToken`");
    }
    if has_password {
        let (name, password) = (line(username.required()), Secret::new(line(password.required())));
        if name.contains(':') {
            return username.refuse("HTTP cannot carry a user name with a colon");
        }
        Some(RegistryAuth::Password { username: name, password })
    } else if joined.is_set() {
        let text = String::from_utf8(keys::decode(&joined)?).unwrap_or_default();
        // `echo user:password | base64` encodes a line break too.
        match text.trim_end_matches(['\r', '\n']).split_once(':') {
            Some((name, password)) => {
                Some(RegistryAuth::Password { username: name.to_owned(), password: Secret::new(password) })
            }
            None => joined.refuse("expected `username:password` in base64"),
        }
    } else {
        token.is_set().then(|| RegistryAuth::IdentityToken(Secret::new(line(&token))))
    }
}
