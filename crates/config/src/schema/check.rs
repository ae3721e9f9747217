//! Holding a document against its table.

use super::{Effect, Field, Shape};
use crate::MachineType;
use crate::cursor::Cursor;
use crate::yaml::{Node, Value};

/// Refuses unknown keys and values of the wrong type.
pub(crate) fn check(cursor: &Cursor, shape: Shape) {
    match shape {
        Shape::Text => drop(cursor.text()),
        Shape::Bool => drop(cursor.boolean()),
        Shape::Integer(max) => drop(cursor.integer::<u32>(0..=max.into())),
        Shape::Choice(values) => {
            if cursor.text().is_some_and(|text| !values.contains(&text)) {
                cursor.error(format_args!("expected one of: {}", values.join(", ")));
            }
        }
        Shape::Object => drop(cursor.map()),
        Shape::List(item) => cursor.items().iter().for_each(|cursor| check(cursor, *item)),
        Shape::Map(value) => cursor.entries().for_each(|(_, cursor)| check(&cursor, *value)),
        Shape::Record(_) => {
            for (entry, (name, child)) in cursor.map().iter().zip(cursor.entries()) {
                match shape.field(name) {
                    Some(field) => check(&child, field.shape),
                    None => cursor.name_of(entry).error(format_args!("unknown key{}", hint(name, shape))),
                }
            }
        }
    }
}

fn hint(name: &str, shape: Shape) -> String {
    if name == "$patch" {
        return "; it belongs in a patch, not in a whole config".to_owned();
    }
    // A key that fits one level down was probably not indented.
    match shape.fields().find(|field| field.shape.field(name).is_some()) {
        Some(parent) => format!("; does it belong under `{}`?", parent.name),
        None => nearest(name, shape.fields().map(|field| field.name)),
    }
}

/// A suggestion to append to a message, or nothing if no name is near.
pub(crate) fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> String {
    let typed: String = typed.chars().take(80).flat_map(char::to_lowercase).collect();
    names
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3).min(3))
        .min()
        .map(|(_, name)| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}

/// Warns once for each topmost key that asks for something and has no effect.
pub(crate) fn warn_of_unused(cursor: &Cursor, field: &Field, machine_type: MachineType) {
    let message = match field.effect {
        Effect::OnControlPlanes if machine_type == MachineType::Worker => "has no effect on a worker".to_owned(),
        Effect::Later("") => "has no effect in this release".to_owned(),
        Effect::Later(consequence) => format!("has no effect in this release: {consequence}"),
        Effect::Never(reason) => format!("has no effect: {reason}"),
        Effect::Refused(harm) => format!("a node refuses it in this release: {harm}"),
        Effect::Applied | Effect::OnControlPlanes => {
            let (records, shape) = match field.shape {
                Shape::List(item) => (cursor.items(), *item),
                shape => (vec![cursor.clone()], shape),
            };
            for record in records.iter().filter(|record| record.is_set()) {
                shape.fields().for_each(|field| warn_of_unused(&record.get(field.name), field, machine_type));
            }
            return;
        }
    };
    if cursor.node().is_some_and(|node| !asks_for_nothing(node, field)) {
        cursor.warn(message);
    }
}

pub(crate) fn asks_for_nothing(node: &Node, field: &Field) -> bool {
    match (&node.value, field.shape) {
        (Value::Null, _) => true,
        (_, Shape::Bool) => node.boolean() == Some(field.quiet == Some("true")),
        (Value::Plain(text) | Value::Text(text), _) => text.is_empty() || field.quiet == Some(text),
        (Value::List(items), _) => items.is_empty(),
        (Value::Map(entries), Shape::Record(_)) => {
            let is_header = |key: &str| ["apiVersion", "kind"].contains(&key);
            node.get("enabled").and_then(Node::boolean) == Some(false)
                || entries.iter().filter(|entry| !is_header(&entry.key)).all(|entry| {
                    field.shape.field(&entry.key).is_some_and(|field| asks_for_nothing(&entry.node, field))
                })
        }
        (Value::Map(entries), _) => entries.is_empty(),
    }
}
