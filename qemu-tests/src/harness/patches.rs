//! Changing the first node's config, and seeing what came of it.

use anyhow::{Result, ensure};

use super::{Cluster, POLL_LIMIT, Program, expect_text};

impl Cluster<'_> {
    /// Applies the config that the cluster was created with, and these patches on top.
    pub fn apply_patches(&self, patches: &[&str]) -> Result<Program> {
        let mut config = self.file("controlplane.yaml");
        for patch in patches {
            self.env.write("patch.yaml", patch)?;
            self.env.osctl("machineconfig patch -p @patch.yaml -o patched.yaml").arg(config).run()?;
            config = self.env.home().join("patched.yaml");
        }
        Ok(self.osctl("apply-config -f").arg(config))
    }

    /// Waits until a controller's state and reason hold each of `expected`.
    pub fn wait_for_condition(&self, controller: &str, expected: &[&str]) -> Result<()> {
        let get = || self.osctl("get conditions").arg(controller).within(POLL_LIMIT * 5).json();
        self.eventually(|| expect_text(&get()?["spec"].to_string(), expected))
    }

    /// Waits until the node's file has this text, or with `None` until it is gone.
    pub fn wait_for_file(&self, path: &str, expected: Option<&str>) -> Result<()> {
        self.eventually(|| match expected {
            None => self.talosctl("read").arg(path).fails_with(&["o such file"]).map(drop),
            Some(expected) => {
                let found = self.read_file(path)?;
                ensure!(found.trim() == expected.trim(), "{path} holds {found:.200}");
                Ok(())
            }
        })
    }
}
