//! Which etcd runs: the bundled one, or a kept copy of the one that the data belongs to.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::membership::{Membership, load, save};
use super::version::{Choice, Minor, check_upgrade, choose};
use super::{DATA, SERVICE, snapshot_to_disk};
use crate::containers::BinaryStore;
use crate::facts::{bundle, ephemeral_is_ready};
use crate::lifecycle::PowerOperation;
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{Flags, ServiceStatus, is_ready};
use crate::upgrade::{Activity, is_on_trial};

const BUNDLED: &str = "/usr/bin/etcd";

/// The etcd that the data belongs to. It lies in etcd's folder, and so shares the data's fate.
#[derive(Serialize, Deserialize)]
struct Record {
    version: String,
}

pub(super) fn record_path() -> PathBuf {
    Path::new(DATA).join("corten-version.json")
}

fn record(version: &str) -> anyhow::Result<()> {
    save(&record_path(), &Record { version: version.to_owned() })
}

/// New data belongs to the bundled etcd.
fn data_version() -> anyhow::Result<String> {
    if let Some(Record { version }) = load(&record_path())? {
        return Ok(version);
    }
    let bundled = &bundle()?.etcd;
    record(bundled).map(|()| bundled.clone())
}

/// Gives the data to the bundled etcd. The copy comes first, so that a recorded version is one that any slot can run.
async fn adopt_bundled() -> anyhow::Result<()> {
    let adopt = || {
        let (copies, version) = (BinaryStore::of(SERVICE), &bundle()?.etcd);
        copies.add(version, File::open(BUNDLED)?)?;
        record(version)?;
        Ok(copies.collect([version.as_str()])?)
    };
    spawn_blocking(adopt).await?
}

/// The switch cannot be undone, so the new etcd must first show that it runs here and takes our flags and the config's.
async fn try_bundled(store: &Store) -> anyhow::Result<()> {
    let mut flags = Flags::default();
    for (name, value) in super::version::flags(bundle()?.etcd.parse()?) {
        flags.set(name, value);
    }
    let active = MachineConfig::active(store).context("the node has no config")?;
    let control_plane = active.config.control_plane.as_ref().context("the node is no control plane")?;
    let args = flags.with_extra(&control_plane.etcd.extra_args);
    let args: Vec<_> = args.iter().map(String::as_str).chain(["--version"]).collect();
    // Its output ends with the whole list of flags.
    let first_line =
        |error: anyhow::Error| anyhow::anyhow!("{}", format!("{error:#}").lines().next().unwrap_or_default());
    crate::tool::run(BUNDLED, &args, "")
        .await
        .map_err(first_line)
        .context("the old etcd runs on, as the new one does not start")
}

async fn kept(version: &str) -> anyhow::Result<String> {
    let (minor, source): (Minor, _) = (version.parse()?, version.to_owned());
    spawn_blocking(move || BinaryStore::of(SERVICE).verified(&source)).await?.with_context(|| {
        format!("the data needs etcd {minor}, and the node has no sound copy of it: go to a release with etcd {minor}")
    })
}

/// Refuses a release whose etcd cannot follow this node's data, and makes sure that it finds the binary that can.
pub async fn prepare_for_upgrade(store: &Store, new_version: &str) -> anyhow::Result<()> {
    if !Membership::is_active(store)? {
        return Ok(());
    }
    let version = data_version()?;
    let (data, new): (Minor, Minor) = (version.parse()?, new_version.parse()?);
    check_upgrade(data, new)?;
    match bundle()?.etcd.parse::<Minor>()? {
        _ if new == data => Ok(()),
        bundled if bundled == data => adopt_bundled().await,
        _ => kept(&version).await.map(drop),
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub struct EtcdBinary {
    pub version: String,
    pub path: String,
    bundled: String,
}

impl EtcdBinary {
    pub const ID: &str = "local";
}

impl Resource for EtcdBinary {
    const DEFINITION: Definition = Definition::new("etcd", "EtcdBinaries.etcd.corten.dev", "EtcdBinary")
        .columns(&[("Running", "{.version}"), ("Bundled", "{.bundled}")]);
}

pub struct BinaryChooser;

impl Controller for BinaryChooser {
    const NAME: &'static str = "etcd-version";

    fn wire(wiring: &Wiring) {
        wiring.input::<Membership>().input::<ServiceStatus>().input::<Activity>().output::<EtcdBinary>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let is_member = pass.get::<Membership>(Membership::ID).is_some();
        if !is_member || !ephemeral_is_ready(pass) || PowerOperation::current(pass).is_some() {
            return Ok(());
        }
        let (data, bundled) = (data_version()?, &bundle()?.etcd);
        let choice = choose(data.parse()?, bundled.parse()?, is_on_trial(pass));
        let binary = |version: &str, path| EtcdBinary { version: version.to_owned(), path, bundled: bundled.clone() };
        if choice == Choice::Bundled {
            pass.put(EtcdBinary::ID, binary(bundled, BUNDLED.to_owned()));
        } else if pass.get::<EtcdBinary>(EtcdBinary::ID).is_none_or(|running| running.version != data) {
            pass.put(EtcdBinary::ID, binary(&data, kept(&data).await?));
        }

        match choice {
            Choice::Kept => {}
            Choice::KeptUntilBlessed => pass.waiting(format!("the slot to pass its trial, before etcd {bundled} runs")),
            // Copying would delay etcd's start, and a snapshot needs it up.
            _ if !is_ready(pass, SERVICE) => {}
            Choice::Bundled if data == *bundled && BinaryStore::of(SERVICE).contains(&data) => {}
            Choice::Bundled => adopt_bundled().await?,
            Choice::SnapshotAndSwitch => {
                try_bundled(pass).await?;
                snapshot_to_disk(pass, &format!("etcd-{}", data.parse::<Minor>()?)).await?;
                adopt_bundled().await?;
                tracing::info!("etcd goes from {data} to {bundled}");
                pass.waker().wake();
            }
        }
        Ok(())
    }
}
