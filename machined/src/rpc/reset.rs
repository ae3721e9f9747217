//! A reset request, read as Talos reads it.

use anyhow::ensure;
use corten_api::machine::ResetRequest;
use corten_api::machine::reset_request::WipeMode;
use corten_node::init_request::PowerAction;
use tonic::Status;

use super::{Node, failed};
use crate::lifecycle::Reset;
use crate::storage::{SystemWipe, Wipe, check_label};

fn system_wipe(request: &ResetRequest) -> anyhow::Result<SystemWipe> {
    let (mode, partitions) = (WipeMode::try_from(request.mode)?, &request.system_partitions_to_wipe);
    ensure!(
        mode != WipeMode::SystemDisk || request.user_disks_to_wipe.is_empty(),
        "the wipe mode system-disk takes no user disks: use the mode all"
    );
    ensure!(
        mode != WipeMode::UserDisks || partitions.is_empty(),
        "the wipe mode user-disks takes no system labels: use the mode all"
    );
    if mode != WipeMode::UserDisks && partitions.is_empty() {
        return Ok(SystemWipe::WholeDisk);
    }
    partitions.iter().try_for_each(|partition| check_label(&partition.label))?;
    Ok(SystemWipe::Volumes(partitions.iter().filter(|it| it.wipe).map(|it| it.label.clone()).collect()))
}

/// Returns the operation's id.
pub async fn begin(node: &Node, request: ResetRequest) -> Result<String, Status> {
    let action = if request.reboot { PowerAction::Reboot } else { PowerAction::PowerOff };
    let drain = request.graceful;
    let plan = tokio::task::spawn_blocking(move || Wipe::plan(system_wipe(&request)?, &request.user_disks_to_wipe));
    let wipe = plan.await.map_err(failed)?.map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
    // A trial would take the missing config for a fault of the release, and a transfer keeps `/var` busy.
    if node.upgrader.is_busy() {
        return Err(Status::failed_precondition(
            "an upgrade is under way; wait until `osctl get upgrades` shows its end",
        ));
    }
    if drain && wipe.takes_identity_or_data() {
        crate::etcd::must_leave(&node.store).await.map_err(|error| {
            Status::failed_precondition(format!(
                "the node cannot leave etcd: {error:#}. --graceful=false resets it regardless"
            ))
        })?;
    }
    node.power.reset(action, Reset { drain, wipe }).map_err(|error| Status::failed_precondition(error.to_string()))
}

#[cfg(test)]
mod tests {
    use corten_api::machine::ResetPartitionSpec;

    use super::*;

    fn read(mode: i32, labels: &[(&str, bool)], disks: &[&str]) -> Option<SystemWipe> {
        let partitions = labels.iter().map(|&(label, wipe)| ResetPartitionSpec { label: label.to_owned(), wipe });
        let (system_partitions_to_wipe, user_disks_to_wipe) =
            (partitions.collect(), disks.iter().map(ToString::to_string).collect());
        system_wipe(&ResetRequest { mode, system_partitions_to_wipe, user_disks_to_wipe, ..Default::default() }).ok()
    }

    #[test]
    fn the_whole_disk_goes_only_when_no_label_is_named() {
        let [all, system, user] = [WipeMode::All, WipeMode::SystemDisk, WipeMode::UserDisks].map(i32::from);
        let volumes = |labels: &[&str]| Some(SystemWipe::Volumes(labels.iter().map(ToString::to_string).collect()));
        assert_eq!(read(all, &[], &["/dev/sdb"]), Some(SystemWipe::WholeDisk));
        assert_eq!(read(system, &[], &[]), Some(SystemWipe::WholeDisk));
        assert_eq!(read(all, &[("STATE", false), ("META", true)], &[]), volumes(&["META"]));
        assert_eq!(read(all, &[("STATE", false)], &[]), volumes(&[]));
        assert_eq!(read(user, &[], &["/dev/sdb"]), volumes(&[]));

        assert_eq!(read(user, &[("STATE", true)], &[]), None);
        assert_eq!(read(system, &[], &["/dev/sdb"]), None);
        assert_eq!(read(all, &[("STAET", false)], &[]), None);
        assert_eq!(read(3, &[], &[]), None);
    }
}
