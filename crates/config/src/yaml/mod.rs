//! A YAML tree that keeps positions, and scalars as they were spelled.
//!
//! What `1.10` or `0644` means depends on the key it is under, so scalars are typed only when they are read.

mod read;
mod write;

pub use read::MAX_CONFIG_BYTES;
pub(crate) use read::{Document, read, read_one, text};
pub(crate) use write::{write, write_json};

use serde_json::Value as Json;

use crate::Position;

#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    pub value: Value,
    pub at: Position,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Value {
    #[default]
    Null,
    /// An unquoted scalar: text, a number or a boolean.
    Plain(String),
    /// A scalar that can only be text.
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub at: Position,
    pub node: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Talos takes the YAML 1.1 words too, where a boolean is expected.
    pub fn boolean(&self) -> Option<bool> {
        let Value::Plain(text) = &self.value else { return None };
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        }
    }

    pub fn integer(&self) -> Option<i64> {
        let Value::Plain(text) = &self.value else { return None };
        integer(text)
    }

    pub fn items(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub fn entries(&self) -> &[Entry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.node)
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Plain(text) => resolve(text),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Node::to_json).collect(),
            Value::Map(entries) => entries.iter().map(|entry| (entry.key.clone(), entry.node.to_json())).collect(),
        }
    }
}

impl From<Json> for Node {
    fn from(json: Json) -> Self {
        let at = Position::default();
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(_) | Json::Number(_) => Value::Plain(json.to_string()),
            Json::String(text) => Value::Text(text),
            Json::Array(items) => Value::List(items.into_iter().map(Node::from).collect()),
            Json::Object(map) => {
                Value::Map(map.into_iter().map(|(key, json)| Entry { key, at, node: json.into() }).collect())
            }
        };
        Self { value, at }
    }
}

/// What a plain scalar is where no key says.
fn resolve(text: &str) -> Json {
    let float = || serde_json::Number::from_f64(text.parse().ok()?);
    match text {
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => integer(text).map(Into::into).or_else(float).map_or_else(|| text.into(), Json::Number),
    }
}

/// As Talos reads it: a leading zero means octal, and underscores are passed over.
fn integer(text: &str) -> Option<i64> {
    let (sign, rest) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |rest| (-1, rest));
    if !rest.starts_with(|c: char| c.is_ascii_digit()) || rest.contains(['+', '-']) {
        return None;
    }
    let digits = rest.replace('_', "");
    let (radix, digits) = [(16, "0x"), (8, "0o"), (2, "0b")]
        .into_iter()
        .find_map(|(radix, prefix)| Some((radix, digits.strip_prefix(prefix)?)))
        .unwrap_or((if digits.starts_with('0') { 8 } else { 10 }, &digits));
    i64::from_str_radix(digits, radix).ok().map(|number| sign * number)
}
