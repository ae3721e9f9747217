//! A diff that is safe to print.

use std::collections::HashSet;
use std::time::Duration;

use super::Review;
use crate::document::Document;
use crate::schema::Shape;
use crate::yaml::{self, Node, Value};

const HIDDEN: &str = "******";
/// Past this, the diff is still right but not the shortest.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// In flags and free-form objects, whose keys the schema does not know.
const TELLING_WORDS: [&str; 7] = ["password", "passwd", "passphrase", "secret", "token", "credential", "key"];

impl Review {
    /// In unified form, and empty if only comments, layout or the order of keys differ. A secret shows as stars,
    /// marked if it is new.
    pub fn diff(&self) -> String {
        let mut known = HashSet::new();
        let old = redacted(&self.old, &mut |place, secret| {
            known.insert((place.to_owned(), secret.to_owned()));
            HIDDEN.to_owned()
        });
        let new = redacted(&self.new, &mut |place, secret| match known.contains(&(place.into(), secret.into())) {
            true => HIDDEN.to_owned(),
            false => format!("{HIDDEN} (new)"),
        });
        let diff = similar::TextDiff::configure().timeout(TIME_LIMIT).diff_lines(&old, &new);
        diff.unified_diff().to_string()
    }
}

/// From a secret's path and its text to what stands in for it.
type Cover<'a> = dyn FnMut(&str, &str) -> String + 'a;

fn redacted(documents: &[Document], cover: &mut Cover) -> String {
    let mut documents = documents.to_vec();
    documents.sort_by(|one, other| one.identity().cmp(&other.identity()));
    for document in &mut documents {
        let (kind, name) = document.identity();
        let place = format!("{kind}/{}", name.unwrap_or_default());
        redact(&mut document.root, document.kind.root.shape, &place, false, cover);
    }
    yaml::write(documents.iter().map(|document| &document.root))
}

fn redact(node: &mut Node, shape: Shape, place: &str, is_secret: bool, cover: &mut Cover) {
    let inner = if let Shape::List(inner) | Shape::Map(inner) = shape { *inner } else { Shape::Object };
    match &mut node.value {
        Value::Null => {}
        Value::Plain(text) | Value::Text(text) => {
            if (is_secret && !text.is_empty()) || holds_login(text) {
                node.value = Value::Text(cover(place, text));
            }
        }
        Value::List(items) => items.iter_mut().for_each(|item| redact(item, inner, place, is_secret, cover)),
        Value::Map(entries) => {
            // Clients write keys in their own order, and add or drop empty lists, which is no change.
            let is_empty_list = |node: &Node| matches!(&node.value, Value::List(items) if items.is_empty());
            entries.retain(|entry| shape.field(&entry.key).is_none() || !is_empty_list(&entry.node));
            let rank = |key: &str| shape.fields().position(|field| field.name == key);
            entries.sort_by_cached_key(|entry| (rank(&entry.key), entry.key.clone()));
            for entry in entries {
                let (shape, is_marked) = match shape.field(&entry.key) {
                    Some(field) => (field.shape, field.is_secret),
                    None => (inner, TELLING_WORDS.iter().any(|word| entry.key.to_lowercase().contains(word))),
                };
                redact(&mut entry.node, shape, &format!("{place}.{}", entry.key), is_secret || is_marked, cover);
            }
        }
    }
}

/// A URL with a user or a query, either of which can be a credential.
fn holds_login(text: &str) -> bool {
    text.split("://").skip(1).any(|rest| rest.contains('?') || rest.split('/').next().unwrap_or(rest).contains('@'))
}
