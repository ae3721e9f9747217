//! Finding, downloading, verifying and unpacking packages.

mod debian;
mod http;
mod mirrors;
mod unpack;
pub mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use self::debian::{Catalogue, Index};
pub use self::mirrors::Mirrors;
use crate::cache::Cache;
use crate::spec::{CondaPin, Origin, Packages, Selection};
use crate::tree::Tree;
use crate::{digest, parallel};

const CONDA_FORGE: &str = "conda-forge";
const SECURITY_SUITE: &str = "trixie-security";

/// One exact package, as the manifest records it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// A Debian suite, or `conda-forge`.
    pub source: String,
    /// The path in that archive.
    pub file: String,
    pub sha256: String,
}

/// Unpacked packages by the name they were asked for, each with its folder in the cache.
pub struct Unpacked(BTreeMap<String, (Package, PathBuf)>);

pub struct Sources<'a> {
    mirrors: &'a Mirrors,
    cache: &'a Cache,
    client: http::Client,
}

impl<'a> Sources<'a> {
    pub fn new(mirrors: &'a Mirrors, cache: &'a Cache) -> Self {
        Self { mirrors, cache, client: http::Client::new() }
    }

    /// The packages of `selections`, and the kernel that the metapackage `kernel` stands for.
    pub fn fetch(&self, spec: &Packages, selections: &[&Selection], kernel: Option<&str>) -> Result<Unpacked> {
        let names = |origin| -> BTreeSet<&String> {
            selections.iter().filter_map(|selection| selection.get(&origin)).flat_map(BTreeMap::keys).collect()
        };
        let (trixie, forky) = (names(Origin::Trixie), names(Origin::Forky));
        let key = format!("versions-{}.json", digest::sha256(serde_json::to_vec(&(&trixie, &forky, kernel))?));
        let versions = self.cache.file(&key, self.mirrors.refresh, || {
            let packages = self.resolve(&trixie, &forky, kernel)?;
            // Checked here too, so that a refresh that drifts leaves the last good versions in place.
            check_minor_versions(&packages, &spec.minor_versions)?;
            Ok(serde_json::to_vec(&packages)?)
        })?;
        let debian: BTreeMap<String, Package> = serde_json::from_slice(&versions)?;
        check_minor_versions(&debian, &spec.minor_versions)?;

        // conda's packages are the largest, so they start first.
        let conda = names(Origin::Conda).into_iter().map(|name| Ok((name.clone(), pinned(name, &spec.conda)?)));
        let packages = conda.chain(debian.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?;
        let unpacked =
            parallel::map(&packages, |(name, package)| Ok((name.clone(), (package.clone(), self.download(package)?))))?;
        Ok(Unpacked(unpacked.into_iter().collect()))
    }

    fn resolve(
        &self,
        trixie: &BTreeSet<&String>,
        forky: &BTreeSet<&String>,
        kernel: Option<&str>,
    ) -> Result<BTreeMap<String, Package>> {
        eprintln!("Reading Debian's package indexes");
        let suites: Vec<_> = ["trixie", SECURITY_SUITE].into_iter().chain(forky.first().map(|_| "forky")).collect();
        let indexes = parallel::map(&suites, |suite| {
            Index::fetch(&self.client, &self.mirrors.base_url(suite)?, suite, &self.mirrors.debian_keyring)
        })?;
        let (stable, testing) = (Catalogue::new(&indexes[..2]), Catalogue::new(&indexes[2..]));
        let mut packages = BTreeMap::new();
        for (names, catalogue) in [(trixie, &stable), (forky, &testing)] {
            for name in names {
                let earlier = packages.insert((*name).clone(), catalogue.package(name)?);
                ensure!(earlier.is_none(), "rootfs/packages.toml takes {name} from both trixie and forky");
            }
        }
        if let Some(kernel) = kernel {
            packages.insert(kernel.to_owned(), stable.kernel(kernel)?);
        }
        Ok(packages)
    }

    fn download(&self, package: &Package) -> Result<PathBuf> {
        let Package { name, version, source, file, sha256 } = package;
        self.cache.folder(&format!("package-{sha256}"), |folder| {
            eprintln!("Downloading {name} {version}");
            let mut content = self.client.get_verified(&format!("{}/{file}", self.mirrors.base_url(source)?), sha256);
            if source != CONDA_FORGE {
                content = content.with_context(|| format!("fetching {name}; if Debian has replaced it, use --refresh"));
            }
            unpack::unpack(file, &content?, folder).with_context(|| format!("unpacking {file}"))
        })
    }
}

impl Unpacked {
    pub fn get(&self, name: &str) -> Result<&(Package, PathBuf)> {
        self.0.get(name).with_context(|| format!("rootfs/packages.toml must list the package {name}"))
    }

    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.0.values().map(|(package, _)| package)
    }

    /// Adds the files that `selection` keeps.
    pub fn keep(&self, selection: &Selection, tree: &mut Tree) -> Result<()> {
        for (name, files) in selection.values().flatten() {
            let (package, folder) = self.get(name)?;
            for file in files {
                let is_library = file.starts_with("lib") && !file.contains('/');
                let path = if is_library { format!("{}/{file}", crate::check::LIBRARIES) } else { file.clone() };
                tree.keep(folder, &path).with_context(|| format!("keeping {path} of {name} {}", package.version))?;
            }
        }
        Ok(())
    }
}

fn pinned(name: &str, pins: &BTreeMap<String, CondaPin>) -> Result<Package> {
    let CondaPin { file, sha256 } =
        pins.get(name).with_context(|| format!("rootfs/packages.toml has no [conda.{name}]"))?;
    let version = file.strip_prefix(name).and_then(|rest| rest.split('-').nth(1));
    Ok(Package {
        name: name.to_owned(),
        version: version.with_context(|| format!("{file} is not named {name}-VERSION-BUILD"))?.to_owned(),
        source: CONDA_FORGE.to_owned(),
        file: file.clone(),
        sha256: sha256.clone(),
    })
}

fn check_minor_versions(packages: &BTreeMap<String, Package>, minors: &BTreeMap<String, String>) -> Result<()> {
    for (name, minor) in minors {
        let Some(Package { version, .. }) = packages.get(name) else { continue };
        ensure!(
            version::upstream(version).starts_with(&format!("{minor}.")),
            "Debian has {name} {version}, but rootfs/packages.toml pins {minor}; \
             move the pin only if the previous release can open the new version's data"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pinned_minor_version_passes() {
        let check = |version: &str| {
            let package = Package {
                name: "containerd".into(),
                version: version.into(),
                source: "forky".into(),
                file: String::new(),
                sha256: String::new(),
            };
            check_minor_versions(
                &[("containerd".into(), package)].into(),
                &[("containerd".into(), "2.1".into())].into(),
            )
        };
        assert!(check("2.1.9+ds1-5").is_ok() && check("1:2.1.10-1").is_ok());
        assert!(check("2.2.0-1").is_err() && check("2.10.0-1").is_err());
    }
}
