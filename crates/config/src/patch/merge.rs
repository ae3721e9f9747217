//! talosctl's strategic merge.

use std::collections::HashMap;

use crate::Errors;
use crate::schema::{Field, Merge, Shape, key};
use crate::yaml::{Node, Value};

pub(super) fn merge(target: &mut Node, patch: &Node, field: &Field) -> Result<(), Errors> {
    if is_unset(patch, field.shape) {
        return Ok(());
    }
    match (&mut target.value, &patch.value) {
        (Value::Map(_), Value::Map(new)) if new.is_empty() => {}
        _ if field.merge == Merge::Replace => *target = patch.clone(),
        (Value::Map(entries), Value::Map(new)) => {
            let known: HashMap<_, _> =
                entries.iter().enumerate().map(|(index, old)| (old.key.clone(), index)).collect();
            for entry in new {
                let (child, is_user_key) = match field.shape {
                    Shape::Map(value) => (key("", *value), true),
                    shape => shape.field(&entry.key).map_or((key("", Shape::Object), true), |field| (*field, false)),
                };
                match known.get(&entry.key) {
                    Some(index) if entry.node.integer() == Some(0) && zero_is_a_value(field.name, child.name) => {
                        entries[*index].node = entry.node.clone();
                    }
                    Some(index) => merge(&mut entries[*index].node, &entry.node, &child)?,
                    None if is_user_key || !entry.node.is_null() => entries.push(entry.clone()),
                    None => {}
                }
            }
        }
        (Value::List(items), Value::List(new)) => {
            let item_field = key("", if let Shape::List(item) = field.shape { *item } else { Shape::Object });
            let keys = if let Merge::ByKey(keys) = field.merge { keys } else { &[] };
            for item in new {
                match keys.iter().find_map(|key| items.iter().position(|old| agree_on(key, old, item))) {
                    Some(index) => merge(&mut items[index], item, &item_field)?,
                    None => items.push(item.clone()),
                }
            }
        }
        (Value::Null, _) | (Value::Plain(_) | Value::Text(_), Value::Plain(_) | Value::Text(_)) => {
            *target = patch.clone()
        }
        _ => return Err(Errors::one(patch.at, "the config holds another type of value here")),
    }
    Ok(())
}

/// talosctl cannot tell these from a key that was left out.
fn is_unset(node: &Node, shape: Shape) -> bool {
    match shape {
        Shape::Text | Shape::Choice(_) if node.text() == Some("") => true,
        Shape::Integer(_) if node.integer() == Some(0) => true,
        _ => node.is_null(),
    }
}

/// The numbers for which talosctl does tell 0 from a key that was left out.
fn zero_is_a_value(parent: &str, key: &str) -> bool {
    ["kubespan", "rings", "channels", "ZswapConfig"].contains(&parent) || (parent == "BondConfig" && key != "mtu")
}

fn agree_on(key: &str, old: &Node, new: &Node) -> bool {
    old.get(key).zip(new.get(key)).is_some_and(|(old, new)| !new.is_null() && old.to_json() == new.to_json())
}
