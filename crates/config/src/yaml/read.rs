//! Bytes to trees, within limits.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{Event, Marker, Options, Parser, ScalarStyle, StrInput, Tag};

use super::{Entry, Node, Value};
use crate::diagnostic::{Report, printable};
use crate::{Diagnostic, Errors, Position};

/// The largest config, patch, secrets bundle or client file.
pub const MAX_CONFIG_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 64;
/// These two count again whatever an anchor or an alias copies.
const MAX_VALUES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 4 * MAX_CONFIG_BYTES;

pub(crate) struct Document {
    pub root: Node,
    /// Where it starts in [`text`], in bytes.
    pub offset: usize,
}

pub(crate) fn text(bytes: &[u8]) -> Result<&str, Errors> {
    let refuse = |message: String| Errors::one(Position::default(), message);
    if bytes.len() > MAX_CONFIG_BYTES {
        return Err(refuse(format!("the file is larger than the limit of {} MiB", MAX_CONFIG_BYTES >> 20)));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| refuse(format!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1)))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// The documents that are not blank. A repeated key goes to `report`; any other fault ends the reading.
pub(crate) fn read(bytes: &[u8], report: &Report) -> Result<Vec<Document>, Errors> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    // Talos takes a closing bracket at the indentation of its key.
    options.strict_indentation = false;
    let text = text(bytes)?;
    let parser = Parser::new_from_str_with_options(text, options);
    let mut reader =
        Reader { text, parser, report, anchors: HashMap::new(), path: Vec::new(), values: 0, text_bytes: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(documents),
            (Event::DocumentStart { .. }, start) => {
                let (event, marker) = reader.next()?;
                let root = reader.node(event, position(&marker))?;
                if !root.is_null() {
                    documents.push(Document { root, offset: start.byte_offset().unwrap_or_default() });
                }
            }
            _ => {}
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    report: &'a Report,
    anchors: HashMap<usize, Node>,
    /// One step, `.key` or `[index]`, per level.
    path: Vec<String>,
    values: usize,
    text_bytes: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Marker), Errors> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, span.start)),
            Some(Err(error)) => Err(syntax_error(self.text, position(error.marker()), &error.info())),
            None => Err(Errors::one(Position::default(), "invalid YAML: the file ends early")),
        }
    }

    fn node(&mut self, event: Event<'a>, at: Position) -> Result<Node, Errors> {
        self.spend(event.scalar().map_or(0, |(text, _)| text.len()), self.path.len(), at)?;
        let is_text = match event.tag().map(Tag::core_suffix) {
            Some(Some("str")) => true,
            None | Some(Some("int" | "bool" | "float" | "null" | "seq" | "map")) => false,
            Some(_) => return Err(self.fault(at, "YAML tags are not supported; quote a value that starts with `!`")),
        };
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } if !is_text => match &*value {
                "" | "~" | "null" | "Null" | "NULL" => Value::Null,
                _ => Value::Plain(value.into_owned()),
            },
            Event::Scalar { value, .. } => Value::Text(value.into_owned()),
            Event::SequenceStart { .. } => self.list()?,
            Event::MappingStart { .. } => self.map()?,
            Event::Alias { anchor_id, .. } => {
                let target = self.anchors.get(&anchor_id).ok_or_else(|| self.fault(at, "an alias refers to itself"))?;
                let copy = target.clone();
                self.spend_on_copy(&copy, self.path.len(), at)?;
                copy.value
            }
            _ => return Err(self.fault(at, "invalid YAML: expected a value")),
        };
        let node = Node { value, at };
        if let Some(anchor) = anchor {
            self.spend_on_copy(&node, self.path.len(), at)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn child(&mut self, step: String, (event, marker): (Event<'a>, Marker)) -> Result<Node, Errors> {
        self.path.push(step);
        let node = self.node(event, position(&marker))?;
        self.path.pop();
        Ok(node)
    }

    fn list(&mut self) -> Result<Value, Errors> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Value::List(items)),
                item => items.push(self.child(format!("[{}]", items.len()), item)?),
            }
        }
    }

    fn map(&mut self) -> Result<Value, Errors> {
        let (mut entries, mut inherited, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
        loop {
            let key = match self.next()? {
                (Event::MappingEnd { .. }, _) => break,
                key => self.child(String::new(), key)?,
            };
            let name =
                key.text().ok_or_else(|| self.fault(key.at, "a key must be text; is a template left unfilled?"))?;
            let step = format!(".{}", printable(name));
            let value = self.next()?;
            let node = self.child(step.clone(), value)?;
            if matches!(&key.value, Value::Plain(name) if name == "<<") {
                let sources = if let Value::List(items) = node.value { items } else { vec![node] };
                for source in sources {
                    let Value::Map(source) = source.value else { return Err(self.fault(key.at, "`<<` takes maps")) };
                    inherited.extend(source);
                }
            } else if keys.insert(name.to_owned()) {
                entries.push(Entry { key: name.to_owned(), at: key.at, node });
            } else {
                self.report.error(self.diagnostic(&step, key.at, "the key appears twice; keep one"));
            }
        }
        entries.extend(inherited.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(Value::Map(entries))
    }

    fn spend_on_copy(&mut self, node: &Node, depth: usize, at: Position) -> Result<(), Errors> {
        let key_bytes: usize = node.entries().iter().map(|entry| entry.key.len()).sum();
        self.spend(key_bytes + node.text().map_or(0, str::len), depth, at)?;
        let mut children = node.items().iter().chain(node.entries().iter().map(|entry| &entry.node));
        children.try_for_each(|child| self.spend_on_copy(child, depth + 1, at))
    }

    fn spend(&mut self, text_bytes: usize, depth: usize, at: Position) -> Result<(), Errors> {
        self.values += 1;
        self.text_bytes += text_bytes;
        let limit = if depth > MAX_DEPTH {
            format!("{MAX_DEPTH} levels of nesting")
        } else if self.values > MAX_VALUES {
            format!("{MAX_VALUES} keys and values, with aliases expanded")
        } else if self.text_bytes > MAX_TEXT_BYTES {
            format!("{} MiB of text, with aliases expanded", MAX_TEXT_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Errors::one(at, format!("the file is past the limit of {limit}")))
    }

    fn diagnostic(&self, step: &str, at: Position, message: &str) -> Diagnostic {
        let path = self.path.concat() + step;
        Diagnostic { at, path: path.trim_start_matches('.').to_owned(), message: message.to_owned() }
    }

    fn fault(&self, at: Position, message: &str) -> Errors {
        Errors(vec![self.diagnostic("", at, message)])
    }
}

/// A no-break space, as copied from a web page, looks right and makes the parser fail some lines later.
fn syntax_error(text: &str, at: Position, cause: &str) -> Errors {
    let suspect = text.lines().take(at.line).position(|line| line.contains(":\u{a0}") || line.starts_with('\u{a0}'));
    let hint = suspect.map(|index| format!("; line {} has a no-break space where a space belongs", index + 1));
    Errors::one(at, format!("invalid YAML: {cause}{}", hint.unwrap_or_default()))
}

fn position(marker: &Marker) -> Position {
    Position { line: marker.line(), column: marker.col() + 1 }
}

/// For a file that holds a single document.
pub(crate) fn read_one(bytes: &[u8], report: &Report) -> Result<Node, Errors> {
    let mut documents = read(bytes, report)?.into_iter().map(|document| document.root);
    match (documents.next(), documents.next()) {
        (_, Some(second)) => Err(Errors::one(second.at, "a second document, in a file that holds one")),
        (first, None) => Ok(first.unwrap_or_default()),
    }
}
