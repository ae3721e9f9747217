//! What every test needs: programs to run, a cluster to run them against, and patience.

mod cluster;
pub mod host;
mod lan;
mod node_registry;
mod nodes;
mod patches;
mod peers;
mod program;
mod registry_server;
mod release_registry;
mod releases;
mod s3_server;
mod sandbox;
mod upgrades;
mod workloads;
mod writer;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use cluster::{Cluster, Node, Provisioner};
pub use lan::Lan;
pub use node_registry::NodeRegistry;
pub use peers::Peer;
pub use program::Program;
pub use release_registry::Registry;
pub use releases::Release;
pub use s3_server::S3Server;
pub use upgrades::POLL_LIMIT;
pub use workloads::pod;
pub use writer::Writer;

/// How long any one thing may take. An emulated node on a busy machine needs minutes.
pub const PATIENCE: Duration = Duration::from_mins(15);

/// Turns Kubernetes off, for tests in which it plays no part.
pub const WITHOUT_KUBERNETES: &str = "apiVersion: corten/v1\nkind: KubernetesConfig\nenabled: false\n";

pub struct Env {
    pub dist: PathBuf,
    pub tools: PathBuf,
    scratch: PathBuf,
    /// The lock on `scratch`: two runs would starve each other, and share its clusters.
    _turn: File,
}

impl Env {
    pub fn new(dist: &Path, tools: &Path, scratch: &Path) -> Result<Self> {
        let absolute = |path: &Path| path.canonicalize().with_context(|| format!("opening {}", path.display()));
        let user = nix::unistd::geteuid().as_raw();
        // Always the same folder, so that a run finds what an interrupted one left.
        let scratch = absolute(scratch)?.join(format!("corten-tests-{user}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&scratch)?;
        let found = scratch.symlink_metadata()?;
        ensure!(found.is_dir() && found.uid() == user, "{} is not this user's folder", scratch.display());
        let turn = File::open(&scratch)?;
        if turn.try_lock().is_err() {
            println!("waiting for another run to end");
            turn.lock()?;
        }
        let env = Self { dist: absolute(dist)?, tools: absolute(tools)?, scratch, _turn: turn };
        env.clean_up().map(|()| env)
    }

    /// The `--state` of every cluster. Its name tries the quoting of paths, and is too long for a socket's.
    pub fn state(&self) -> PathBuf {
        self.scratch.join(format!("clusters, with a space and a long name {}", "x".repeat(60)))
    }

    /// The home and working folder of every program. Each test starts with it empty.
    pub fn home(&self) -> PathBuf {
        self.scratch.join("home")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.home().join(name), content)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.home().join(name)).with_context(|| format!("reading {name}"))
    }

    pub fn osctl(&self, words: &str) -> Program {
        Program::new(self.dist.join("osctl")).at_home(&self.home()).words(words)
    }

    pub fn tool(&self, name: &str, words: &str) -> Program {
        Program::new(self.tools.join(name)).at_home(&self.home()).words(words)
    }

    /// `osctl cluster WORDS` for the cluster `name`.
    pub fn cluster_command(&self, name: &str, words: &str) -> Program {
        self.osctl("cluster").words(words).arg(format!("--name={name}")).arg("--state").arg(self.state())
    }

    pub fn clean_up(&self) -> Result<()> {
        for entry in fs::read_dir(self.state()).into_iter().flatten() {
            self.cluster_command(&entry?.file_name().to_string_lossy(), "destroy").run()?;
        }
        if self.home().exists() {
            fs::remove_dir_all(self.home())?;
        }
        Ok(fs::create_dir(self.home())?)
    }
}

/// Runs a named part of a test.
pub fn step<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    let value = body().with_context(|| name.to_owned())?;
    println!("  {name}: {:.1} s", started.elapsed().as_secs_f64());
    Ok(value)
}

/// Tries until `attempt` succeeds, and fails with its last error after `limit`.
pub fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if started.elapsed() > limit => {
                return Err(error.context(format!("gave up after {} s", limit.as_secs())));
            }
            // Long waits poll seldom, and leave the cores to the node.
            Err(_) => std::thread::sleep((started.elapsed() / 40).max(Duration::from_millis(5))),
            done => return done,
        }
    }
}

pub fn expect_text(text: &str, expected: &[&str]) -> Result<()> {
    expected.iter().try_for_each(|part| {
        ensure!(text.contains(part), "expected {part:?} in:\n{text}");
        Ok(())
    })
}
