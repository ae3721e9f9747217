//! Changing a config's text with strategic-merge and RFC 6902 patches. Comments are not kept.

mod delete;
mod in_place;
mod json;
mod merge;

pub use in_place::set_image;

use crate::diagnostic::Report;
use crate::document::{self, Document};
use crate::{Errors, Position, yaml};

/// A patch whose keys and types are known to be right.
#[derive(Clone)]
pub struct Patch(Vec<Step>);

#[derive(Clone)]
enum Step {
    /// Takes keys, list items or the whole document out of the one with this identity, then merges the rest in.
    Merge { document: Document, deletions: Vec<delete::Deletion> },
    /// Acts on the `v1alpha1` document.
    Json { operation: json_patch::PatchOperation, at: Position },
}

impl Patch {
    /// A document that is a map merges, and one that is a list holds RFC 6902 operations.
    pub fn parse(bytes: &[u8]) -> Result<Self, Errors> {
        let report = Report::default();
        let mut steps = Vec::new();
        for yaml::Document { mut root, .. } in yaml::read(bytes, &report)? {
            if matches!(root.value, yaml::Value::List(_)) {
                steps.extend(json::operations(&root, &report));
                continue;
            }
            let deletions = delete::extract(&mut root, &report);
            if let Some(document) = Document::identify(root, &report) {
                document.check(&report);
                steps.push(Step::Merge { document, deletions });
            }
        }
        report.finish(Some(Self(steps))).map(|(patch, _)| patch)
    }
}

/// Applies the patches in order. The result has only known keys; [`crate::parse`] checks its values.
///
/// An error's position is in `config` if that is at fault, and otherwise in the patch that its message numbers.
pub fn patch(config: &[u8], patches: &[Patch]) -> Result<String, Errors> {
    let report = Report::default();
    let documents = document::load(config, &report)?;
    let (mut documents, _) = report.finish(Some(documents))?;
    for (index, patch) in patches.iter().enumerate() {
        for step in &patch.0 {
            step.apply(&mut documents).map_err(|mut errors| {
                errors.0.iter_mut().for_each(|error| error.message += &format!(" (in patch {})", index + 1));
                errors
            })?;
        }
    }
    Ok(yaml::write(documents.iter().map(|document| &document.root)))
}

impl Step {
    fn apply(&self, documents: &mut Vec<Document>) -> Result<(), Errors> {
        match self {
            Self::Json { operation, at } => json::apply(documents, operation, *at),
            Self::Merge { document, deletions } => {
                let found = documents.iter().position(|old| old.identity() == document.identity());
                let mut target = found.map(|index| documents.remove(index));
                for deletion in deletions {
                    deletion.apply(&mut target, document)?;
                }
                match &mut target {
                    Some(target) => merge::merge(&mut target.root, &document.root, &document.kind.root)?,
                    None if deletions.iter().any(delete::Deletion::is_of_document) => {}
                    None => target = Some(document.clone()),
                }
                if let Some(target) = target {
                    documents.insert(found.unwrap_or(documents.len()), target);
                }
                Ok(())
            }
        }
    }
}
