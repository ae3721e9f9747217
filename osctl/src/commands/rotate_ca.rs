//! `osctl rotate-ca`

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use corten_config::Config;
use corten_config::osconfig::{Context, admin_request};
use corten_config::rotation::{Authority, Rotation, Stage};

use super::{apply_config, certs, config, members};
use crate::connection::{Connection, Node, Options, on_each};
use crate::progress::Progress;
use crate::{files, progress};

const POLL: Duration = Duration::from_millis(200);
/// Nothing but their own pods' status waits for a worker, so several may change together.
const WORKERS_AT_ONCE: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Only say what would happen. Give --dry-run=false to rotate
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dry_run: bool,
    /// Replace the CA of the node API
    #[arg(long, alias = "os", default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    talos: bool,
    /// Replace the CA of Kubernetes
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    kubernetes: bool,
    /// The control planes, in place of the cluster's members
    #[arg(long, value_delimiter = ',', value_name = "NODES")]
    control_plane_nodes: Vec<String>,
    /// The workers, in place of the cluster's members
    #[arg(long, value_delimiter = ',', value_name = "NODES", requires = "control_plane_nodes")]
    worker_nodes: Vec<String>,
    /// How long each node may take for each step
    #[arg(long, default_value = "10m", value_parser = super::parse_duration, value_name = "DURATION")]
    timeout: Duration,
}

fn title(authority: Authority) -> &'static str {
    if authority == Authority::NodeApi { "the node API" } else { "Kubernetes" }
}

fn parse(text: &str) -> Result<Config> {
    Ok(corten_config::parse_stored(text.as_bytes()).context("reading the node's config")?.config)
}

async fn fetch_config(connection: &Connection) -> Result<Config> {
    parse(&apply_config::fetch_revision(connection, 0).await?.text)
}

async fn survey(options: &Options, args: &Args) -> Result<Vec<(String, Config)>> {
    let nodes = if args.control_plane_nodes.is_empty() {
        members::all(options).await?
    } else {
        options.nodes_at(&[&args.control_plane_nodes[..], &args.worker_nodes].concat())?
    };
    let (configs, outcome) =
        on_each(&nodes, async |node| Ok((node.name.clone(), fetch_config(&node.connect().await?).await?))).await;
    outcome.context("a node that missed the rotation would be cut off, so each must answer or be removed first")?;
    Ok(configs)
}

/// The rotations of an interrupted run, or else new ones.
fn plan(journal: &Path, args: &Args, configs: &[Config]) -> Result<Vec<Rotation>> {
    if journal.exists() {
        let rotations = Rotation::read_journal(files::read_text(journal)?.as_bytes());
        let rotations = rotations.with_context(|| format!("reading {}", journal.display()))?;
        ensure!(
            rotations.iter().all(|rotation| configs.iter().all(|config| rotation.covers(config))),
            "{} is of an unfinished rotation of other CAs: finish that on its cluster, or delete the file",
            journal.display()
        );
        progress::note(&format!("going on with the rotation in {}", journal.display()));
        return Ok(rotations);
    }
    ensure!(args.talos || args.kubernetes, "with --talos=false and --kubernetes=false there is nothing to rotate");
    let chosen = Authority::ALL.into_iter().zip([args.talos, args.kubernetes]).filter(|(_, is_chosen)| *is_chosen);
    let begin =
        |(authority, _)| Rotation::begin(authority, configs, SystemTime::now())?.context("no node is a control plane");
    chosen.map(begin).collect()
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let osconfig = options.osconfig_path()?;
    ensure!(osconfig != *"-", "the osconfig gets a new certificate, so it must be a file");
    let journal: PathBuf = osconfig.with_added_extension("rotation");
    let (names, configs): (Vec<_>, Vec<_>) = survey(options, &args).await?.into_iter().unzip();
    let rotations = plan(&journal, &args, &configs)?;
    let of_type = |is_worker: bool| {
        let chosen = names.iter().zip(&configs).filter(|(_, config)| config.control_plane.is_none() == is_worker);
        chosen.map(|(name, _)| name.clone()).collect::<Vec<_>>()
    };
    let (control_planes, workers) = (of_type(false), of_type(true));
    if args.dry_run {
        let titles: Vec<_> = rotations.iter().map(|rotation| title(rotation.authority)).collect();
        progress::note(&format!("This would replace the CA of {} on {}.", titles.join(" and of "), names.join(", ")));
        progress::note("Every client certificate from an old CA would stop working. To do it, add --dry-run=false.");
        return Ok(());
    }
    files::edit_private(&journal, |_| Ok(Rotation::write_journal(&rotations)))?;

    let batches: Vec<_> = control_planes.chunks(1).chain(workers.chunks(WORKERS_AT_ONCE)).collect();
    for rotation in &rotations {
        for stage in Stage::ALL {
            for batch in &batches {
                // Anew, since the osconfig changes between the stages.
                let nodes = options.nodes_at(batch)?;
                let (_, outcome) =
                    on_each(&nodes, async |node| advance(node, rotation, stage, args.timeout).await).await;
                outcome.context("the cluster works as it is; run the same command again to go on")?;
            }
            if rotation.authority == Authority::NodeApi {
                config::edit(options, |config| follow(options.context(config)?, rotation, stage))?;
            }
        }
    }
    std::fs::remove_file(&journal).with_context(|| format!("removing {}", journal.display()))?;
    report(&rotations, &configs, &osconfig);
    Ok(())
}

