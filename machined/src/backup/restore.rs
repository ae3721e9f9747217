//! Makes a member's data from a snapshot, with etcd's own tool. An etcd that only we can reach then opens it, so that
//! it is checked and mended before anything acts on it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use corten_config::ControlPlane;
use corten_node::{accounts, etcd_snapshot};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType, DeleteOptions, GetOptions};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;

use super::schedule::LINEAGE_KEY;
use crate::etcd::{Change, Client, Founder, call, full_key};
use crate::seal::Sealer;
use crate::services::Cgroups;
use crate::{encryption, policy};

pub const SNAPSHOT: &str = "snapshot.db";
const DATA: &str = "data";
const LOG: &str = "log";
/// etcd wants a port in the name of a socket too.
const SOCKET: &str = "client:0";
const CGROUP: &str = "etcd-recovery";
/// More writes than a cluster makes between a snapshot and its loss, so that no client has seen a later revision.
const REVISION_BUMP: &str = "1000000000";
const TOKENS: &str = "tokens/";
const PATIENCE: Duration = Duration::from_mins(30);

pub async fn end_programs() {
    if let Err(error) = Cgroups::detect().empty(CGROUP).await {
        tracing::warn!("{CGROUP}: {error:#}");
    }
}

fn start(folder: &Path, program: &str, args: &[&str]) -> anyhow::Result<Child> {
    let mut command = Command::new(program);
    command.args(args).current_dir(folder).uid(accounts::ETCD.id).gid(accounts::ETCD.id).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(folder.join(LOG))?);
    let child = command.spawn().with_context(|| format!("starting {program}"))?;
    // There the next machined finds it.
    if let Some(Err(error)) = child.id().map(|pid| Cgroups::detect().join(CGROUP, pid)) {
        tracing::warn!("{program}: {error:#}");
    }
    Ok(child)
}

/// The line of a program's output that says why it ended.
fn complaint(output: &str) -> String {
    let is_cause = |line: &&str| ["Error:", "panic:", "fatal error:"].iter().any(|start| line.starts_with(start));
    output.lines().find(is_cause).or(output.lines().next_back()).unwrap_or_default().chars().take(300).collect()
}

fn last_words(folder: &Path) -> String {
    complaint(&String::from_utf8_lossy(&fs::read(folder.join(LOG)).unwrap_or_default()))
}

/// `folder` holds [`SNAPSHOT`]. Returns etcd's `member` folder, which is on the disk.
pub async fn restore(
    folder: &Path,
    founder: &Founder,
    control_plane: &ControlPlane,
    skip_hash_check: bool,
) -> anyhow::Result<PathBuf> {
    let work = async {
        unpack(folder, founder, skip_hash_check).await?;
        let (mut etcd, client) = open(folder, founder).await?;
        encryption::check_readable(&client, control_plane).await?;
        mend(&client, control_plane).await.context("preparing the restored data")?;
        // Each write that it acknowledged is in its log.
        etcd.kill().await?;
        let synced = File::open(folder)?;
        spawn_blocking(move || rustix::fs::syncfs(synced)).await??;
        Ok(folder.join(DATA).join("member"))
    };
    tokio::time::timeout(PATIENCE, work).await.context("the restore did not end in time")?
}

async fn unpack(folder: &Path, founder: &Founder, skip_hash_check: bool) -> anyhow::Result<()> {
    let snapshot = File::open(folder.join(SNAPSHOT))?;
    // etcd's tool would take an empty file for a new database.
    ensure!(snapshot.metadata()?.len() > 0, "the snapshot is empty");
    std::os::unix::fs::fchown(&snapshot, Some(accounts::ETCD.id), None)?;
    if !skip_hash_check {
        spawn_blocking(move || etcd_snapshot::verify(&snapshot)).await?.map_err(|error| {
            anyhow::anyhow!(
                "{error}: use another. Only a copy of etcd's member/snap/db needs --recover-skip-hash-check"
            )
        })?;
    }
    let cluster = format!("--initial-cluster={}={}", founder.name, founder.peer_url);
    let (name, token) = (format!("--name={}", founder.name), format!("--initial-cluster-token={}", founder.token));
    let mut args = vec!["snapshot", "restore", SNAPSHOT, "--data-dir", DATA, &name, &cluster, &token];
    args.extend(["--initial-advertise-peer-urls", &founder.peer_url, "--skip-hash-check"]);
    // Every watcher then finds its revision compacted, and lists again.
    args.extend(["--bump-revision", REVISION_BUMP, "--mark-compacted"]);
    let status = start(folder, "/usr/bin/etcdutl", &args)?.wait().await?;
    ensure!(status.success(), "etcd cannot restore the snapshot: {}", last_words(folder));
    Ok(fs::remove_file(folder.join(SNAPSHOT))?)
}

async fn open(folder: &Path, founder: &Founder) -> anyhow::Result<(Child, Client)> {
    let (name, url) = (format!("--name={}", founder.name), format!("unix://{SOCKET}"));
    let mut args = vec![&name, "--data-dir", DATA, "--listen-client-urls", &url, "--advertise-client-urls", &url];
    args.extend(["--listen-peer-urls=unix://peer:0", "--enable-grpc-gateway=false", "--quota-backend-bytes=-1"]);
    args.extend(["--heartbeat-interval=10", "--election-timeout=100", "--log-level=error"]);
    let mut etcd = start(folder, "/usr/bin/etcd", &args)?;
    loop {
        if etcd.try_wait()?.is_some() {
            bail!("etcd cannot open the snapshot: {}", last_words(folder));
        }
        if let Ok(client) = Client::on_socket(&folder.join(SOCKET)).await
            && call(client.raw().get("health", None)).await.is_ok()
        {
            return Ok((etcd, client));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Takes out what held only for the cluster as it was.
async fn mend(client: &Client, control_plane: &ControlPlane) -> anyhow::Result<()> {
    let mut etcd = client.raw();
    for alarm in call(etcd.alarm(AlarmAction::Get, AlarmType::None, None)).await?.alarms() {
        let mut of_member = AlarmOptions::new();
        of_member.with_member(alarm.member_id());
        call(etcd.alarm(AlarmAction::Deactivate, alarm.alarm(), Some(of_member))).await?;
    }
    // Any of them may have been spent or revoked since.
    call(etcd.delete(full_key(TOKENS), Some(DeleteOptions::new().with_prefix()))).await?;
    // Elections that nobody holds any more.
    let ours = call(etcd.get(full_key(""), Some(GetOptions::new().with_prefix().with_keys_only()))).await?;
    for leased in ours.kvs().iter().filter(|record| record.lease() != 0) {
        call(etcd.delete(leased.key(), None)).await?;
    }
    client.commit(Change::default().delete(LINEAGE_KEY)).await?;
    encryption::declare_keys(client, control_plane).await?;
    policy::carry_into(client, &Sealer::of(control_plane)).await
}
