//! `osctl certs` and `osctl config new`

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use corten_api::corten::certificate_service_client::CertificateServiceClient;
use corten_api::corten::{Certificates, RevokeCertificateRequest};
use corten_api::machine::GenerateClientConfigurationRequest;
use corten_config::osconfig::OsConfig;
use corten_pki::Certificate;
use serde_json::json;

use super::members;
use crate::connection::{Connection, Options, on_each, only, parse_osconfig};
use crate::output::{self, FormatOption, Listing};
use crate::{files, progress};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    format: FormatOption,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make every node of the cluster refuse a client of the node API, for good
    #[command(after_help = "Example:\n  osctl certs revoke ./leaked-osconfig")]
    Revoke {
        /// An osconfig, a certificate in PEM, or a fingerprint as `osctl logs machined` shows it
        certificate: String,
    },
}

#[derive(clap::Args)]
pub struct NewArgs {
    /// The file to write, or - for standard output
    #[arg(default_value = "osconfig")]
    path: PathBuf,
    /// Any of os:admin, os:operator, os:reader and os:etcd:backup
    #[arg(long, value_delimiter = ',', default_value = "os:admin")]
    roles: Vec<String>,
    /// How long the certificate lasts
    #[arg(long, default_value = "8760h", value_parser = super::parse_duration, value_name = "DURATION")]
    crt_ttl: Duration,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    match args.command {
        None => list(options, args.format).await,
        Some(Command::Revoke { certificate }) => revoke(options, &certificate).await,
    }
}

pub async fn fetch(connection: &Connection) -> Result<Certificates> {
    only(CertificateServiceClient::new(connection.transport()).list_certificates(()).await?.into_inner().messages)
}

async fn list(options: &Options, format: FormatOption) -> Result<()> {
    let nodes = options.nodes()?;
    let (lists, outcome) =
        on_each(&nodes, async |node| Ok((&node.name, fetch(&node.connect().await?).await?.certificates))).await;
    let mut listing = Listing::new(format.output, ["NODE", "NAME", "EXPIRES", "DAYS LEFT", "SUBJECT"]);
    let mut push = |node: &str, name: &str, subject: &str, fingerprint: &str, end: prost_types::Timestamp| {
        let days = (end.seconds - jiff::Timestamp::now().as_second()).div_euclid(24 * 3600);
        let expires = output::time(Some(end));
        let item = json!({
            "node": node, "name": name, "subject": subject, "fingerprint": fingerprint, "expires": expires, "daysLeft": days,
        });
        listing.push([node, name, item["expires"].as_str().unwrap_or_default(), &days.to_string(), subject], &item)
    };
    let own = own_certificate(options)?;
    push("", "osconfig", &own.subject(), &own.fingerprint(), own.not_after().into())?;
    for (node, certificates) in lists {
        for it in certificates {
            push(node, &it.name, &it.subject, &it.fingerprint, it.not_after.unwrap_or_default())?;
        }
    }
    listing.finish(outcome)
}

fn own_certificate(options: &Options) -> Result<Certificate> {
    let identity = options.context(&mut options.load_osconfig()?)?.identity.take();
    Ok(identity.context("the osconfig's context has no certificate")?.certificate)
}

/// The client certificate in a file, which must be from one of `cas`.
fn certificate_in(path: &Path, cas: &[Certificate]) -> Result<Certificate> {
    let text = files::read_text(path)?;
    let mut found = match Certificate::from_pem(text.trim_start_matches('\u{feff}')) {
        Ok(certificate) => vec![certificate],
        Err(_) if text.contains("client-certificate") => bail!(
            "Kubernetes cannot revoke a kubeconfig's certificate: remove its role bindings, \
             or end all of them with `osctl rotate-ca --talos=false`"
        ),
        Err(_) => {
            let identities = parse_osconfig(path, &text)?.contexts.into_values().filter_map(|it| it.identity);
            identities.map(|identity| identity.certificate).collect()
        }
    };
    found.retain(|leaf| !leaf.is_authority() && cas.iter().any(|ca| leaf.is_signed_by(ca)));
    found.dedup();
    let fingerprints: Vec<_> = found.iter().map(Certificate::fingerprint).collect();
    ensure!(found.len() < 2, "{} has several: give one of {}", path.display(), fingerprints.join(", "));
    found.pop().with_context(|| format!("{} has no client certificate of this cluster's node API", path.display()))
}

