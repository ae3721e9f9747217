//! Errors and warnings. They name keys and positions and never quote a value, which could be a secret.

use std::cell::RefCell;
use std::fmt;

/// Errors or warnings past this many are left out.
const MAX_DIAGNOSTICS: usize = 100;
const PASSED_OVER: &str = "is passed over";

/// A place in a file, counted from 1. The default, 0, is no place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub at: Position,
    /// Such as `machine.network.interfaces[0].mtu`. Outside `v1alpha1` it starts with the document's kind.
    pub path: String,
    pub message: String,
}

impl Diagnostic {
    /// Whether this warning about a stored config would be an error in a new one.
    pub fn is_passed_over(&self) -> bool {
        self.message.starts_with(PASSED_OVER)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.at != Position::default() {
            write!(f, "line {}, column {}: ", self.at.line, self.at.column)?;
        }
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&self.message)
    }
}

/// Everything that is wrong with a file, in the file's order. It prints one error a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Errors(pub Vec<Diagnostic>);

impl Errors {
    pub(crate) fn one(at: Position, message: impl Into<String>) -> Self {
        Self(vec![Diagnostic { at, path: String::new(), message: message.into() }])
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Errors {}

/// Collects diagnostics, keeping the first for each key.
#[derive(Default)]
pub(crate) struct Report {
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<Diagnostic>>,
    /// The config was accepted once, perhaps by a release that checked less.
    is_stored: bool,
}

impl Report {
    pub fn of_stored_config() -> Self {
        Self { is_stored: true, ..Self::default() }
    }

    /// See [`crate::cursor::Cursor::alone`].
    pub fn alone<T>(&self, read: impl FnOnce() -> Option<T>) -> Option<T> {
        if !self.is_stored {
            return read();
        }
        let earlier = self.errors.take();
        let value = read();
        let faults = self.errors.replace(earlier);
        let value = value.filter(|_| faults.is_empty());
        for fault in faults {
            self.warn(Diagnostic { message: format!("{PASSED_OVER}: {}", fault.message), ..fault });
        }
        value
    }

    pub fn error(&self, diagnostic: Diagnostic) {
        add(&mut self.errors.borrow_mut(), diagnostic);
    }

    pub fn warn(&self, diagnostic: Diagnostic) {
        add(&mut self.warnings.borrow_mut(), diagnostic);
    }

    /// `value` with the warnings, unless there was an error. Readers give `None` only after reporting one.
    pub fn finish<T>(&self, value: Option<T>) -> Result<(T, Vec<Diagnostic>), Errors> {
        let errors = sorted(self.errors.take());
        match value {
            Some(value) if errors.is_empty() => Ok((value, sorted(self.warnings.take()))),
            _ => Err(Errors(errors)),
        }
    }
}

fn add(list: &mut Vec<Diagnostic>, new: Diagnostic) {
    if list.len() <= MAX_DIAGNOSTICS && !list.iter().any(|old| old.at == new.at && old.path == new.path) {
        list.push(new);
    }
}

fn sorted(mut list: Vec<Diagnostic>) -> Vec<Diagnostic> {
    list.sort_by_key(|diagnostic| diagnostic.at);
    if let Some(last) = list.get_mut(MAX_DIAGNOSTICS) {
        *last = Diagnostic { at: Position::default(), path: String::new(), message: "and more".to_owned() };
    }
    list
}

/// A key, made safe to print. A slip such as `{token:abc}` puts a value in the key, so it ends at a separator.
pub(crate) fn printable(key: &str) -> String {
    let is_shown = |c: &char| !c.is_whitespace() && !":=".contains(*c);
    let shown: String = key.chars().take(80).take_while(is_shown).collect();
    format!("{}{}", shown.escape_debug(), if shown.len() < key.len() { "..." } else { "" })
}
