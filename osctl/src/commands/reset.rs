//! `osctl reset`

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use corten_api::machine::{ResetPartitionSpec, ResetRequest, reset_request};
use corten_api::storage::storage_service_client::StorageServiceClient;

use super::power::{Descent, RECHECK_PAUSE, Wait, boot_id, endpoints_last, subscribe};
use crate::connection::{DialError, Node, Options, on_each, only};
use crate::output::escape_line;
use crate::progress::{self, Progress};

const STATE: &str = "STATE";
const EPHEMERAL: &str = "EPHEMERAL";
const CONTENTS: [(&str, &str); 3] = [
    (STATE, "the machine config, with the cluster's keys"),
    (EPHEMERAL, "etcd's data and the snapshots kept on the node, images, logs, and the data of pods"),
    ("META", "the record of upgrades"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The volumes to erase. The OS stays [default: STATE,EPHEMERAL, unless --wipe-mode is given]
    #[arg(long, value_delimiter = ',', value_name = "LABELS", value_parser = CONTENTS.map(|(label, _)| label))]
    system_labels_to_wipe: Vec<String>,
    /// Other disks to erase, such as /dev/sdb
    #[arg(long, value_delimiter = ',', value_name = "DISKS")]
    user_disks_to_wipe: Vec<String>,
    /// Without labels, all and system-disk erase the whole system disk, and the OS with it
    #[arg(long, value_enum, value_name = "MODE")]
    wipe_mode: Option<WipeMode>,
    /// Drain the node first
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    graceful: bool,
    /// Reboot afterwards, or else power off [default: reboot if the OS stays]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    reboot: Option<bool>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WipeMode {
    All,
    SystemDisk,
    UserDisks,
}

impl Args {
    fn request(&self) -> ResetRequest {
        let labels = match (self.wipe_mode, &self.system_labels_to_wipe[..]) {
            (None, []) => &[STATE.to_owned(), EPHEMERAL.to_owned()],
            (_, labels) => labels,
        };
        let mode = match self.wipe_mode {
            None | Some(WipeMode::All) => reset_request::WipeMode::All,
            Some(WipeMode::SystemDisk) => reset_request::WipeMode::SystemDisk,
            Some(WipeMode::UserDisks) => reset_request::WipeMode::UserDisks,
        };
        let partitions = labels.iter().map(|label| ResetPartitionSpec { label: label.clone(), wipe: true });
        let request = ResetRequest {
            graceful: self.graceful,
            reboot: false,
            system_partitions_to_wipe: partitions.collect(),
            user_disks_to_wipe: self.user_disks_to_wipe.clone(),
            mode: mode.into(),
        };
        ResetRequest { reboot: self.reboot.unwrap_or(!erases_os(&request)), ..request }
    }
}

fn erases_os(request: &ResetRequest) -> bool {
    request.mode() != reset_request::WipeMode::UserDisks && request.system_partitions_to_wipe.is_empty()
}

fn erases(request: &ResetRequest, label: &str) -> bool {
    erases_os(request) || request.system_partitions_to_wipe.iter().any(|partition| partition.label == label)
}

async fn describe(node: &Node, request: &ResetRequest) -> Result<String> {
    let connection = node.connect().await?;
    let hostname = only(connection.machine().hostname(()).await?.into_inner().messages)?.hostname;
    let disks = only(StorageServiceClient::new(connection.transport()).disks(()).await?.into_inner().messages)?.disks;
    let disk = |path: &str| match disks.iter().find(|disk| disk.device_name == path) {
        Some(disk) => format!("{path} ({}, {} {})", indicatif::DecimalBytes(disk.size), disk.model, disk.serial),
        None => path.to_owned(),
    };
    let mut lines = vec![format!("On {} ({hostname}) this erases, for good:", node.name)];
    if erases_os(request) {
        let system = disks.iter().find(|disk| disk.system_disk).map(|system| disk(&system.device_name) + " ");
        lines.push(format!("  the whole system disk {}and the OS on it", system.unwrap_or_default()));
    }
    let volumes = CONTENTS.iter().filter(|(label, _)| erases(request, label));
    lines.extend(volumes.map(|(label, contents)| format!("  {label}: {contents}")));
    lines.extend(request.user_disks_to_wipe.iter().map(|path| format!("  the whole disk {}", disk(path))));
    if erases(request, STATE) && !erases(request, EPHEMERAL) {
        lines.push("EPHEMERAL stays, and opens only for a config with the same CA.".to_owned());
    }
    lines.push(format!(
        "Then the node {}.",
        match request.reboot {
            false => "powers off",
            true if erases_os(request) => "reboots, with no OS on its disk",
            true if erases(request, STATE) =>
                "reboots into maintenance mode, where anyone who reaches it can give it a config",
            true => "reboots with its config",
        }
    ));
    Ok(lines.iter().map(|line| escape_line(line) + "\n").collect())
}

fn confirm() -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "nothing was erased: there is no terminal to ask on, so give --yes");
    write!(std::io::stderr(), "Type yes to go on: ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was erased");
    Ok(())
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let (request, nodes) = (args.request(), options.nodes()?);
    let (descriptions, outcome) = on_each(&nodes, async |node| describe(node, &request).await).await;
    outcome?;
    progress::note(&descriptions.concat());
    if !args.yes {
        confirm()?;
    }
    endpoints_last(&nodes, &args.wait, async |node, progress| reset(node, progress, &request, args.wait.wait).await)
        .await
}

