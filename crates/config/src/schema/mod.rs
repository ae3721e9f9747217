//! Every key of every document, as data: its type, whether it takes effect and how patches merge it.
//!
//! Checking, warnings and patching are all driven by these tables.

mod check;
mod cluster;
mod describe;
mod documents;
mod machine;
mod network;
mod storage;

pub(crate) use check::{asks_for_nothing, check, nearest, warn_of_unused};
pub use describe::{json_schema, reference};
pub use documents::{CORTEN_API_VERSION, KINDS, MAIN};

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Any scalar, as it is spelled.
    Text,
    Bool,
    /// From 0 to this.
    Integer(u32),
    Choice(&'static [&'static str]),
    /// A map that is not looked into.
    Object,
    List(&'static Shape),
    /// With keys of the user's choice.
    Map(&'static Shape),
    /// With known keys, in groups so that records can share some.
    Record(&'static [&'static [Field]]),
}

impl Shape {
    pub fn fields(self) -> impl Iterator<Item = &'static Field> {
        (if let Self::Record(groups) = self { groups } else { &[] }).iter().copied().flatten()
    }

    pub fn field(self, name: &str) -> Option<&'static Field> {
        self.fields().find(|field| field.name == name)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    /// It covers the keys beneath too.
    pub effect: Effect,
    /// The value that asks for what a node does anyway, and draws no warning. For a boolean, `false` unless set.
    pub quiet: Option<&'static str>,
    pub merge: Merge,
    /// For the reference, where a user needs more than the effect. Empty otherwise.
    pub note: &'static str,
    /// Whether diffs hide the value, and all beneath it.
    pub is_secret: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Applied,
    OnControlPlanes,
    /// Not in this release. The text, if any, says what happens instead.
    Later(&'static str),
    /// It has no meaning on Corten, for this reason.
    Never(&'static str),
    /// It is valid, but a node takes no config that adds it: going on without it would do this harm.
    Refused(&'static str),
}

/// What a strategic-merge patch does with a value that is already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Maps merge, lists append and scalars are overwritten.
    Deep,
    Replace,
    /// List items merge when they agree on one of these keys.
    ByKey(&'static [&'static str]),
}

/// A kind of document.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub api_version: &'static str,
    /// The whole document, under the kind's name.
    pub root: Field,
}

pub(crate) const fn key(name: &'static str, shape: Shape) -> Field {
    Field { name, shape, effect: Effect::Applied, quiet: None, merge: Merge::Deep, note: "", is_secret: false }
}

pub(crate) const fn text(name: &'static str) -> Field {
    key(name, Shape::Text)
}

const fn texts(name: &'static str) -> Field {
    key(name, Shape::List(&Shape::Text))
}

const fn text_map(name: &'static str) -> Field {
    key(name, Shape::Map(&Shape::Text))
}

const fn flag(name: &'static str) -> Field {
    key(name, Shape::Bool)
}

const fn number(name: &'static str) -> Field {
    key(name, Shape::Integer(u32::MAX))
}

const fn port(name: &'static str) -> Field {
    key(name, Shape::Integer(65535))
}

const fn object(name: &'static str) -> Field {
    key(name, Shape::Object)
}

const fn choice(name: &'static str, values: &'static [&'static str]) -> Field {
    key(name, Shape::Choice(values))
}

/// A key that holds these keys.
macro_rules! record {
    ($name:expr, $($field:expr),+ $(,)?) => {
        $crate::schema::key($name, $crate::schema::Shape::Record(const { &[&[$($field),+]] }))
    };
}

/// A key that holds a list of records.
macro_rules! records {
    ($name:expr, $($field:expr),+ $(,)?) => {
        $crate::schema::key($name, $crate::schema::Shape::List(const { &$crate::schema::record!("", $($field),+).shape }))
    };
}

pub(crate) use {record, records};

impl Field {
    const fn later(self) -> Self {
        self.later_so("")
    }

    const fn later_so(self, consequence: &'static str) -> Self {
        Self { effect: Effect::Later(consequence), ..self }
    }

    const fn never(self, reason: &'static str) -> Self {
        Self { effect: Effect::Never(reason), ..self }
    }

    const fn refused(self, harm: &'static str) -> Self {
        Self { effect: Effect::Refused(harm), ..self }
    }

    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    pub(crate) const fn secret(self) -> Self {
        Self { is_secret: true, ..self }
    }

    const fn on_control_planes(self) -> Self {
        Self { effect: Effect::OnControlPlanes, ..self }
    }

    const fn quiet(self, value: &'static str) -> Self {
        Self { quiet: Some(value), ..self }
    }

    const fn replaced(self) -> Self {
        Self { merge: Merge::Replace, ..self }
    }

    const fn merged_by(self, keys: &'static [&'static str]) -> Self {
        Self { merge: Merge::ByKey(keys), ..self }
    }
}

pub(crate) const fn key_pair(name: &'static str) -> Field {
    record!(name, text("crt"), text("key").secret()).replaced()
}
