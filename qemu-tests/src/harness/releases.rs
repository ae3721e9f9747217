//! The releases that tests upgrade between. `image-build` makes each, and signs it with the test's own key.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use corten_upgrade::SigningKey;

use super::{Env, Program};

const PROGRAMS: [&str; 4] = ["init", "machined", "apid", "pause"];
const ROOTFS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../rootfs");

/// A program that was compiled with this one.
pub fn built(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub struct Release {
    pub version: String,
    flavour: &'static str,
    folder: PathBuf,
}

impl Release {
    pub fn file(&self) -> PathBuf {
        self.folder.join(format!("corten-{}.upgrade", self.flavour))
    }

    pub fn manifest(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(&fs::read(self.folder.join("corten-vm.manifest.json"))?)?)
    }

    /// The flag of `cluster create` that starts from this release.
    pub fn images_flag(&self) -> String {
        format!("--images {}", self.version)
    }
}

/// The inputs of a release, which a test may change before it builds them.
pub struct Draft {
    release: Release,
    build: Program,
}

impl Env {
    /// A signing key that lasts as long as the test.
    pub fn key(&self, name: &str) -> Result<PathBuf> {
        let path = self.home().join(name);
        if !path.exists() {
            self.write(name, SigningKey::generate_pem()?)?;
        }
        Ok(path)
    }

    pub fn draft(&self, version: &str) -> Result<Draft> {
        let folder = self.home().join(version);
        fs::create_dir(&folder)?;
        Program::new("cp").arg("-R").arg(ROOTFS).arg(&folder).run()?;
        for name in PROGRAMS {
            fs::copy(built(name)?, folder.join(name))?;
        }
        let build = Program::new(built("image-build")?).env("SIGNING_KEY", self.key("signing.key")?);
        let build = build.words("build --version").arg(version).arg("--rootfs").arg(folder.join("rootfs"));
        let build = build.arg("--binaries").arg(&folder).arg("--out").arg(&folder);
        Ok(Draft { release: Release { version: version.to_owned(), flavour: "vm", folder }, build })
    }

    /// A draft without containerd, etcd and Kubernetes. An emulated node writes it in a quarter of the time.
    pub fn lean_draft(&self, version: &str) -> Result<Draft> {
        self.draft(version)?.editing("packages.toml", |packages| {
            for origin in ["forky", "conda"] {
                let kept = packages["root"][origin].as_table_mut().into_iter().flatten();
                kept.for_each(|(_, files)| *files = toml::Value::Array(Vec::new()));
            }
        })
    }
}

impl Draft {
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.release.folder.join(name)
    }

    /// More flags for `image-build build`.
    pub fn with(self, flags: &str) -> Self {
        Self { build: self.build.words(flags), ..self }
    }

    pub fn signed_by(self, key: &Path) -> Self {
        Self { build: self.build.env("SIGNING_KEY", key), ..self }
    }

    /// The same content under another flavour's name.
    pub fn of_flavour(mut self, name: &'static str) -> Result<Self> {
        fs::copy(self.path("rootfs/flavours/vm.toml"), self.path(format!("rootfs/flavours/{name}.toml")))?;
        self.release.flavour = name;
        Ok(self.with(&format!("--flavour {name}")))
    }

    /// Changes a file of `rootfs/`.
    fn editing(self, file: &str, edit: impl FnOnce(&mut toml::Table)) -> Result<Self> {
        let path = self.path("rootfs").join(file);
        let mut table = fs::read_to_string(&path)?.parse()?;
        edit(&mut table);
        fs::write(path, table.to_string())?;
        Ok(self)
    }

    pub fn replacing(self, program: &str, with: &str) -> Result<Self> {
        fs::copy(built(with)?, self.path(program)).with_context(|| format!("copying {with}"))?;
        Ok(self)
    }

    /// As costly to send as if every byte of our programs had changed: each is followed by a copy
    /// of itself, which compresses as well and which no release with another `mask` has.
    pub fn with_new_programs(self, mask: u8) -> Result<Self> {
        for name in PROGRAMS {
            let program = fs::read(self.path(name))?;
            let copy = program.iter().map(|byte| byte ^ mask);
            fs::write(self.path(name), program.iter().copied().chain(copy).collect::<Vec<_>>())?;
        }
        Ok(self)
    }

    pub fn build(self) -> Result<Release> {
        self.build.run().map(|_| self.release)
    }
}
