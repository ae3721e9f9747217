//! Commands that work on files and need no node.

mod generate;
mod validate;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use corten_config::{Errors, Patch};

use crate::{files, output, progress};

#[derive(Subcommand)]
pub enum Command {
    /// Generate a cluster's secrets and machine configs
    #[command(subcommand, after_help = "Example:\n  osctl gen config demo https://10.0.0.2:6443")]
    Gen(generate::Command),
    /// Check a machine config, and list the keys that have no effect
    #[command(after_help = "Example:\n  osctl validate -c controlplane.yaml --strict")]
    Validate(validate::Options),
    /// Edit machine config files
    #[command(subcommand, alias = "mc", after_help = PATCH_EXAMPLE)]
    Machineconfig(MachineConfig),
}

const PATCH_EXAMPLE: &str = "Example:\n  osctl machineconfig patch worker.yaml -p @node1.yaml -o worker1.yaml";

#[derive(Subcommand)]
pub enum MachineConfig {
    /// Apply strategic-merge or RFC 6902 patches to a machine config. Comments are not kept
    #[command(after_help = PATCH_EXAMPLE)]
    Patch(PatchOptions),
}

#[derive(Args)]
pub struct PatchOptions {
    /// The machine config, or - for standard input
    file: PathBuf,
    /// A patch, or @FILE. Repeat it to apply several in order
    #[arg(short, long, value_name = "PATCH", required = true, allow_hyphen_values = true)]
    patch: Vec<String>,
    /// The file to write, replacing any that is there
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Gen(command) => generate::run(command),
        Command::Validate(options) => validate::run(&options),
        Command::Machineconfig(MachineConfig::Patch(options)) => {
            let (config, patches) = (files::read_text(&options.file)?, load_patches(&options.patch)?);
            let patched = corten_config::patch(config.as_bytes(), &patches)
                .map_err(|errors| refusal(&format!("{} cannot be patched", options.file.display()), &errors))?;
            write_all(&[(options.output, patched)], true)
        }
    }
}

/// Reads patch arguments. Each is a patch's text, or `@` and a path.
pub fn load_patches(arguments: &[String]) -> Result<Vec<Patch>> {
    Ok(read_patches(arguments)?.into_iter().map(|(patch, _)| patch).collect())
}

/// Each with its text.
pub fn read_patches(arguments: &[String]) -> Result<Vec<(Patch, String)>> {
    let load = |(index, argument): (usize, &String)| {
        let (name, text) = match argument.strip_prefix('@') {
            Some(path) => (path.to_owned(), files::read_text(Path::new(path))?),
            None => {
                ensure!(!Path::new(argument).is_file(), "to read a patch from a file, write @{argument}");
                (format!("patch {}", index + 1), argument.clone())
            }
        };
        let patch = Patch::parse(text.as_bytes());
        Ok((patch.map_err(|errors| refusal(&format!("{name} is not a valid patch"), &errors))?, text))
    };
    arguments.iter().enumerate().map(load).collect()
}

fn refusal(heading: &str, errors: &Errors) -> anyhow::Error {
    anyhow!("{heading}:{}", errors.0.iter().map(|error| format!("\n  {error}")).collect::<String>())
}

/// Writes files that only their owner may read, or none of them if one is in the way. `-` is standard output.
fn write_all(outputs: &[(PathBuf, String)], force: bool) -> Result<()> {
    let in_the_way =
        |path: &Path| format!("{} already exists; choose another --output, or replace it with --force", path.display());
    for (path, _) in outputs {
        ensure!(force || path == "-" || path.symlink_metadata().is_err(), in_the_way(path));
    }
    for (path, text) in outputs {
        if path == "-" {
            output::print(text)?;
            continue;
        }
        files::edit_private(path, |old| {
            (force || old.is_none()).then(|| text.clone()).with_context(|| in_the_way(path))
        })?;
        progress::note(&format!("wrote {}", path.display()));
    }
    Ok(())
}
