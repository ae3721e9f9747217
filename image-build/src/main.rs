//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};
use image_build::cache::Cache;
use image_build::sources::{Mirrors, Sources};
use image_build::spec::Spec;
use image_build::{image, push, test_tools};

/// Builds Corten's disk image, ISO and upgrade file
#[derive(Parser)]
#[command(version = corten_node::VERSION)]
enum Command {
    /// Write corten-FLAVOUR.raw, .iso, .upgrade and .manifest.json
    Build {
        #[command(flatten)]
        options: image::Options,
        #[command(flatten)]
        common: Common,
    },
    /// Upload an upgrade file to an OCI registry
    Push(push::Options),
    /// Write talosctl, kubectl and busybox.tar, for the system tests
    TestTools {
        /// Also write docker-registry, and an image of each component of this Kubernetes version
        #[arg(long, value_name = "VERSION")]
        kubernetes: Option<String>,
        /// Also write weed, an S3 server
        #[arg(long)]
        s3: bool,
        #[command(flatten)]
        common: Common,
    },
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

impl Common {
    fn open(&self) -> Result<(Spec, Cache)> {
        Ok((Spec::load(&self.rootfs)?, Cache::open(&Cache::default_folder()?)?))
    }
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
    match command {
        Command::Build { options, common } => {
            let (mut spec, cache) = common.open()?;
            if let Some(version) = &options.kubernetes {
                spec.packages.bundle_kubernetes(version)?;
            }
            image::build(&spec, &Sources::new(&common.mirrors, &cache), &cache, options, &common.out)
        }
        Command::Push(options) => push::run(options),
        Command::TestTools { kubernetes, s3, common } => {
            let (mut spec, cache) = common.open()?;
            kubernetes.iter().try_for_each(|version| spec.packages.bundle_kubernetes(version))?;
            test_tools::write(&spec, &Sources::new(&common.mirrors, &cache), kubernetes.as_deref(), *s3, &common.out)
        }
    }
}
