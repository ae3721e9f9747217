//! The part of JSONPath that the columns of resource definitions use: `{.a.b}`, `{.a[0]}` and `{.a[*].b}`.

use serde_json::Value;

/// What `path` selects, as the text of a cell.
pub fn cell(spec: &Value, path: &str) -> String {
    let mut selected = vec![spec];
    for step in path.split(['{', '}', '.', '[', ']']).filter(|step| !matches!(*step, "" | "$" | "@")) {
        let children = selected.into_iter().flat_map(|value| match (value, step) {
            (Value::Array(items), "*") => items.iter().collect(),
            (Value::Array(items), _) => Vec::from_iter(step.parse().ok().and_then(|index: usize| items.get(index))),
            _ => Vec::from_iter(value.get(step)),
        });
        selected = children.collect();
    }
    selected.into_iter().map(text).collect::<Vec<_>>().join(",")
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_selects_keys_and_items_or_nothing() {
        let spec = serde_json::json!({ "up": true, "link": { "mtu": 1500 }, "peers": [{ "id": "a" }, { "id": "b" }], "dns": ["x", "y"] });
        for (path, expected) in [
            ("{.up}", "true"),
            ("{.link.mtu}", "1500"),
            ("{.peers[1].id}", "b"),
            ("{.peers[*].id}", "a,b"),
            ("{.dns}", "x,y"),
            ("{.link.speed}", ""),
            ("{.peers[2].id}", ""),
        ] {
            assert_eq!(super::cell(&spec, path), expected, "{path}");
        }
    }
}
