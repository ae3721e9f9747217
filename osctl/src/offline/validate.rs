//! `osctl validate`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::refusal;
use crate::{files, output, progress};

#[derive(Args)]
pub struct Options {
    /// The machine config, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Where the node runs. With metal, the config must name a disk to install to
    #[arg(short, long, value_enum)]
    mode: Option<Mode>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Mode {
    Metal,
    Cloud,
    Container,
}

pub fn run(options: &Options) -> Result<()> {
    let name = options.config.display();
    let parsed = corten_config::parse(files::read_text(&options.config)?.as_bytes())
        .map_err(|errors| refusal(&format!("{name} is not a valid machine config"), &errors))?;
    for warning in &parsed.warnings {
        progress::note(&format!("warning: {warning}"));
    }
    ensure!(
        options.mode != Some(Mode::Metal) || parsed.config.machine.install.target.is_some(),
        "{name} names no disk to install to; set machine.install.disk or machine.install.diskSelector"
    );
    ensure!(!options.strict || parsed.warnings.is_empty(), "{name} draws warnings, which --strict does not allow");
    output::print(&format!("{name} is a valid {} config\n", parsed.config.machine_type().as_str()))
}
