//! `osctl kubeconfig`

mod merge;

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corten_api::corten::IssueKubeconfigRequest;
use corten_api::corten::certificate_service_client::CertificateServiceClient;
use flate2::read::GzDecoder;
use futures_util::TryStreamExt;

use crate::connection::{Connection, Options, on_each, only};
use crate::{files, output, progress};

const FILE_NAME: &str = "kubeconfig";

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder, or - for standard output [default: the first file of $KUBECONFIG, or ~/.kube/config]
    path: Option<PathBuf>,
    /// Replace another cluster's entries of the same name or, with --merge=false, the whole file
    #[arg(short, long)]
    force: bool,
    /// Keep the file's other entries. With --merge=false the default path is ./kubeconfig
    #[arg(short, long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    merge: bool,
    /// Issue it to this user, in place of an admin. It has only the rights that are bound to the user and groups
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Put the user in this group. May be given twice
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// How long it lasts [default: 2h with --user or --group, or else cluster.adminKubeconfig.certLifetime]
    #[arg(long, value_parser = super::parse_duration, value_name = "DURATION")]
    ttl: Option<Duration>,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = [options.one_node("kubeconfig")?];
    let (fetched, outcome) = on_each(&nodes, async |node| issue(&node.connect().await?, &args).await).await;
    outcome?;
    let fetched = fetched.concat();
    let path = match args.path {
        Some(path) if path == *"-" => return output::print(&fetched),
        Some(path) if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") => path.join(FILE_NAME),
        Some(path) => path,
        None if args.merge => default_path()?,
        None => FILE_NAME.into(),
    };
    let mut report = format!("wrote {}", path.display());
    files::edit_private(&path, |existing| match existing {
        Some(existing) if args.merge => {
            let merged = merge::merge(&existing, &fetched, args.force);
            let merged = merged.with_context(|| format!("merging into {}, which is unchanged", path.display()))?;
            report = format!("merged into {}; the current context is now {}", path.display(), merged.context);
            Ok(merged.text)
        }
        Some(_) if !args.force => bail!("{} exists: use --force to replace it, or --merge", path.display()),
        _ => Ok(fetched),
    })?;
    progress::note(&report);
    Ok(())
}

async fn issue(connection: &Connection, args: &Args) -> Result<String> {
    if args.user.is_none() && args.group.is_empty() && args.ttl.is_none() {
        return fetch(connection).await;
    }
    // An unset shell variable must not make an admin.
    ensure!(args.user.as_deref() != Some(""), "--user is empty");
    let (user, groups) = (args.user.clone().unwrap_or_default(), args.group.clone());
    let request = IssueKubeconfigRequest { user, groups, lifetime: args.ttl.map(TryInto::try_into).transpose()? };
    let reply = CertificateServiceClient::new(connection.transport()).issue_kubeconfig(request).await?;
    Ok(only(reply.into_inner().messages)?.kubeconfig)
}

/// A kubeconfig with a new admin certificate, as YAML.
pub async fn fetch(connection: &Connection) -> Result<String> {
    let chunks = connection.machine().kubeconfig(()).await?.into_inner();
    let archive = chunks.map_ok(|data| data.bytes).try_concat().await?;
    unpack(&archive).context("unpacking the node's kubeconfig")
}

fn unpack(archive: &[u8]) -> Result<String> {
    for entry in tar::Archive::new(GzDecoder::new(archive).take(files::MAX_TEXT_BYTES)).entries()? {
        let entry = entry?;
        if entry.path()?.ends_with(FILE_NAME) {
            return Ok(std::io::read_to_string(entry)?);
        }
    }
    bail!("the archive has no file named {FILE_NAME}")
}

/// The file whose current context kubectl uses.
fn default_path() -> Result<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let first = std::env::split_paths(&listed).find(|path| !path.as_os_str().is_empty());
    first.or_else(|| Some(std::env::home_dir()?.join(".kube/config"))).context("there is no home folder: give a path")
}
