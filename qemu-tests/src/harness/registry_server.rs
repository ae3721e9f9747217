//! The process of Debian's docker-registry.

use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Env, Program};

pub struct RegistryServer {
    process: Child,
    pub storage: PathBuf,
}

impl RegistryServer {
    /// `program` ends with the registry's name. `settings` say where it listens, and whom it admits.
    pub fn start(env: &Env, program: Program, mut settings: Value) -> Result<Self> {
        let storage = env.home().join("registry");
        settings["version"] = "0.1".into();
        settings["storage"] = json!({ "filesystem": { "rootdirectory": storage } });
        env.write("registry.json", settings.to_string())?;
        let serve = program.at_home(&env.home()).words("serve registry.json");
        Ok(Self { process: serve.spawn(Stdio::null()).context("starting docker-registry")?, storage })
    }
}

impl Drop for RegistryServer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