async fn revoke(options: &Options, argument: &str) -> Result<()> {
    let (fingerprint, is_admin) = match corten_pki::parse_fingerprint(argument) {
        Ok(fingerprint) => (fingerprint, None),
        Err(_) => {
            let certificate =
                certificate_in(Path::new(argument), &options.context(&mut options.load_osconfig()?)?.cas)?;
            (certificate.fingerprint(), Some(certificate.organizations().iter().any(|role| role == "os:admin")))
        }
    };
    ensure!(
        fingerprint != own_certificate(options)?.fingerprint(),
        "that is the certificate in use: make another with `osctl config new`, and revoke this one with that"
    );
    let nodes = members::all(options).await?;
    let (done, outcome) = on_each(&nodes, async |node| {
        let request = RevokeCertificateRequest { fingerprint: fingerprint.clone() };
        Ok(CertificateServiceClient::new(node.connect().await?.transport()).revoke_certificate(request).await?)
    })
    .await;
    progress::note(&format!("{} of {} nodes now refuse {fingerprint}", done.len(), nodes.len()));
    if is_admin != Some(false) {
        progress::note("An admin can have read the CAs' keys. If this one may have, also run `osctl rotate-ca`.");
    }
    outcome.context("the others learn of it when they next reach a control plane")
}

pub async fn new_config(options: &Options, args: NewArgs) -> Result<()> {
    let in_the_way = || format!("{} already exists: choose another name", args.path.display());
    ensure!(args.path == *"-" || args.path.symlink_metadata().is_err(), in_the_way());
    let request = GenerateClientConfigurationRequest { roles: args.roles, crt_ttl: Some(args.crt_ttl.try_into()?) };
    let mut machine = options.one_node("config new")?.connect().await?.machine();
    let issued = only(machine.generate_client_configuration(request).await?.into_inner().messages)?;
    let mut config = OsConfig::parse(&issued.talosconfig)?;
    let (endpoints, nodes) = options.addresses(options.context(&mut options.load_osconfig()?)?);
    for context in config.contexts.values_mut() {
        (context.endpoints, context.nodes) = (endpoints.clone(), nodes.clone());
    }
    if args.path == *"-" {
        return output::print(&config.to_yaml());
    }
    files::edit_private(&args.path, |old| old.is_none().then(|| config.to_yaml()).with_context(in_the_way))?;
    progress::note(&format!("wrote {}", args.path.display()));
    Ok(())
}

/// What to say of a client certificate in its last 30 days.
pub fn expiry_warning(certificate: &Certificate, now: SystemTime) -> Option<String> {
    let left = certificate.not_after().duration_since(now).ok().filter(|left| *left < Duration::from_hours(30 * 24))?;
    let hours = left.as_secs() / 3600;
    let left = if hours < 48 { format!("{hours} hours") } else { format!("{} days", hours / 24) };
    Some(format!("warning: your certificate expires in {left}; an admin makes a new one with `osctl config new`"))
}

#[cfg(test)]
mod tests {
    use corten_pki::{CertificateAuthority, KeyAlgorithm};

    use super::*;

    #[test]
    fn the_warning_starts_a_month_before_the_end() {
        let now = SystemTime::now();
        let ca = CertificateAuthority::generate(None, KeyAlgorithm::Ed25519, now).unwrap();
        let certificate = ca.issue(&corten_config::osconfig::admin_request(), now).unwrap().certificate;
        let at = |hours_left| expiry_warning(&certificate, certificate.not_after() - Duration::from_hours(hours_left));
        assert_eq!(at(31 * 24), None);
        assert!(at(29 * 24).unwrap().contains("in 29 days"));
        assert!(at(5).unwrap().contains("in 5 hours"));
    }
}
