//! `osctl apply-config`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corten_api::machine::{ApplyConfigurationRequest, apply_configuration_request};
use corten_config::MAX_CONFIG_BYTES;

use super::parse_duration;
use crate::connection::{Connection, InsecureOptions, Options, on_each, only};
use crate::progress::Progress;
use crate::{error, files, offline};

#[derive(clap::Args)]
pub struct Args {
    /// The machine config, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// When the config takes effect
    #[arg(short, long, value_enum, default_value_t)]
    mode: Mode,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// A patch, or @FILE. Repeat it to apply several in order
    #[arg(short = 'p', long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch: Vec<String>,
    /// How long a config applied with --mode try lasts
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    insecure: InsecureOptions,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Mode {
    /// Now, with a reboot if the change needs one
    #[default]
    Auto,
    /// Now, or not at all if the change needs a reboot
    NoReboot,
    /// With a reboot
    Reboot,
    /// At the next boot
    Staged,
    /// Now, until --timeout has passed. Nodes of this release refuse it
    Try,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let mut config = files::read_text(&args.file)?;
    ensure!(config.len() <= MAX_CONFIG_BYTES, "{} is larger than {} MiB", args.file.display(), MAX_CONFIG_BYTES >> 20);
    // Without patches the file goes as it is, so that the positions in the node's errors are the file's.
    if !args.config_patch.is_empty() {
        let patched = corten_config::patch(config.as_bytes(), &offline::load_patches(&args.config_patch)?);
        config = patched.with_context(|| format!("{} cannot be patched", args.file.display()))?;
    }
    let mode = match args.mode {
        Mode::Auto => apply_configuration_request::Mode::Auto,
        Mode::NoReboot => apply_configuration_request::Mode::NoReboot,
        Mode::Reboot => apply_configuration_request::Mode::Reboot,
        Mode::Staged => apply_configuration_request::Mode::Staged,
        Mode::Try => apply_configuration_request::Mode::Try,
    };
    let request = ApplyConfigurationRequest {
        mode: mode.into(),
        dry_run: args.dry_run,
        try_mode_timeout: Some(args.timeout.try_into()?),
        ..request(&config)
    };
    let nodes = options.nodes_or_insecure(&args.insecure)?;
    let outcome = on_each(&nodes, async |node| {
        let connection = node.connect().await?;
        let progress = Progress::new(&node.name);
        progress.waiting(match (args.dry_run, args.insecure.is_set()) {
            (true, _) => "checking the config",
            (false, true) => "applying the first config; an install to disk can take minutes",
            (false, false) => "applying the config",
        });
        match apply(&connection, request.clone(), &progress).await {
            Ok(details) => progress.note(&details),
            Err(failure) if error::may_pass(&failure) => {
                return Err(failure.context("the config may or may not be applied"));
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    });
    outcome.await.1
}

/// A request to apply `config` in the mode `auto`.
pub fn request(config: &str) -> ApplyConfigurationRequest {
    ApplyConfigurationRequest {
        data: config.into(),
        mode: apply_configuration_request::Mode::Auto.into(),
        ..Default::default()
    }
}

/// Prints the node's warnings, and returns its account of what it did.
pub async fn apply(connection: &Connection, request: ApplyConfigurationRequest, progress: &Progress) -> Result<String> {
    let reply = only(connection.machine().apply_configuration(request).await?.into_inner().messages)?;
    for warning in reply.warnings {
        progress.note(&format!("warning: {warning}"));
    }
    Ok(reply.mode_details)
}
