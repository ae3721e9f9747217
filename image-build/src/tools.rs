//! Debian's build tools, run from the cache through Debian's own loader.
//!
//! So the host needs none of them, and neither its versions nor its libraries shape the image.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::check::{LIBRARIES, check};
use crate::sources::Unpacked;
use crate::spec::{Origin, Packages, Selection};
use crate::tree::{Content, Node, Tree};

const LOADER: &str = "/usr/lib64/ld-linux-x86-64.so.2";

pub struct Tools {
    files: Tree,
    library_path: OsString,
}

impl Tools {
    pub fn new(spec: &Packages, unpacked: &Unpacked) -> Result<Self> {
        let mut files = Tree::default();
        files.add("/lib64", Node::Link("usr/lib64".into()))?;
        let stable: Selection = spec.root.clone().into_iter().filter(|(origin, _)| *origin == Origin::Trixie).collect();
        unpacked.keep(&stable, &mut files)?;
        unpacked.keep(&spec.tools, &mut files)?;
        // The loader would quietly take a missing library from the host.
        check("the build tools", &files)?;
        let folders =
            files.nodes().filter(|(path, _)| path.starts_with(LIBRARIES)).filter_map(|(_, node)| match node {
                Node::File { content: Content::Cached(source), .. } => source.parent(),
                _ => None,
            });
        let library_path = env::join_paths(folders.collect::<BTreeSet<_>>())
            .context("the cache's path cannot hold a colon; set XDG_CACHE_HOME to another folder")?;
        Ok(Self { files, library_path })
    }

    /// A command that runs `/usr/bin/PROGRAM` under the name `name`, which picks one of kmod's faces.
    pub fn command(&self, program: &str, name: &str) -> Result<Command> {
        let source = |path: &str| match self.files.require(path)? {
            Content::Cached(source) => Ok(source),
            Content::Bytes(_) => bail!("{path} is not from a package"),
        };
        let mut command = Command::new(source(LOADER)?);
        command.env_clear().env("SOURCE_DATE_EPOCH", "0").env("TZ", "UTC");
        command.args(["--argv0", name, "--inhibit-cache", "--library-path"]).arg(&self.library_path);
        command.arg(source(&format!("/usr/bin/{program}"))?);
        Ok(command)
    }

    /// For the key of whatever the tools make.
    pub fn fingerprint(&self) -> String {
        self.files.fingerprint()
    }
}

/// Runs a command to its end and returns its output. What it complains of is shown only if it fails.
pub fn run(what: &str, command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("starting {what}"))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{what} failed ({}):\n{}", output.status, complaints.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
