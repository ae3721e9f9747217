//! Trees to text. A serde serialiser would respell plain scalars, turning a version `1.10` into `1.1`.

use super::{Node, Value, resolve};

const INDENT: usize = 2;

pub(crate) fn write<'a>(documents: impl IntoIterator<Item = &'a Node>) -> String {
    let document = |root| {
        let mut out = String::new();
        write_node(&mut out, root, 0);
        out
    };
    documents.into_iter().map(document).collect::<Vec<_>>().join("---\n")
}

/// One document, in which a null value leaves its key out.
pub(crate) fn write_json(json: serde_json::Value) -> String {
    fn drop_nulls(node: &mut Node) {
        if let Value::Map(entries) = &mut node.value {
            entries.retain(|entry| !entry.node.is_null());
            entries.iter_mut().for_each(|entry| drop_nulls(&mut entry.node));
        }
    }
    let mut root = Node::from(json);
    drop_nulls(&mut root);
    write([&root])
}

/// Writes from the current column, which is `indent` for a collection with content, to the end of a line.
fn write_node(out: &mut String, node: &Node, indent: usize) {
    let margin = " ".repeat(indent);
    match &node.value {
        Value::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                out.extend([if index == 0 { "" } else { &margin }, "- "]);
                write_node(out, item, indent + INDENT);
            }
        }
        Value::Map(entries) if !entries.is_empty() => {
            for (index, entry) in entries.iter().enumerate() {
                out.extend([if index == 0 { "" } else { &margin }, &scalar(&entry.key), ":"]);
                if entry.node.items().is_empty() && entry.node.entries().is_empty() {
                    out.push(' ');
                } else {
                    out.extend(["\n", &" ".repeat(indent + INDENT)]);
                }
                write_node(out, &entry.node, indent + INDENT);
            }
        }
        Value::List(_) => out.push_str("[]\n"),
        Value::Map(_) => out.push_str("{}\n"),
        Value::Null => out.push_str("null\n"),
        Value::Plain(text) if node.boolean().is_some() || !resolve(text).is_string() => out.extend([text, "\n"]),
        Value::Plain(text) | Value::Text(text) if fits_block(text) => {
            out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
            for line in text.lines() {
                out.extend([if line.is_empty() { "" } else { &margin }, line, "\n"]);
            }
        }
        Value::Plain(text) | Value::Text(text) => out.extend([&scalar(text), "\n"]),
    }
}

/// Whether a literal block holds the text without indentation or chomping hints.
fn fits_block(text: &str) -> bool {
    text.contains('\n')
        && text.starts_with(|c: char| c.is_ascii_graphic())
        && !text.ends_with("\n\n")
        && text.chars().all(|c| c == '\n' || !needs_escape(c))
}

/// Quotes whatever some YAML 1.1 or 1.2 reader would not take as this text.
fn scalar(text: &str) -> String {
    const WORDS: [&str; 9] = ["true", "false", "yes", "no", "y", "n", "on", "off", "null"];
    let could_be_number_or_date = text.starts_with(|c: char| c.is_ascii_digit())
        && text.matches('.').count() < 2
        && text.chars().all(|c| c.is_ascii_hexdigit() || "xXoOtTzZ_.:+-".contains(c));
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+=:@".contains(c))
        && !text.ends_with(':')
        && !could_be_number_or_date
        && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain {
        return text.to_owned();
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            '\n' => quoted.push_str("\\n"),
            _ if needs_escape(c) => quoted.push_str(&format!("\\u{:04x}", u32::from(c))),
            _ => quoted.push(c),
        }
    }
    quoted + "\""
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value as Json;

    use crate::diagnostic::Report;
    use crate::yaml::{Node, read, write};

    fn json() -> impl Strategy<Value = Json> {
        let text =
            || prop_oneof!["[a0-9 \n\t\r:#'\"\\\\.e_~<|-]{0,8}", "[a \n#-]{0,8}", "(?s).{0,4}", "(null|no|<<|0x1)"];
        let leaf = prop_oneof![Just(Json::Null), any::<bool>().prop_map(Json::from), any::<i32>().prop_map(Json::from)];
        prop_oneof![1 => leaf, 4 => text().prop_map(Json::from)].prop_recursive(3, 20, 4, move |inner| {
            let map = prop::collection::vec((text(), inner.clone()), 0..4).prop_map(Json::from_iter);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Json::from), map]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_written_reads_back(value in json()) {
            let value = serde_json::json!({ "key": value });
            let text = write([&Node::from(value.clone())]);
            prop_assert_eq!(read(text.as_bytes(), &Report::default()).unwrap()[0].root.to_json(), value);
        }
    }
}
