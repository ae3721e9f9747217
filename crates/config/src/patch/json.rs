//! RFC 6902 patches.

use json_patch::PatchOperation;
use serde_json::Value as Json;

use super::Step;
use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::document::Document;
use crate::yaml::{self, Node, Value};
use crate::{Diagnostic, Errors, Position};

/// JSON would respell a plain `1.10` or `0644`, so such a scalar crosses it as text behind this mark.
/// A YAML file can hold the mark only as an escape, and no key of a config has a use for it.
const SPELLED: char = '\u{ffff}';

pub(super) fn operations(list: &Node, report: &Report) -> Vec<Step> {
    Cursor::root(list, "", report).list(|item| {
        let node = item.node()?;
        // serde's message could quote a value.
        let message = "expected an RFC 6902 operation: `op`, a `path` that starts with `/`, and `value` or `from`";
        let operation = item.accept(serde_json::from_value(to_json(node)).map_err(|_| message))?;
        Some(Step::Json { operation, at: node.at })
    })
}

pub(super) fn apply(documents: &mut [Document], operation: &PatchOperation, at: Position) -> Result<(), Errors> {
    let Some(main) = documents.iter_mut().find(|document| document.is_main()) else {
        return Err(Errors::one(at, "the config has no v1alpha1 document to patch"));
    };
    let mut json = to_json(&main.root);
    json_patch::patch(&mut json, std::slice::from_ref(operation)).map_err(|error| {
        Errors(vec![Diagnostic {
            at,
            path: error.path.as_str().escape_debug().to_string(),
            message: error.kind.to_string(),
        }])
    })?;
    let mut root = Node::from(json);
    restore(&mut root);
    // Reading the result back holds `copy` to the limits of a file, and finds unknown keys.
    let report = Report::default();
    let read_back = yaml::read_one(yaml::write([&root]).as_bytes(), &report).and_then(|root| {
        main.root = root;
        main.check(&report);
        report.finish(Some(())).map(drop)
    });
    read_back.map_err(|errors| Errors(errors.0.into_iter().map(|error| Diagnostic { at, ..error }).collect()))
}

fn to_json(node: &Node) -> Json {
    match &node.value {
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => entries.iter().map(|entry| (entry.key.clone(), to_json(&entry.node))).collect(),
        Value::Plain(text) => match node.to_json() {
            Json::String(_) if node.boolean().is_none() => text.as_str().into(),
            json if json.to_string().eq(text) => json,
            _ => format!("{SPELLED}{text}").into(),
        },
        _ => node.to_json(),
    }
}

fn restore(node: &mut Node) {
    match &mut node.value {
        Value::List(items) => items.iter_mut().for_each(restore),
        Value::Map(entries) => entries.iter_mut().for_each(|entry| restore(&mut entry.node)),
        Value::Text(text) => {
            if let Some(spelling) = text.strip_prefix(SPELLED) {
                node.value = Value::Plain(spelling.to_owned());
            }
        }
        _ => {}
    }
}
