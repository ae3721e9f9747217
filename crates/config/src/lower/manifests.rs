//! The manifests that a config puts into its cluster.

use std::collections::BTreeMap;

use corten_pki::Secret;
use serde_json::Value;
use url::Url;

use super::values::line;
use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::{Errors, Manifests, RemoteManifest, yaml};

/// The documents of a manifest, with each `List` replaced by its items. Each has an `apiVersion`, a `kind` and a name.
pub fn manifest_objects(bytes: &[u8]) -> Result<Vec<Value>, Errors> {
    let mut objects = Vec::new();
    // Charts often repeat a key, and kubectl takes the last.
    for document in yaml::read(bytes, &Report::default())? {
        let mut object = document.root.to_json();
        let is_list = object["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) && object["items"].is_array();
        let items =
            if is_list { serde_json::from_value(object["items"].take()).unwrap_or_default() } else { vec![object] };
        for item in items {
            let is_step = |text: &str| !["", ".", ".."].contains(&text) && !text.contains(['/', '%', '?', '#', ' ']);
            let has = |value: &Value| value.as_str().is_some_and(is_step);
            let has_version = item["apiVersion"].as_str().is_some_and(|version| version.splitn(2, '/').all(is_step));
            let namespace = item["metadata"]["namespace"].as_str().filter(|name| !name.is_empty());
            let annotations = &item["metadata"]["annotations"];
            if !(has_version && has(&item["kind"]) && has(&item["metadata"]["name"]) && namespace.is_none_or(is_step))
                || !(annotations.is_null() || annotations.is_object())
            {
                let expected = "expected a Kubernetes object, with apiVersion, kind and a valid metadata.name";
                return Err(Errors::one(document.root.at, expected));
            }
            objects.push(item);
        }
    }
    Ok(objects)
}

pub(super) fn manifests(cluster: &Cursor) -> Manifests {
    let (cni, cloud) = (cluster.get("network.cni"), cluster.get("externalCloudProvider"));
    let headers = cluster.get("extraManifestHeaders");
    let headers = headers.entries().filter_map(|(name, value)| value.alone(|value| header(name, value))).collect();
    let lists = [
        (
            cni.get("urls"),
            (cni.get("name").text() != Some("custom")).then_some("cni.name is not `custom`"),
            BTreeMap::new(),
        ),
        (cloud.get("manifests"), (!cloud.get("enabled").is_true()).then_some("`enabled` is not true"), BTreeMap::new()),
        (cluster.get("extraManifests"), None, headers),
    ];
    let mut remote = Vec::<RemoteManifest>::new();
    for (list, unused, headers) in lists {
        for url in list.each_alone(url) {
            match unused {
                Some(reason) => list.warn(format_args!("has no effect: {reason}")),
                None if remote.iter().any(|earlier| earlier.url == url) => {}
                None => remote.push(RemoteManifest { url, headers: headers.clone() }),
            }
        }
    }
    // A patch appends, so the last of a name is the one that is meant.
    let mut inline = Vec::<(String, Secret)>::new();
    for (name, contents) in cluster.get("inlineManifests").each_alone(inline_manifest) {
        inline.retain(|(earlier, _)| *earlier != name);
        inline.push((name, contents));
    }
    Manifests { inline, remote }
}

fn url(item: &Cursor) -> Option<Url> {
    item.parse_with(|text| {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.ok_or("expected an http or https URL")
    })
}

fn header(name: &str, value: &Cursor) -> Option<(String, Secret)> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return value.refuse("expected a header's name as the key");
    }
    Some((name.to_owned(), Secret::new(line(value))))
}

fn inline_manifest(item: &Cursor) -> Option<(String, Secret)> {
    let (name, contents) = (line(item.get("name").required()), item.get("contents"));
    let text = contents.text().unwrap_or_default();
    if let Err(errors) = manifest_objects(text.as_bytes()) {
        contents.warn(format_args!("cannot be applied; within it, {errors}"));
    }
    Some((name, Secret::new(text)))
}
