//! What taking one config in place of another would mean.

mod diff;
mod impact;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub(crate) use impact::needs_reboot;
use serde_json::Value as Json;

use crate::Errors;
use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::document::{self, Document};
use crate::schema::{self, Effect, Field, Shape};
use crate::yaml::Node;

/// Two configs, compared by their documents: the model leaves out keys that have no effect, and holds secrets.
pub struct Review {
    old: Vec<Document>,
    new: Vec<Document>,
    /// Paths in `v1alpha1` down to the first list or map, and the kinds of other documents.
    changed: BTreeSet<String>,
}

/// It checks nothing: a config that an earlier release took must still be replaceable.
fn load(text: &str) -> Result<Vec<Document>, Errors> {
    document::load(text.as_bytes(), &Report::default())
}

impl Review {
    /// `old` is `None` for a node's first config.
    pub fn new(old: Option<&str>, new: &str) -> Result<Self, Errors> {
        let (old, new) = (old.map(load).transpose()?.unwrap_or_default(), load(new)?);
        let (before, after) = (settings(&old), settings(&new));
        let changed = before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
        Ok(Self { changed: changed.map(|(path, _)| path.clone()).collect(), old, new })
    }

    pub fn changes_nothing(&self) -> bool {
        self.changed.is_empty()
    }

    /// The keys that a node refuses. One that it already runs with, from a release that only warned, may stay.
    pub fn check_refused_keys(&self) -> Result<(), Errors> {
        let (report, mut known) = (Report::default(), Vec::new());
        for document in &self.old {
            let mut remember = |_: &Cursor, _, setting| known.push(setting);
            find_refused(&document.cursor(&Report::default()), &document.kind.root, &mut remember);
        }
        for document in &self.new {
            find_refused(&document.cursor(&report), &document.kind.root, &mut |cursor, harm, setting| {
                if !known.contains(&setting) {
                    cursor.error(format_args!("this release cannot give it effect, and {harm}; remove it"));
                }
            });
        }
        report.finish(Some(())).map(drop)
    }

    /// The static addresses that only the new config gives the node.
    pub fn new_addresses(&self) -> Vec<IpAddr> {
        let [old, new] = [&self.old, &self.new].map(|documents| {
            let mut addresses = BTreeSet::new();
            for document in documents {
                let network = document.root.get("machine").and_then(|machine| machine.get("network"));
                let interfaces = network.and_then(|network| network.get("interfaces")).map_or(&[][..], Node::items);
                let vlans = interfaces.iter().filter_map(|interface| interface.get("vlans")).flat_map(Node::items);
                addresses.extend(interfaces.iter().chain(vlans).chain([&document.root]).flat_map(link_addresses));
            }
            addresses
        });
        new.difference(&old).copied().collect()
    }
}

fn link_addresses(link: &Node) -> impl Iterator<Item = IpAddr> {
    let listed = link.get("addresses").map_or(&[][..], Node::items);
    let written = listed.iter().map(|item| item.get("address").unwrap_or(item)).chain(link.get("cidr"));
    written.filter_map(|node| node.text()?.split('/').next()?.parse().ok())
}

/// By path and, for a document, its name.
type Settings = BTreeMap<(String, String), Json>;

fn settings(documents: &[Document]) -> Settings {
    fn add(settings: &mut Settings, path: &str, node: &Node, shape: Shape) {
        if let Shape::Record(_) = shape {
            for (field, child) in shape.fields().filter_map(|field| Some((field, node.get(field.name)?))) {
                add(settings, format!("{path}.{}", field.name).trim_start_matches('.'), child, field.shape);
            }
        } else if node.text().is_some_and(|text| !text.is_empty()) || node.items().len() + node.entries().len() > 0 {
            settings.insert((path.to_owned(), String::new()), spelled(node));
        }
    }
    let mut settings = Settings::new();
    for document in documents {
        match document.identity() {
            ("", _) => add(&mut settings, "", &document.root, document.kind.root.shape),
            (kind, name) => {
                settings.insert((kind.to_owned(), name.unwrap_or_default().to_owned()), spelled(&document.root));
            }
        }
    }
    settings
}

/// With every scalar as text, so that `1.10` differs from `1.1` and `2` does not from `"2"`.
fn spelled(node: &Node) -> Json {
    match (node.text(), node.entries()) {
        (Some(text), _) => text.into(),
        (None, []) => node.items().iter().map(spelled).collect(),
        (None, entries) => entries.iter().map(|entry| (entry.key.clone(), spelled(&entry.node))).collect(),
    }
}

fn find_refused(cursor: &Cursor, field: &Field, found: &mut impl FnMut(&Cursor, &'static str, (&'static str, Json))) {
    let Some(node) = cursor.node() else { return };
    match (field.effect, field.shape) {
        (Effect::Refused(harm), _) if !schema::asks_for_nothing(node, field) => {
            found(cursor, harm, (field.name, spelled(node)));
        }
        (Effect::Refused(_), _) => {}
        (_, Shape::List(item)) => {
            cursor.items().iter().for_each(|cursor| find_refused(cursor, &schema::key("", *item), found));
        }
        (_, shape) => shape.fields().for_each(|field| find_refused(&cursor.get(field.name), field, found)),
    }
}
