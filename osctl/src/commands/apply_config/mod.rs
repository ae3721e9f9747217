//! `osctl apply-config`, and what every command that changes a config shares.

mod confirm;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corten_api::MAX_MESSAGE_BYTES;
use corten_api::corten::config_service_client::ConfigServiceClient;
use corten_api::corten::{ConfigText, GetConfigRequest};
use corten_api::machine::apply_configuration_request::{self, Safeguard};
use corten_api::machine::{ApplyConfiguration, ApplyConfigurationRequest};
use corten_config::MAX_CONFIG_BYTES;
use tonic::Code;

use super::parse_duration;
use crate::connection::{Connection, InsecureOptions, Node, Options, Transport, on_each, only};
use crate::progress::Progress;
use crate::{error, files, offline};

/// How often a change is made anew because someone else's came first.
const ATTEMPTS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The machine config, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// A patch, or @FILE. Repeat it to apply several in order
    #[arg(short = 'p', long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch: Vec<String>,
    #[command(flatten)]
    how: How,
    #[command(flatten)]
    insecure: InsecureOptions,
}

#[derive(Clone, Copy, clap::Args)]
pub struct How {
    /// When the config takes effect
    #[arg(short, long, value_enum, default_value_t)]
    mode: Mode,
    /// Show the diff and the services that would restart, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long --mode try lasts, and how long a node waits to be reached before it reverts
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
    /// Keep the config even if the node can no longer be reached, as before moving it to another network
    #[arg(long)]
    no_revert: bool,
}

impl Default for How {
    fn default() -> Self {
        Self { mode: Mode::Auto, dry_run: false, timeout: Duration::from_mins(1), no_revert: false }
    }
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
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
    /// Now, until --timeout has passed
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
    let nodes = options.nodes_or_insecure(&args.insecure)?;
    let outcome = on_each(&nodes, async |node| {
        let connection = node.connect().await?;
        let progress = Progress::new(&node.name);
        progress.waiting(match (args.how.dry_run, args.insecure.is_set()) {
            (true, _) => "checking the config",
            (false, true) => "applying the first config; an install to disk can take minutes",
            (false, false) => "applying the config",
        });
        progress.note(&args.how.apply(node, &connection, &config, "", &progress).await?);
        Ok(())
    });
    outcome.await.1
}

impl How {
    /// Applies and confirms, and returns the node's account. `replaces` is a fetched config's digest, or empty.
    pub async fn apply(
        self,
        node: &Node,
        connection: &Connection,
        config: &str,
        replaces: &str,
        progress: &Progress,
    ) -> Result<String> {
        ensure!(!self.no_revert || self.mode != Mode::Try, "--mode try always reverts; leave out --no-revert");
        let mode = match self.mode {
            Mode::Auto => apply_configuration_request::Mode::Auto,
            Mode::NoReboot => apply_configuration_request::Mode::NoReboot,
            Mode::Reboot => apply_configuration_request::Mode::Reboot,
            Mode::Staged => apply_configuration_request::Mode::Staged,
            Mode::Try => apply_configuration_request::Mode::Try,
        };
        let request = ApplyConfigurationRequest {
            data: config.into(),
            mode: mode.into(),
            dry_run: self.dry_run,
            try_mode_timeout: Some(self.timeout.try_into()?),
            replaces: replaces.to_owned(),
            safeguard: if self.no_revert { Safeguard::None } else { Safeguard::Confirmation }.into(),
        };
        let reply = match send(connection, request, progress).await {
            Err(failure) if error::may_pass(&failure) => Err(failure.context("the config may or may not be applied")),
            reply => reply,
        }?;
        if reply.trial.is_empty() {
            return Ok(reply.mode_details);
        }
        confirm::confirm(node, connection, &reply, self.timeout, progress).await
    }

    /// The text that a change starts from. A staged config must not be lost to one made from the running config.
    pub fn base(self, fetched: &ConfigText) -> Result<&str> {
        if fetched.staged.is_empty() {
            return Ok(&fetched.text);
        }
        ensure!(
            matches!(self.mode, Mode::Staged | Mode::Reboot),
            "a config is staged: change that one with --mode staged or --mode reboot, or drop it with apply-config"
        );
        Ok(&fetched.staged)
    }

    /// Fetches the node's config, changes it, applies it and confirms it. Returns the node's account.
    /// `node`'s credentials must work under the new config too.
    pub async fn change(
        self,
        node: &Node,
        progress: &Progress,
        mut edit: impl FnMut(&str) -> Result<String>,
    ) -> Result<String> {
        let connection = node.connect().await?;
        for _ in 0..ATTEMPTS {
            let fetched = fetch_revision(&connection, 0).await?;
            let changed = edit(self.base(&fetched)?)?;
            match self.apply(node, &connection, &changed, &fetched.digest, progress).await {
                Err(failure) if is_outdated(&failure) => {}
                outcome => return outcome,
            }
        }
        bail!("someone else keeps changing the node's config; try again")
    }
}

pub fn is_outdated(failure: &anyhow::Error) -> bool {
    error::code(failure) == Some(Code::Aborted)
}

pub fn client(connection: &Connection) -> ConfigServiceClient<Transport> {
    ConfigServiceClient::new(connection.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// Revision 0 is the config that the node runs with.
pub async fn fetch_revision(connection: &Connection, revision: u64) -> Result<ConfigText> {
    match client(connection).get_config(GetConfigRequest { revision }).await {
        Err(status) if status.code() == Code::Unimplemented => {
            bail!("the node's release is too old for this: upgrade it, or use apply-config")
        }
        reply => only(reply?.into_inner().messages),
    }
}

/// A request to apply `config` in the mode `auto`, from a client that does not confirm.
pub fn request(config: &str) -> ApplyConfigurationRequest {
    ApplyConfigurationRequest {
        data: config.into(),
        mode: apply_configuration_request::Mode::Auto.into(),
        ..Default::default()
    }
}

/// Prints the node's warnings, and returns its account of what it did.
pub async fn apply(connection: &Connection, request: ApplyConfigurationRequest, progress: &Progress) -> Result<String> {
    Ok(send(connection, request, progress).await?.mode_details)
}

async fn send(
    connection: &Connection,
    request: ApplyConfigurationRequest,
    progress: &Progress,
) -> Result<ApplyConfiguration> {
    let reply = only(connection.machine().apply_configuration(request).await?.into_inner().messages)?;
    for warning in &reply.warnings {
        progress.note(&format!("warning: {warning}"));
    }
    Ok(reply)
}
