//! Debian's chain of trust: a signed release names an index by hash, and the index each package.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use super::http::Client;
use super::{Package, version};

const INDEX: &str = "main/binary-amd64/Packages.xz";

/// The verified list of one suite's packages.
pub struct Index {
    suite: String,
    text: String,
}

impl Index {
    pub fn fetch(client: &Client, mirror: &str, suite: &str, keyring: &Path) -> Result<Self> {
        let url = format!("{mirror}/dists/{suite}/InRelease");
        let release = signed_text(&client.get(&url)?, keyring).with_context(|| format!("refusing {url}"))?;
        let sha256 = index_hash(&release, suite).with_context(|| format!("refusing {url}"))?;
        if let Some(date) = expired(&release, Timestamp::now())? {
            eprintln!("warning: {url} expired on {date}; the mirror may lack recent fixes");
        }
        // Asking by hash cannot race with an update of the mirror.
        let url = format!("{mirror}/dists/{suite}/main/binary-amd64/by-hash/SHA256/{sha256}");
        let mut text = String::new();
        liblzma::read::XzDecoder::new(&client.get_verified(&url, sha256)?[..]).read_to_string(&mut text)?;
        Ok(Self { suite: suite.to_owned(), text })
    }
}

/// The newest version of each package in some indexes.
pub struct Catalogue<'a>(HashMap<&'a str, (&'a Index, &'a str)>);

impl<'a> Catalogue<'a> {
    pub fn new(indexes: impl IntoIterator<Item = &'a Index>) -> Self {
        let mut newest = HashMap::<_, (_, &str)>::new();
        let version = |stanza| field(stanza, "Version").unwrap_or_default();
        for index in indexes {
            for stanza in index.text.split("\n\n") {
                let Some(name) = field(stanza, "Package") else { continue };
                if newest.get(name).is_none_or(|(_, known)| version::compare(version(stanza), version(known)).is_gt()) {
                    newest.insert(name, (index, stanza));
                }
            }
        }
        Self(newest)
    }

    pub fn package(&self, name: &str) -> Result<Package> {
        let (index, stanza) = self.find(name)?;
        let get = |key| field(stanza, key).map(str::to_owned).with_context(|| format!("{name} has no {key}"));
        Ok(Package {
            name: name.to_owned(),
            version: get("Version")?,
            source: index.suite.clone(),
            file: get("Filename")?,
            sha256: get("SHA256")?,
        })
    }

    /// The kernel that a metapackage stands for.
    pub fn kernel(&self, metapackage: &str) -> Result<Package> {
        let depends = field(self.find(metapackage)?.1, "Depends").unwrap_or_default();
        let name = depends.split([' ', ',']).find(|word| word.starts_with("linux-image-"));
        self.package(name.with_context(|| format!("{metapackage} depends on no kernel"))?)
    }

    fn find(&self, name: &str) -> Result<(&'a Index, &'a str)> {
        self.0.get(name).copied().with_context(|| format!("Debian has no package {name}; correct it in rootfs/"))
    }
}

/// The part of a clear-signed file that a key of `keyring` vouches for.
fn signed_text(signed: &[u8], keyring: &Path) -> Result<String> {
    ensure!(
        keyring.is_file(),
        "{} is missing; install debian-archive-keyring, or set CORTEN_DEBIAN_KEYRING",
        keyring.display()
    );
    let folder = tempfile::tempdir()?;
    let (input, text) = (folder.path().join("signed"), folder.path().join("text"));
    fs::write(&input, signed)?;
    let mut gpgv = Command::new("gpgv");
    gpgv.args(["--status-fd", "1", "--keyring"]).arg(std::path::absolute(keyring)?);
    let output = gpgv.arg("--output").args([&text, &input]).output().context("running gpgv; is it installed?")?;
    // Debian signs with several keys. The exit status is a failure if even one is newer than the keyring.
    let status = String::from_utf8_lossy(&output.stdout);
    let reported = |word: &str| status.lines().any(|line| line.split(' ').nth(1) == Some(word));
    ensure!(
        reported("GOODSIG") && !reported("BADSIG"),
        "it has no good signature from a key in {}:\n{}",
        keyring.display(),
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(fs::read_to_string(text)?)
}

fn index_hash<'a>(release: &'a str, suite: &str) -> Result<&'a str> {
    let codename = field(release, "Codename").unwrap_or_default();
    ensure!(codename == suite, "it is the release of {codename:?}, not of {suite:?}");
    let rows = release.lines().skip_while(|line| *line != "SHA256:").skip(1).take_while(|line| line.starts_with(' '));
    let hash = rows.filter(|row| row.split(' ').next_back() == Some(INDEX)).find_map(|row| row.split(' ').nth(1));
    hash.with_context(|| format!("it gives no SHA-256 for {INDEX}"))
}

fn expired(release: &str, now: Timestamp) -> Result<Option<&str>> {
    let Some(date) = field(release, "Valid-Until") else { return Ok(None) };
    Ok((DateTimeParser::new().parse_timestamp(date)? < now).then_some(date))
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(suite: &str, packages: &[(&str, &str, &str)]) -> Index {
        let stanza = |(name, version, depends): &(&str, &str, &str)| {
            format!("Package: {name}\nVersion: {version}\nDepends: {depends}\nFilename: f\nSHA256: 0\n\n")
        };
        Index { suite: suite.into(), text: packages.iter().map(stanza).collect() }
    }

    #[test]
    fn the_newest_version_wins_whichever_suite_has_it() {
        let main = index("main", &[("a", "1.9-1", ""), ("b", "1.10-1", ""), ("meta", "1", "linux-image-1 (= 1)")]);
        let security = index(
            "security",
            &[("a", "1.10-1", ""), ("b", "1.9-1", ""), ("meta", "2", "a, linux-image-2"), ("linux-image-2", "2", "")],
        );
        let catalogue = Catalogue::new([&main, &security]);
        assert_eq!(catalogue.package("a").unwrap().source, "security");
        assert_eq!(catalogue.package("b").unwrap().source, "main");
        assert_eq!(catalogue.kernel("meta").unwrap().name, "linux-image-2");
        assert!(catalogue.package("c").unwrap_err().to_string().contains("no package c"));
    }

    #[test]
    fn a_release_gives_its_own_suite_a_sha256() {
        let release =
            format!("Codename: trixie\nMD5Sum:\n weak 1 {INDEX}\nSHA256:\n no 1 x/{INDEX}\n yes  1 {INDEX}\n");
        assert_eq!(index_hash(&release, "trixie").unwrap(), "yes");
        assert!(index_hash(&release, "forky").is_err());
    }

    #[test]
    fn a_release_expires_at_its_date() {
        let release = "Valid-Until: Fri, 06 Nov 2026 08:08:01 UTC\n";
        assert!(expired(release, "2026-11-06T08:08:00Z".parse().unwrap()).unwrap().is_none());
        assert!(expired(release, "2026-11-06T08:08:02Z".parse().unwrap()).unwrap().is_some());
    }
}
