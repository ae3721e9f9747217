//! Typed reading of a YAML tree. A getter reports a bad value and gives `None`, so that reading goes on.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::diagnostic::{Report, printable};
use crate::yaml::{Entry, Node, Value};
use crate::{Diagnostic, Object, Position};

/// A key, which may be absent from the file.
#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    node: Option<&'a Node>,
    path: String,
    /// A scalar's own position, a collection's key's, or for an absent key its parent's.
    at: Position,
    /// Something above has the wrong type and was reported, so nothing is said of what it lacks.
    orphaned: bool,
    report: &'a Report,
}

impl<'a> Cursor<'a> {
    pub fn root(node: &'a Node, path: &str, report: &'a Report) -> Self {
        Self { node: Some(node), path: path.to_owned(), at: node.at, orphaned: false, report }
    }

    /// `None` when the key is absent or null.
    pub fn node(&self) -> Option<&'a Node> {
        self.node.filter(|node| !node.is_null())
    }

    /// Talos writes an empty string for a value that is not set.
    pub fn is_set(&self) -> bool {
        self.node().is_some_and(|node| node.text() != Some(""))
    }

    pub fn error(&self, message: impl Display) {
        self.report.error(self.diagnostic(message));
    }

    pub fn warn(&self, message: impl Display) {
        self.report.warn(self.diagnostic(message));
    }

    pub fn refuse<T>(&self, message: impl Display) -> Option<T> {
        self.error(message);
        None
    }

    /// Reports the error of `result` against this key.
    pub fn accept<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|message| self.error(message)).ok()
    }

    /// For what an earlier release stored unchecked. In a stored config a fault drops this value, and not the config.
    pub fn alone<T>(&self, read: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        self.report.alone(|| read(self))
    }

    /// Like [`Self::list`], with each item read [`Self::alone`].
    pub fn each_alone<T>(&self, read: impl Fn(&Self) -> Option<T>) -> Vec<T> {
        self.items().iter().filter_map(|item| item.alone(|item| read(item.required()))).collect()
    }

    pub fn required(&self) -> &Self {
        if !self.is_set() && !self.orphaned {
            self.error("a value is required");
        }
        self
    }

    /// Follows keys separated by dots.
    pub fn get(&self, keys: &str) -> Self {
        keys.split('.').fold(self.clone(), |parent, key| match parent.map().iter().find(|entry| entry.key == key) {
            Some(entry) => parent.entry(entry),
            None => {
                let orphaned =
                    parent.orphaned || parent.node().is_some_and(|node| !matches!(node.value, Value::Map(_)));
                Self { node: None, path: parent.path_to(key), orphaned, ..parent }
            }
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Self)> {
        self.map().iter().map(|entry| (entry.key.as_str(), self.entry(entry)))
    }

    /// This key at the position of its name, for what is wrong with the name.
    pub fn name_of(&self, entry: &'a Entry) -> Self {
        Self { at: entry.at, ..self.entry(entry) }
    }

    /// Null items are passed over.
    pub fn items(&self) -> Vec<Self> {
        let items = self.expect("a list", |node| matches!(node.value, Value::List(_)).then(|| node.items()));
        let item = |(index, node): (usize, &'a Node)| Self::root(node, &format!("{}[{index}]", self.path), self.report);
        items.unwrap_or_default().iter().enumerate().filter(|(_, node)| !node.is_null()).map(item).collect()
    }

    /// The items that `read` accepts.
    pub fn list<T>(&self, read: impl Fn(&Self) -> Option<T>) -> Vec<T> {
        self.items().iter().filter_map(|item| read(item.required())).collect()
    }

    /// `None` for an empty string too.
    pub fn text(&self) -> Option<&'a str> {
        self.expect("text", Node::text).filter(|text| !text.is_empty())
    }

    pub fn string(&self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    pub fn boolean(&self) -> Option<bool> {
        self.expect("true or false, without quotes", Node::boolean)
    }

    pub fn is_true(&self) -> bool {
        self.boolean() == Some(true)
    }

    pub fn integer<T: TryFrom<i64>>(&self, range: RangeInclusive<i64>) -> Option<T> {
        let expected = format!("a whole number from {} to {}, without quotes", range.start(), range.end());
        self.expect(&expected, |node| node.integer().filter(|number| range.contains(number))?.try_into().ok())
    }

    /// Like [`Self::integer`], where Talos takes 0 as not set.
    pub fn nonzero<T: TryFrom<i64>>(&self, range: RangeInclusive<i64>) -> Option<T> {
        self.node().filter(|node| node.integer() != Some(0)).and_then(|_| self.integer(range))
    }

    pub fn object(&self) -> Option<Object> {
        self.node().map(|_| self.map().iter().map(|entry| (entry.key.clone(), entry.node.to_json())).collect())
    }

    pub fn parse_with<T, E: Display>(&self, parse: impl FnOnce(&'a str) -> Result<T, E>) -> Option<T> {
        self.accept(parse(self.text()?))
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Option<T> {
        self.parse_with(str::parse)
    }

    pub fn map(&self) -> &'a [Entry] {
        self.expect("a map of keys", |node| matches!(node.value, Value::Map(_)).then(|| node.entries()))
            .unwrap_or_default()
    }

    fn expect<T>(&self, expected: &str, read: impl FnOnce(&'a Node) -> Option<T>) -> Option<T> {
        read(self.node()?).or_else(|| self.refuse(format_args!("expected {expected}")))
    }

    fn entry(&self, entry: &'a Entry) -> Self {
        let at = if entry.node.text().is_some() { entry.node.at } else { entry.at };
        Self { node: Some(&entry.node), path: self.path_to(&entry.key), at, orphaned: false, report: self.report }
    }

    fn path_to(&self, key: &str) -> String {
        format!("{}{}{}", self.path, if self.path.is_empty() { "" } else { "." }, printable(key))
    }

    fn diagnostic(&self, message: impl Display) -> Diagnostic {
        Diagnostic { at: self.at, path: self.path.clone(), message: message.to_string() }
    }
}
