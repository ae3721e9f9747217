//! The tables as a JSON Schema and as a reference page.

use serde_json::{Value as Json, json};

use super::{Effect, Field, KINDS, Kind, MAIN, Merge, Shape, key};
use crate::review::needs_reboot;

const PREAMBLE: &str = "# Config reference

Every key of a [machine config](configuration.md), and how a node treats it. `[]` stands for each item of a list and
`*` for each key of a map. A key that is not here is refused. A row for a key that warns or is refused covers all
beneath it, and a value that asks for what a node does anyway draws no warning.

This page is the output of `osctl gen schema --format markdown`.
";

fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// A key has its parent's effect, unless that is to let it speak for itself.
fn inherit(parent: Effect, field: &Field) -> Effect {
    match (parent, field.effect) {
        (parent, Effect::Applied) => parent,
        (Effect::Applied | Effect::OnControlPlanes, own) => own,
        (parent, _) => parent,
    }
}

fn treatment(path: &str, field: &Field, effect: Effect) -> String {
    let mut text = match effect {
        Effect::Applied if needs_reboot(path) => "Takes effect with a reboot.".to_owned(),
        Effect::Applied => "Takes effect.".to_owned(),
        Effect::OnControlPlanes => "Takes effect on a control plane, and warns on a worker.".to_owned(),
        Effect::Later("") => "**Warns:** no effect in this release.".to_owned(),
        Effect::Later(consequence) => format!("**Warns:** no effect in this release, so {consequence}."),
        Effect::Never(reason) => format!("**Warns:** {reason}."),
        Effect::Refused(harm) => format!("**Refused** by a node in this release: {harm}."),
    };
    let merge = match field.merge {
        Merge::Deep => String::new(),
        Merge::Replace => "A patch replaces it whole.".to_owned(),
        Merge::ByKey(keys) => format!("A patch merges items by `{}`.", keys.join("` or `")),
    };
    for sentence in [field.note, &merge].into_iter().filter(|sentence| !sentence.is_empty()) {
        text.extend([" ", sentence]);
    }
    text
}

/// Draft 2020-12, for one document of a config. It checks names and types, not values.
pub fn json_schema() -> String {
    let definition = |kind: &Kind| {
        let (name, root) = (kind.root.name, &kind.root);
        let mut schema = field_schema(name, root, root.effect);
        if !name.is_empty() {
            schema["properties"]["apiVersion"] = json!({ "const": kind.api_version });
            schema["properties"]["kind"] = json!({ "const": name });
            let required = ["apiVersion", "kind", "name"].into_iter().filter(|key| root.shape.field(key).is_some());
            schema["required"] = required.collect();
        }
        schema
    };
    let names: Vec<_> = KINDS.iter().map(|kind| kind.root.name).collect();
    let choose = |name| {
        let is_named = json!({ "properties": { "kind": { "const": name } } });
        json!({ "if": is_named, "then": { "$ref": format!("#/$defs/{name}") } })
    };
    let definitions = KINDS.iter().map(|kind| (kind.root.name, definition(kind)));
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Corten machine config",
        "type": "object",
        "if": { "required": ["kind"] },
        "then": { "properties": { "kind": { "enum": names } }, "allOf": Json::from_iter(names.iter().map(choose)) },
        "else": { "$ref": "#/$defs/v1alpha1" },
        "$defs": Json::from_iter([("v1alpha1", definition(&MAIN))].into_iter().chain(definitions)),
    });
    format!("{schema:#}\n")
}

fn field_schema(path: &str, field: &Field, effect: Effect) -> Json {
    let mut schema = shape_schema(path, field.shape, effect);
    schema["description"] = treatment(path, field, effect).replace("**", "").into();
    schema
}

/// Null, like an empty text, means that a key is not set.
fn shape_schema(path: &str, shape: Shape, effect: Effect) -> Json {
    match shape {
        Shape::Text => json!({ "type": ["string", "number", "boolean", "null"] }),
        Shape::Bool => json!({ "enum": [true, false, null, "yes", "no", "on", "off"] }),
        Shape::Integer(max) => json!({ "type": ["integer", "null"], "minimum": 0, "maximum": max }),
        Shape::Choice(values) => {
            let values = values.iter().map(|value| json!(value));
            json!({ "enum": Json::from_iter(values.chain([json!(""), Json::Null])) })
        }
        Shape::Object => json!({ "type": ["object", "null"] }),
        Shape::List(item) => json!({ "type": ["array", "null"], "items": shape_schema(path, *item, effect) }),
        Shape::Map(value) => {
            json!({ "type": ["object", "null"], "additionalProperties": shape_schema(path, *value, effect) })
        }
        Shape::Record(_) => {
            let property =
                |field: &Field| (field.name, field_schema(&join(path, field.name), field, inherit(effect, field)));
            let properties = Json::from_iter(shape.fields().map(property));
            json!({ "type": ["object", "null"], "properties": properties, "additionalProperties": false })
        }
    }
}

/// In Markdown.
pub fn reference() -> String {
    let mut page = PREAMBLE.to_owned();
    let mut kinds: Vec<_> = KINDS.iter().collect();
    kinds.sort_by_key(|kind| kind.root.name);
    for Kind { api_version, root } in [&MAIN].into_iter().chain(kinds) {
        page += &match root.name {
            "" => format!("\n## {api_version}\n"),
            kind => format!("\n## {kind}\n\n`apiVersion: {api_version}`. {}\n", treatment(kind, root, root.effect)),
        };
        if takes_effect(root.effect) {
            page += "\n| Key | Type | Treatment |\n|---|---|---|\n";
            let keys = root.shape.fields().filter(|field| !["apiVersion", "kind"].contains(&field.name));
            keys.for_each(|field| add_rows(&mut page, field.name, field, inherit(root.effect, field)));
        }
    }
    page
}

fn takes_effect(effect: Effect) -> bool {
    matches!(effect, Effect::Applied | Effect::OnControlPlanes)
}

fn add_rows(page: &mut String, path: &str, field: &Field, effect: Effect) {
    let (inner_path, inner) = match field.shape {
        Shape::List(item) => (format!("{path}[]"), key("", *item)),
        Shape::Map(value) => (format!("{path}.*"), key("", *value)),
        _ => (path.to_owned(), *field),
    };
    let children: Vec<_> = inner.shape.fields().filter(|_| takes_effect(effect)).collect();
    if children.is_empty() || !field.note.is_empty() || field.merge != Merge::Deep {
        let treatment = treatment(path, field, effect).replace('|', "\\|");
        *page += &format!("| `{path}` | {} | {treatment} |\n", type_name(field.shape));
    }
    for child in children {
        add_rows(page, &join(&inner_path, child.name), child, inherit(effect, child));
    }
}

fn type_name(shape: Shape) -> String {
    match shape {
        Shape::Text => "text".to_owned(),
        Shape::Bool => "boolean".to_owned(),
        Shape::Integer(u32::MAX) => "integer".to_owned(),
        Shape::Integer(max) => format!("0 to {max}"),
        Shape::Choice(values) => format!("`{}`", values.join("`, `")),
        Shape::Object | Shape::Record(_) => "object".to_owned(),
        Shape::List(item) => format!("list of {}", type_name(*item)),
        Shape::Map(value) => format!("map of {}", type_name(*value)),
    }
}