async fn advance(node: &Node, rotation: &Rotation, stage: Stage, limit: Duration) -> Result<()> {
    let progress = Progress::new(&node.name);
    let step = async {
        let config = node.retry(&progress, async |connection| fetch_config(&connection).await).await?;
        let (is_worker, is_done) = (config.control_plane.is_none(), rotation.patch(stage, &config)?.is_none());
        // A worker's certificates follow the control planes', which can be a stage ahead of its config.
        if is_worker && is_done && stage == Stage::Trust {
            return Ok(());
        }
        if !is_worker {
            settle(node, rotation.authority, &progress).await?;
        }
        let change = |text: &str| match rotation.patch(stage, &parse(text)?)? {
            Some(patch) => Ok(corten_config::patch(text.as_bytes(), &[patch])?),
            None => Ok(text.to_owned()),
        };
        apply_config::How::default().change(node, &progress, change).await?;
        settle(node, rotation.authority, &progress).await
    };
    progress.within(limit, step).await?;
    let done = match stage {
        Stage::Trust => "trusts the new CA",
        Stage::Issue => "has certificates from the new CA",
        Stage::Retire => "no longer trusts the old CA",
    };
    progress.note(&format!("{} {done}", title(rotation.authority)));
    Ok(())
}

async fn settle(node: &Node, authority: Authority, progress: &Progress) -> Result<()> {
    node.retry(progress, async |connection| {
        loop {
            let state = certs::fetch(&connection).await?;
            let pending = if authority == Authority::NodeApi { state.api_pending } else { state.kubernetes_pending };
            let Some(first) = pending.first() else { return Ok(()) };
            progress.waiting(&format!("waiting for {first}"));
            tokio::time::sleep(POLL).await;
        }
    })
    .await
}

/// Brings the client to where all nodes now are.
fn follow(context: &mut Context, rotation: &Rotation, stage: Stage) -> Result<()> {
    let new = rotation.new.certificate();
    match (stage, &context.identity) {
        (_, None) => bail!("the osconfig's context has lost its certificate"),
        (Stage::Trust, Some(identity)) if !identity.certificate.is_signed_by(new) => {
            context.cas.insert(0, new.clone());
            context.identity = Some(rotation.new.issue(&admin_request(), SystemTime::now())?);
        }
        (Stage::Retire, _) => context.cas.retain(|ca| !rotation.old.contains(ca)),
        _ => {}
    }
    Ok(())
}

fn report(rotations: &[Rotation], configs: &[Config], osconfig: &Path) {
    for rotation in rotations {
        progress::note(&match rotation.authority {
            Authority::NodeApi => {
                format!("{} has a new certificate; `osctl config new` makes others.", osconfig.display())
            }
            Authority::Kubernetes => {
                "Old kubeconfigs no longer work: fetch one with `osctl kubeconfig --force`.".to_owned()
            }
        });
        let others: std::collections::BTreeSet<_> =
            configs.iter().flat_map(|config| rotation.others(config)).map(|ca| ca.fingerprint()).collect();
        for fingerprint in others {
            progress::note(&format!(
                "warning: {}.acceptedCAs still lets in the CA {fingerprint}",
                rotation.authority.section()
            ));
        }
    }
    progress::note(
        "Your saved configs, secrets bundle and join tokens name the old CAs. See `osctl gen secrets --help`.",
    );
}
