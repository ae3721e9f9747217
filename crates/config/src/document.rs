//! Telling a config's documents apart.

use std::collections::HashSet;

use crate::cursor::Cursor;
use crate::diagnostic::{Report, printable};
use crate::schema::{self, CORTEN_API_VERSION, KINDS, Kind, MAIN};
use crate::yaml::{self, Node};
use crate::{Errors, Position};

/// A document that turns Kubernetes off, as a patch or appended to a config.
pub const KUBERNETES_OFF: &str = "---\napiVersion: corten/v1\nkind: KubernetesConfig\nenabled: false\n";

/// A document of a known kind.
#[derive(Clone)]
pub(crate) struct Document {
    pub kind: &'static Kind,
    pub root: Node,
}

impl Document {
    /// Reports a document of no known kind.
    pub fn identify(root: Node, report: &Report) -> Option<Self> {
        let cursor = Cursor::root(&root, "", report);
        if !matches!(root.value, yaml::Value::Map(_)) {
            return cursor.refuse("expected a document of keys, such as `machine:`");
        }
        if root.get("kind").is_none() && root.get("apiVersion").is_none() {
            return Some(Self { kind: &MAIN, root });
        }
        let name = cursor.get("kind").required().text()?;
        let Some(kind) = KINDS.iter().find(|kind| kind.root.name == name) else {
            let hint = schema::nearest(name, KINDS.iter().map(|kind| kind.root.name));
            return cursor.get("kind").refuse(format_args!("unknown kind `{}`{hint}", printable(name)));
        };
        let document = Self { kind, root };
        let cursor = document.cursor(report);
        if cursor.get("apiVersion").text() != Some(kind.api_version) {
            cursor.get("apiVersion").error(format_args!("expected {}", kind.api_version));
        }
        if kind.root.shape.field("name").is_some() {
            cursor.get("name").required();
        }
        Some(document)
    }

    /// No two documents of a config share this: the kind and the name.
    pub fn identity(&self) -> (&'static str, Option<&str>) {
        (self.kind.root.name, self.root.get("name").and_then(Node::text))
    }

    pub fn is_main(&self) -> bool {
        self.kind.root.name.is_empty()
    }

    pub fn cursor<'a>(&'a self, report: &'a Report) -> Cursor<'a> {
        Cursor::root(&self.root, self.kind.root.name, report)
    }

    pub fn check(&self, report: &Report) {
        schema::check(&self.cursor(report), self.kind.root.shape);
    }
}

/// The documents of a whole config, with their keys and types checked.
pub(crate) fn load(bytes: &[u8], report: &Report) -> Result<Vec<Document>, Errors> {
    let found = yaml::read(bytes, report)?;
    if found.is_empty() {
        return Err(Errors::one(Position::default(), "the config is empty"));
    }
    let documents: Vec<_> = found.into_iter().filter_map(|found| Document::identify(found.root, report)).collect();
    let mut seen = HashSet::new();
    for document in &documents {
        document.check(report);
        if !seen.insert(document.identity()) {
            document.cursor(report).error(match document.identity() {
                ("", _) => "a second v1alpha1 document; merge it into the first with `osctl machineconfig patch`",
                (_, None) => "a second document of this kind; keep one",
                (_, Some(_)) => "a second document of this kind and name; keep one",
            });
        }
    }
    Ok(documents)
}

/// A config's text in two parts, since talosctl refuses kinds that it does not know.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Split {
    pub talos: String,
    /// The `corten/v1` documents. Empty when there are none.
    pub corten: String,
}

impl Split {
    /// One config again.
    pub fn join(&self) -> String {
        let mut text = self.talos.clone();
        if !self.corten.is_empty() {
            append_document(&mut text, &self.corten);
        }
        text
    }
}

/// Keeps each document's text with its comments. It checks only that the YAML is well formed.
pub fn split(bytes: &[u8]) -> Result<Split, Errors> {
    let (text, documents) = (yaml::text(bytes)?, yaml::read(bytes, &Report::default())?);
    let is_ours =
        |document: &yaml::Document| document.root.get("apiVersion").and_then(Node::text) == Some(CORTEN_API_VERSION);
    if !documents.iter().any(is_ours) {
        return Ok(Split { talos: text.to_owned(), corten: String::new() });
    }
    let line_start = |document: &yaml::Document| text[..document.offset].rfind(['\n', '\r']).map_or(0, |end| end + 1);
    let ends = documents.iter().skip(1).map(line_start).chain([text.len()]);
    let (mut split, mut start) = (Split::default(), 0);
    for (document, end) in documents.iter().zip(ends) {
        append_document(if is_ours(document) { &mut split.corten } else { &mut split.talos }, &text[start..end]);
        start = end;
    }
    Ok(split)
}

fn append_document(text: &mut String, document: &str) {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    if !text.is_empty() && !document.starts_with("---") {
        text.push_str("---\n");
    }
    // A directive such as `%YAML 1.2` is well formed only in its old place, and changes no value.
    text.extend(document.split_inclusive('\n').filter(|line| !line.starts_with('%')));
}
