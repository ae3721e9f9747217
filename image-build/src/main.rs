//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};
use image_build::cache::Cache;
use image_build::sources::{Mirrors, Sources};
use image_build::spec::Spec;
use image_build::{image, test_tools};

/// Builds Corten's disk image and ISO
#[derive(Parser)]
#[command(version = corten_node::VERSION)]
enum Command {
    /// Write corten-FLAVOUR.raw, .iso and .manifest.json
    Build {
        /// The folder with Corten's static init, machined, apid and pause
        #[arg(long, value_name = "DIR")]
        binaries: PathBuf,
        /// The kind of machine: a file in rootfs/flavours
        #[arg(long, default_value = "vm")]
        flavour: String,
        #[command(flatten)]
        common: Common,
    },
    /// Write talosctl, kubectl and busybox.tar, for the system tests
    TestTools(Common),
}

#[derive(Args)]
struct Common {
    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The folder that says what the image holds
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../rootfs"))]
    rootfs: PathBuf,
    #[command(flatten)]
    mirrors: Mirrors,
}

fn main() -> ExitCode {
    match run(&Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: &Command) -> Result<()> {
    let (Command::Build { common, .. } | Command::TestTools(common)) = command;
    let spec = Spec::load(&common.rootfs)?;
    let cache = Cache::open(&Cache::default_folder()?)?;
    let sources = Sources::new(&common.mirrors, &cache);
    match command {
        Command::Build { binaries, flavour, .. } => {
            image::build(&spec, &sources, &cache, flavour, binaries, &common.out)
        }
        Command::TestTools(_) => test_tools::write(&spec, &sources, &common.out),
    }
}
