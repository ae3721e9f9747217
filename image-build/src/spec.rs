//! The data in `rootfs/`, which says what an image holds.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A `rootfs/` folder.
pub struct Spec {
    pub packages: Packages,
    pub layout: Layout,
    folder: PathBuf,
}

/// Where a package is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Trixie,
    Forky,
    Conda,
}

/// For each origin, the packages and the files kept from them.
pub type Selection = BTreeMap<Origin, BTreeMap<String, Vec<String>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Packages {
    pub root: Selection,
    pub tools: Selection,
    pub boot: Selection,
    pub tests: Selection,
    pub registry_tests: Selection,
    pub s3_tests: Selection,
    pub minor_versions: BTreeMap<String, String>,
    pub conda: BTreeMap<String, CondaPin>,
    /// For each Kubernetes version besides the default, the pins that replace those in `conda`.
    #[serde(default)]
    other_kubernetes: BTreeMap<String, BTreeMap<String, CondaPin>>,
}

impl Packages {
    pub fn bundle_kubernetes(&mut self, version: &str) -> Result<()> {
        let version = version.trim_start_matches('v');
        self.conda.extend(self.other_kubernetes.remove(version).unwrap_or_default());
        let server = self.conda.get("kubernetes-server");
        ensure!(
            server.is_some_and(|pin| pin.file.starts_with(&format!("kubernetes-server-{version}-"))),
            "Kubernetes {version:?} is not pinned; add its packages to [other-kubernetes] in rootfs/packages.toml"
        );
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CondaPin {
    pub file: String,
    pub sha256: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub folders: Vec<String>,
    pub links: BTreeMap<String, String>,
    pub groups: BTreeMap<String, u32>,
}

/// What differs between kinds of machine.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Flavour {
    pub kernel: String,
    pub cmdline: Vec<String>,
    pub initrd_modules: Vec<String>,
    pub modules: Vec<String>,
}

impl Spec {
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(Self {
            packages: parse(&folder.join("packages.toml"))?,
            layout: parse(&folder.join("layout.toml"))?,
            folder: folder.to_owned(),
        })
    }

    pub fn flavour(&self, name: &str) -> Result<Flavour> {
        parse(&self.folder.join(format!("flavours/{name}.toml")))
            .with_context(|| format!("loading the flavour {name:?}; each is a file in rootfs/flavours"))
    }

    /// The folder whose files are copied into the root as they are.
    pub fn static_files(&self) -> PathBuf {
        self.folder.join("files")
    }
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    toml::from_str(&text).with_context(|| format!("parsing {}", path.display()))
}
