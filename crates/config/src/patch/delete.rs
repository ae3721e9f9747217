//! `$patch: delete`.

use crate::diagnostic::{Report, printable};
use crate::document::Document;
use crate::schema::Shape;
use crate::yaml::{Entry, Node, Value};
use crate::{Diagnostic, Errors, Position};

const DIRECTIVE: &str = "$patch";

/// What to take out of a document. With no steps, the document itself.
#[derive(Clone)]
pub(super) struct Deletion {
    steps: Vec<Step>,
    at: Position,
}

#[derive(Clone)]
enum Step {
    Key(String),
    /// The list item that has these entries.
    Item(Vec<Entry>),
}

/// Takes the directives out of a patch, leaving what is to be merged.
pub(super) fn extract(root: &mut Node, report: &Report) -> Vec<Deletion> {
    let mut deletions = Vec::new();
    walk(root, &mut Vec::new(), &mut deletions, report);
    deletions
}

/// Tells whether `node` leaves the patch: it is a deletion, or it only led to some.
fn walk(node: &mut Node, steps: &mut Vec<Step>, deletions: &mut Vec<Deletion>, report: &Report) -> bool {
    let before = deletions.len();
    let mut descend = |step, child: &mut Node| {
        steps.push(step);
        let leaves = walk(child, steps, deletions, report);
        steps.pop();
        !leaves
    };
    let is_empty = match &mut node.value {
        Value::Map(entries) => {
            if let Some(index) = entries.iter().position(|entry| entry.key == DIRECTIVE) {
                let directive = entries.remove(index);
                let deletion = Deletion { steps: steps.clone(), at: directive.at };
                if directive.node.text() != Some("delete") {
                    report.error(deletion.diagnostic("", "`$patch` takes only `delete`"));
                } else if entries.is_empty() && matches!(steps.last(), None | Some(Step::Item(_))) {
                    report.error(deletion.diagnostic("", "name what to delete with a key beside `$patch`"));
                }
                deletions.push(deletion);
                return true;
            }
            entries.retain_mut(|entry| descend(Step::Key(entry.key.clone()), &mut entry.node));
            entries.is_empty()
        }
        Value::List(items) => {
            items.retain_mut(|item| descend(Step::Item(naming_entries(item)), item));
            items.is_empty()
        }
        _ => false,
    };
    is_empty && deletions.len() > before
}

/// An item to delete is named by all its keys, and one that leads to a deletion by its first.
fn naming_entries(item: &Node) -> Vec<Entry> {
    let count = if item.get(DIRECTIVE).is_some() { usize::MAX } else { 1 };
    item.entries().iter().filter(|entry| entry.key != DIRECTIVE).take(count).cloned().collect()
}

impl Deletion {
    pub fn is_of_document(&self) -> bool {
        self.steps.is_empty()
    }

    /// Finding nothing is an error, unless the schema vouches for every name, which rules out a typo.
    pub fn apply(&self, target: &mut Option<Document>, patch: &Document) -> Result<(), Errors> {
        let found = if self.is_of_document() {
            target.take().is_some()
        } else {
            target.as_mut().is_some_and(|target| remove(&mut target.root, &self.steps).is_some())
        };
        let field =
            |shape: Shape, step: &Step| if let Step::Key(key) = step { Some(shape.field(key)?.shape) } else { None };
        let (kind, name) = patch.identity();
        if found || (name.is_none() && self.steps.iter().try_fold(patch.kind.root.shape, field).is_some()) {
            return Ok(());
        }
        Err(Errors(vec![self.diagnostic(kind, "there is nothing here to delete")]))
    }

    fn diagnostic(&self, kind: &str, message: &str) -> Diagnostic {
        let step =
            |step: &Step| if let Step::Key(key) = step { format!(".{}", printable(key)) } else { "[]".to_owned() };
        let path = kind.to_owned() + &self.steps.iter().map(step).collect::<String>();
        Diagnostic { at: self.at, path: path.trim_start_matches('.').to_owned(), message: message.to_owned() }
    }
}

fn remove(node: &mut Node, steps: &[Step]) -> Option<Node> {
    let (step, rest) = steps.split_first()?;
    match (&mut node.value, step) {
        (Value::Map(entries), Step::Key(key)) => {
            let index = entries.iter().position(|entry| entry.key == *key)?;
            if rest.is_empty() { Some(entries.remove(index).node) } else { remove(&mut entries[index].node, rest) }
        }
        (Value::List(items), Step::Item(wanted)) => {
            let has =
                |item: &Node, entry: &Entry| item.get(&entry.key).map(Node::to_json) == Some(entry.node.to_json());
            let index = items.iter().position(|item| wanted.iter().all(|entry| has(item, entry)))?;
            if rest.is_empty() { Some(items.remove(index)) } else { remove(&mut items[index], rest) }
        }
        _ => None,
    }
}
