//! `osctl patch mc` and `osctl edit mc`

use std::io::Write;

use anyhow::{Context, Result, anyhow};
use corten_config::Review;

use super::apply_config::{How, fetch_revision, is_outdated};
use crate::connection::{Node, Options, on_each};
use crate::progress::Progress;
use crate::{error, files, offline};

/// Starts each line that osctl adds to the file being edited.
const REMARK: &str = "# osctl: ";

#[derive(clap::Args)]
pub struct Target {
    /// The only type that can be changed
    #[arg(value_parser = ["machineconfig", "machineconfigs", "mc", "mcs"], ignore_case = true)]
    r#type: String,
    #[arg(value_parser = ["v1alpha1"])]
    id: Option<String>,
    #[command(flatten)]
    how: How,
}

#[derive(clap::Args)]
pub struct PatchArgs {
    #[command(flatten)]
    target: Target,
    /// A patch, or @FILE. Repeat it to apply several in order
    #[arg(short, long, value_name = "PATCH", allow_hyphen_values = true, required_unless_present = "patch_file")]
    patch: Vec<String>,
    /// A file with a patch, applied after the others
    #[arg(long, value_name = "FILE")]
    patch_file: Option<String>,
}

pub async fn patch(options: &Options, mut args: PatchArgs) -> Result<()> {
    args.patch.extend(args.patch_file.map(|path| format!("@{path}")));
    let (patches, nodes) = (offline::load_patches(&args.patch)?, options.nodes()?);
    let edit = |text: &str| {
        let patched = corten_config::patch(text.as_bytes(), &patches).context("its config cannot be patched")?;
        // A patch that changes nothing need not cost the config its comments.
        Ok(if Review::new(Some(text), &patched)?.changes_nothing() { text.to_owned() } else { patched })
    };
    let outcome = on_each(&nodes, async |node| {
        let progress = Progress::new(&node.name);
        progress.note(&args.target.how.change(node, &progress, edit).await?);
        Ok(())
    });
    outcome.await.1
}

/// One node after the other, since there is one terminal. It stops at the first that fails.
pub async fn edit(options: &Options, target: Target) -> Result<()> {
    for node in options.nodes()? {
        edit_node(&node, target.how).await.with_context(|| node.name.clone())?;
    }
    Ok(())
}

async fn edit_node(node: &Node, how: How) -> Result<()> {
    let fetched = fetch_revision(&node.connect().await?, 0).await?;
    let (base, progress) = (how.base(&fetched)?, Progress::new(&node.name));
    let mut shown = base.to_owned();
    let mut refusal: Option<anyhow::Error> = None;
    loop {
        let remarks = refusal.as_ref().map(error::describe).unwrap_or_default();
        // Below the config, so that the line numbers in them stay true.
        let remarks: String = remarks.lines().map(|line| format!("{REMARK}{line}\n")).collect();
        let separator = if remarks.is_empty() || shown.ends_with('\n') { "" } else { "\n" };
        let edited = run_editor(&format!("{shown}{separator}{remarks}"))?;
        let edited: String = edited.split_inclusive('\n').filter(|line| !line.starts_with(REMARK)).collect();
        let is_given_up = edited.trim().is_empty() || edited.trim_end() == shown.trim_end();
        match refusal {
            Some(refusal) if is_given_up => return Err(keep(&shown, refusal)),
            None if is_given_up => {
                progress.note("The config was not edited.");
                return Ok(());
            }
            _ => shown = edited,
        }
        let apply = async { how.apply(node, &node.connect().await?, &shown, &fetched.digest, &progress).await };
        match apply.await {
            Ok(account) => {
                progress.note(&account);
                return Ok(());
            }
            Err(failure) if error::code(&failure) == Some(tonic::Code::InvalidArgument) => {
                progress.note(&error::describe(&failure));
                refusal = Some(failure);
            }
            Err(failure) if is_outdated(&failure) => {
                return Err(keep(&shown, failure.context("someone else has applied a config; edit that one")));
            }
            Err(failure) => return Err(keep(&shown, failure)),
        }
    }
}

/// Only its owner can read it.
fn temporary_file(text: &str) -> Result<tempfile::NamedTempFile> {
    let mut file = tempfile::Builder::new().prefix("osctl-edit-").suffix(".yaml").tempfile()?;
    file.write_all(text.as_bytes())?;
    Ok(file)
}

fn keep(edited: &str, failure: anyhow::Error) -> anyhow::Error {
    let save = || anyhow::Ok(temporary_file(edited)?.keep()?.1);
    let note = match save() {
        Ok(path) => format!("Your edit is in {}, which holds the node's secrets.", path.display()),
        Err(error) => format!("Your edit could not be saved: {error}"),
    };
    anyhow!("{}\n{note}", error::describe(&failure))
}

fn run_editor(text: &str) -> Result<String> {
    let named = |name| std::env::var(name).ok().filter(|editor| !editor.trim().is_empty());
    let editor = ["OSCTL_EDITOR", "TALOS_EDITOR", "VISUAL", "EDITOR"].into_iter().find_map(named);
    let editor = editor.unwrap_or_else(|| "vi".to_owned());
    let file = temporary_file(text).context("writing a file to edit")?;
    // The variable holds a command line, as for git. The path stays an argument.
    let mut command = std::process::Command::new("sh");
    let status = command.args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(file.path()).status()?;
    let edited = files::read_text(file.path())?;
    let failure = anyhow!("the editor `{editor}` failed with {status}; nothing is applied");
    match status.success() {
        true => Ok(edited),
        false if edited == text && !text.contains(REMARK) => Err(failure),
        false => Err(keep(&edited, failure)),
    }
}
