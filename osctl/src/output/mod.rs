//! Standard output. Text from a node passes through here, so that it cannot drive the terminal.

mod table;

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use serde_json::Value;

pub use table::Table;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Yaml,
}

#[derive(Clone, Copy, clap::Args)]
pub struct FormatOption {
    /// The format. json and yaml give one document for each item
    #[arg(short, long, value_enum, default_value_t, value_name = "FORMAT")]
    pub output: Format,
}

/// Ends the program quietly when the reader has had enough, as in `osctl logs etcd | head`.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(escape(text).as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => outcome.context("writing the output"),
    }
}

/// Items that print as the rows of a table, or as a document each.
pub struct Listing {
    format: Format,
    table: Table,
    documents: String,
}

impl Listing {
    pub fn new<H: AsRef<str>>(format: Format, headings: impl IntoIterator<Item = H>) -> Listing {
        Listing { format, table: Table::new(headings), documents: String::new() }
    }

    pub fn push<C: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = C>, item: &Value) -> Result<()> {
        match self.format {
            Format::Table => self.table.push(cells),
            Format::Json => writeln!(self.documents, "{item:#}")?,
            Format::Yaml => write!(self.documents, "---\n{}", serde_saphyr::to_string(item)?)?,
        }
        Ok(())
    }

    /// Prints the items pushed since the last call.
    pub fn print(&mut self) -> Result<()> {
        match self.format {
            Format::Table => print(&self.table.take()),
            Format::Json | Format::Yaml => print(&std::mem::take(&mut self.documents)),
        }
    }

    /// Prints the last items. When every node failed, it leaves out the lone headings.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        if outcome.is_ok() || self.table.has_items() || !self.documents.is_empty() {
            self.print()?;
        }
        outcome
    }
}

/// Writes control characters other than line feed and tab as `\u001b`, which JSON and quoted YAML read back.
pub fn escape(text: &str) -> Cow<'_, str> {
    escape_where(text, |character| character.is_control() && !matches!(character, '\n' | '\t'))
}

/// Like [`escape`], for text that must stay on one line.
pub fn escape_line(text: &str) -> Cow<'_, str> {
    escape_where(text, char::is_control)
}

fn escape_where(text: &str, is_unsafe: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

/// A time from a node, in RFC 3339.
pub fn time(timestamp: Option<prost_types::Timestamp>) -> Option<String> {
    Some(jiff::Timestamp::from_second(timestamp?.seconds).ok()?.to_string())
}

/// How long ago a time from a node was, in its two largest units.
pub fn age(timestamp: Option<prost_types::Timestamp>) -> String {
    let Some(timestamp) = timestamp else { return String::new() };
    match jiff::Timestamp::now().as_second().saturating_sub(timestamp.seconds).max(0) {
        seconds @ ..60 => format!("{seconds}s ago"),
        seconds @ ..3600 => format!("{}m{}s ago", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h{}m ago", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{}h ago", seconds / 86400, seconds % 86400 / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_json_and_yaml_hold_no_control_character_and_read_back_the_same() {
        for code in (0..0xa0).filter_map(char::from_u32) {
            for text in [format!("a{code}b"), format!("one\n{code}two\n")] {
                let item = serde_json::json!({ "text": text });
                let json = escape(&item.to_string()).into_owned();
                let yaml = escape(&serde_saphyr::to_string(&item).unwrap()).into_owned();
                assert!(!(json.clone() + &yaml).contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
                assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), item);
                assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), item, "{yaml}");
            }
        }
    }
}
