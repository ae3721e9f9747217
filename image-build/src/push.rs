//! `image-build push`

use std::net::IpAddr;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use corten_config::{ImageRef, Registries, RegistryAuth, RegistryEndpoint, RegistryTls};
use corten_pki::{Certificate, Secret};

/// Not a flag, because any user of the machine can read a command line.
const PASSWORD: &str = "REGISTRY_PASSWORD";

#[derive(clap::Args)]
pub struct Options {
    /// The upgrade file
    file: PathBuf,
    /// Where to put it, such as registry.example.com/corten:1.2.0
    #[arg(value_name = "REF")]
    image: ImageRef,
    /// Use HTTP without TLS. A loopback registry gets that anyway, unless --ca is given
    #[arg(long, conflicts_with = "ca")]
    plain_http: bool,
    /// Certificates in PEM to trust, besides the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Log in as this user, with the password in REGISTRY_PASSWORD
    #[arg(long, env = "REGISTRY_USERNAME")]
    username: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { file, image, .. } = options;
    let registries = Registries::default();
    let endpoint = registries.endpoints(image.registry()).pop();
    let mut api = endpoint.with_context(|| format!("{image} does not start with a registry's host"))?.api;
    let host = api.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    if options.plain_http || (is_loopback && options.ca.is_none()) {
        api = format!("http://{}/v2/", image.registry()).parse()?;
    }
    let mut tls = RegistryTls::default();
    if let Some(path) = &options.ca {
        let read = || anyhow::Ok(Certificate::all_from_pem(fs::read(path)?)?);
        tls.cas = read().with_context(|| format!("reading {}", path.display()))?;
    }
    let auth = options.username.clone().map(|username| {
        let password = env::var(PASSWORD).ok().with_context(|| format!("set {PASSWORD} to the user's password"))?;
        anyhow::Ok(RegistryAuth::Password { username, password: Secret::new(password) })
    });
    let auth = auth.transpose()?;
    let endpoint = RegistryEndpoint { api, is_mirror: false, tls: Some(&tls), auth: auth.as_ref() };
    let digest = corten_registry::push(file, image, &endpoint).with_context(|| format!("pushing to {image}"))?;
    println!("{image}@{digest}");
    Ok(())
}