fn has_left(failure: &anyhow::Error) -> bool {
    failure.downcast_ref().is_some_and(|status: &tonic::Status| {
        status.code() == tonic::Code::FailedPrecondition || status.message().contains(corten_api::UNKNOWN_CERTIFICATE)
    })
}

async fn reset(node: &Node, progress: &Progress, request: &ResetRequest, wait: bool) -> Result<&'static str> {
    let connection = node.connect().await?;
    let start = async || only(connection.machine().reset(request.clone()).await?.into_inner().messages);
    if !wait {
        return start().await.map(|_| "resetting");
    }
    let old_boot = boot_id(&connection).await?;
    let events = subscribe(&connection).await?;
    let mut descent = Descent::new(start().await?.actor_id);
    progress.waiting("waiting for the node to stop and erase");
    if !descent.until_stopped(node, events, progress).await? {
        bail!("the node stopped answering before it said that the data was erased");
    }
    if !request.reboot || erases_os(request) {
        return Ok("erased");
    }
    progress.waiting("erased; waiting for the node to come back");
    loop {
        match async { boot_id(&node.connect().await?).await }.await {
            Ok(boot) if boot != old_boot => return Ok("erased and rebooted"),
            Err(failure) if matches!(failure.downcast_ref(), Some(DialError::Maintenance)) => {
                return Ok("erased, and in maintenance mode");
            }
            // An endpoint finds the node without its certificate, or no longer knows its name.
            Err(failure) if erases(request, STATE) && has_left(&failure) => {
                return Ok("erased, and out of the cluster");
            }
            Err(failure) if !crate::error::may_pass(&failure) => return Err(failure),
            _ => tokio::time::sleep(RECHECK_PAUSE).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    #[test]
    fn the_os_goes_only_when_a_wipe_mode_says_so() {
        let effect = |words: &str| {
            let request = Line::parse_from(["reset"].into_iter().chain(words.split_whitespace())).args.request();
            [erases_os(&request), erases(&request, STATE), erases(&request, EPHEMERAL), request.reboot]
        };
        assert_eq!(effect(""), [false, true, true, true]);
        assert_eq!(effect("--user-disks-to-wipe /dev/sdb --reboot=false"), [false, true, true, false]);
        assert_eq!(effect("--wipe-mode all --system-labels-to-wipe EPHEMERAL"), [false, false, true, true]);
        assert_eq!(effect("--wipe-mode user-disks --user-disks-to-wipe /dev/sdb"), [false, false, false, true]);
        assert_eq!(effect("--wipe-mode system-disk"), [true, true, true, false]);
        assert!(Line::try_parse_from(["reset", "--system-labels-to-wipe", ""]).is_err());
    }
}
