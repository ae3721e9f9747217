//! Changing one image in a config's own text, so that its comments and layout stay.

use serde_json::{Value, json};

use super::{Patch, patch};
use crate::diagnostic::Report;
use crate::yaml::{self, Node};
use crate::{Errors, ImageRef, Position, StockImage};

/// Sets the key that names this image, and no other. Comments are lost only where the key is not
/// written out plainly, as with an alias or a missing key inside `{}`.
pub fn set_image(config: &str, which: StockImage, image: &ImageRef) -> Result<String, Errors> {
    let (config, keys, image) = (yaml::text(config.as_bytes())?, which.key(), image.to_string());
    let change = keys.iter().rev().fold(json!(image), |inner, key| json!({ *key: inner }));
    let patched = patch(config.as_bytes(), &[Patch::parse(change.to_string().as_bytes())?])?;
    let means_the_same = |edited: &String| meaning(edited).is_some_and(|it| Some(it) == meaning(&patched));
    Ok(edit(config, &keys, &image).filter(means_the_same).unwrap_or(patched))
}

fn roots(text: &str) -> Option<impl Iterator<Item = Node>> {
    Some(yaml::read(text.as_bytes(), &Report::default()).ok()?.into_iter().map(|document| document.root))
}

fn meaning(text: &str) -> Option<Vec<Value>> {
    Some(roots(text)?.map(|root| root.to_json()).collect())
}

fn split_at(text: &str, at: Position) -> Option<(&str, &str)> {
    let line_start: usize = text.split_inclusive('\n').take(at.line.checked_sub(1)?).map(str::len).sum();
    let (column, _) = text[line_start..].char_indices().nth(at.column.checked_sub(1)?)?;
    Some(text.split_at(line_start + column))
}

fn edit(text: &str, mut keys: &[&str], value: &str) -> Option<String> {
    let main = roots(text)?.find(|root| root.get("kind").is_none())?;
    let mut node = &main;
    while let Some(child) = keys.first().and_then(|key| node.get(key)) {
        (node, keys) = (child, &keys[1..]);
    }
    if keys.is_empty() {
        let (before, rest) = split_at(text, node.at)?;
        return Some(before.to_owned() + &rest.replacen(node.text()?, value, 1));
    }
    // The keys that are missing go before the first of their siblings.
    let at = node.entries().first()?.at;
    let (before, rest) = split_at(text, at)?;
    let new_line = format!("{}{}", if text.contains("\r\n") { "\r\n" } else { "\n" }, " ".repeat(at.column - 1));
    let added = keys.iter().enumerate().map(|(depth, key)| format!("{}{key}:", "  ".repeat(depth)));
    Some(format!("{before}{} {value}{new_line}{rest}", added.collect::<Vec<_>>().join(&new_line)))
}
