//! Where packages come from.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use rattler_conda_types::{Channel, ChannelConfig};

use super::{CONDA_FORGE, SECURITY_SUITE};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Package sources")]
pub struct Mirrors {
    /// Ask Debian for its current versions, in place of those that an earlier build found
    #[arg(long, env = "CORTEN_REFRESH", value_parser = clap::builder::FalseyValueParser::new())]
    pub refresh: bool,
    /// Debian's archive [default: the one that apt uses]
    #[arg(long, env = "CORTEN_DEBIAN_MIRROR", value_name = "URL")]
    debian_mirror: Option<String>,
    /// Debian's security archive [default: the one that apt uses]
    #[arg(long, env = "CORTEN_SECURITY_MIRROR", value_name = "URL")]
    security_mirror: Option<String>,
    /// The conda-forge channel, by name or URL
    #[arg(long, env = "CORTEN_CONDA_MIRROR", value_name = "CHANNEL", default_value = CONDA_FORGE)]
    conda_mirror: String,
    /// The keys that may sign Debian's releases
    #[arg(long, env = "CORTEN_DEBIAN_KEYRING", value_name = "FILE")]
    #[arg(default_value = "/usr/share/keyrings/debian-archive-keyring.gpg")]
    pub debian_keyring: PathBuf,
}

/// Picks Debian's own `archive` from lines of `ORIGIN|URL`. A third party's may have the same path.
fn find_archive<'a>(sources: &'a str, archive: &str) -> Option<&'a str> {
    let of_debian = sources.lines().filter_map(|line| line.strip_prefix("Debian|"));
    of_debian.map(|url| url.trim_end_matches('/')).find(|url| url.starts_with("http") && url.ends_with(archive))
}

fn debian_archive(given: Option<&str>, archive: &str) -> Result<String> {
    if let Some(url) = given {
        return Ok(url.trim_end_matches('/').to_owned());
    }
    let listing = Command::new("apt-get").args(["indextargets", "--format", "$(ORIGIN)|$(REPO_URI)"]).output();
    let sources = listing.map(|listing| listing.stdout).unwrap_or_default();
    find_archive(&String::from_utf8_lossy(&sources), archive).map(str::to_owned).with_context(|| {
        format!(
            "apt knows no Debian mirror ending in {archive}. On Debian, run `apt-get update`; elsewhere, \
             set CORTEN_DEBIAN_MIRROR and CORTEN_SECURITY_MIRROR to the URLs of a mirror"
        )
    })
}

impl Mirrors {
    /// For a Debian suite, or `conda-forge`.
    pub(super) fn base_url(&self, source: &str) -> Result<String> {
        match source {
            CONDA_FORGE => {
                let config = ChannelConfig::default_with_root_dir(PathBuf::from("/"));
                let channel = Channel::from_str(&self.conda_mirror, &config).context("reading --conda-mirror")?;
                Ok(format!("{}/linux-64", channel.base_url.url().as_str().trim_end_matches('/')))
            }
            SECURITY_SUITE => debian_archive(self.security_mirror.as_deref(), "/debian-security"),
            _ => debian_archive(self.debian_mirror.as_deref(), "/debian"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_debians_own_archives_are_taken_from_apt() {
        let sources = "Vendor|https://vendor.example/linux/debian/\nDebian|cdrom://disc/debian/\n\
                       Debian|http://mirror.example/debian-security/\nDebian|http://mirror.example/debian/\n";
        assert_eq!(find_archive(sources, "/debian"), Some("http://mirror.example/debian"));
        assert_eq!(find_archive(sources, "/debian-security"), Some("http://mirror.example/debian-security"));
        assert_eq!(find_archive("Ubuntu|http://mirror.example/ubuntu/\n", "/debian"), None);
    }
}
