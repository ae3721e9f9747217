//! The verbs of `osctl etcd` that look after its members.

use anyhow::{Context, Result, bail};
use corten_api::corten::etcd_service_client::EtcdServiceClient;
use corten_api::machine::{
    EtcdForfeitLeadershipRequest, EtcdLeaveClusterRequest, EtcdMember, EtcdMemberListRequest,
    EtcdRemoveMemberByIdRequest,
};
use indicatif::HumanBytes;
use serde_json::json;

use crate::connection::{Connection, Node, Options, on_each, only};
use crate::output::{FormatOption, Listing};
use crate::progress::Progress;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the members, as each node sees them
    #[command(after_help = "Example:\n  osctl etcd members -n 10.0.0.2")]
    Members(FormatOption),
    /// Show the size and the progress of each node's member
    #[command(after_help = "Example:\n  osctl etcd status -n 10.0.0.2,10.0.0.3,10.0.0.4")]
    Status(FormatOption),
    /// Take a node out of etcd, and delete its copy of the data
    #[command(after_help = "Example:\n  osctl etcd leave -n 10.0.0.4")]
    Leave,
    /// Let a node that left, or was removed, join again
    #[command(after_help = "Example:\n  osctl etcd join -n 10.0.0.4")]
    Join,
    /// Remove a member whose node cannot leave by itself
    #[command(after_help = "Example:\n  osctl etcd remove-member -n 10.0.0.2 cp-3")]
    RemoveMember {
        /// Its name or id, from `osctl etcd members`
        member: String,
    },
    /// Have another member lead, if this node's does
    #[command(after_help = "Example:\n  osctl etcd forfeit-leadership -n 10.0.0.2")]
    ForfeitLeadership,
    /// Give back the free space in each node's database, one node after the other
    #[command(after_help = "Example:\n  osctl etcd defrag -n 10.0.0.2,10.0.0.3,10.0.0.4")]
    Defrag,
    /// List and clear the alarms that stop etcd from taking writes
    #[command(
        subcommand,
        after_help = "Examples:\n  osctl etcd alarm list\n\nAfter NOSPACE, delete objects or raise the quota, and then:\n  \
        osctl etcd defrag -n 10.0.0.2,10.0.0.3,10.0.0.4\n  osctl etcd alarm disarm -n 10.0.0.2"
    )]
    Alarm(Alarm),
}

#[derive(clap::Subcommand)]
pub enum Alarm {
    /// List the cluster's alarms
    #[command(after_help = "Example:\n  osctl etcd alarm list -n 10.0.0.2")]
    List(FormatOption),
    /// Clear the cluster's alarms, and list them. One whose cause remains comes back
    #[command(after_help = "Example:\n  osctl etcd alarm disarm -n 10.0.0.2")]
    Disarm(FormatOption),
}

fn hex(id: u64) -> String {
    format!("{id:016x}")
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let nodes = match &command {
        Command::Members(format) => return list_members(&options.nodes()?, *format).await,
        Command::Status(format) => return list_statuses(&options.nodes()?, *format).await,
        Command::Alarm(alarm) => return list_alarms(&options.nodes()?, alarm).await,
        Command::Leave => vec![options.one_node("etcd leave")?],
        Command::RemoveMember { .. } => vec![options.one_node("etcd remove-member")?],
        Command::Join | Command::ForfeitLeadership | Command::Defrag => options.nodes()?,
    };
    // All at once could cost the quorum.
    for node in nodes.chunks(1) {
        let outcome = on_each(node, async |node| {
            let progress = Progress::new(&node.name);
            progress.note(&change(&node.connect().await?, &command).await?);
            Ok(())
        });
        outcome.await.1?;
    }
    Ok(())
}

async fn change(connection: &Connection, command: &Command) -> Result<String> {
    let mut machine = connection.machine();
    let (reply, done) = match command {
        Command::Leave => (machine.etcd_leave_cluster(EtcdLeaveClusterRequest {}).await?, "left etcd".to_owned()),
        Command::Join => (
            EtcdServiceClient::new(connection.transport()).rejoin(()).await?,
            "may join etcd; `osctl get conditions etcd-membership` shows how far it is".to_owned(),
        ),
        Command::RemoveMember { member } => {
            let member_id = find_member(&members(connection).await?, member)?;
            let reply = machine.etcd_remove_member_by_id(EtcdRemoveMemberByIdRequest { member_id }).await?;
            (reply, format!("removed {member} from etcd"))
        }
        Command::ForfeitLeadership => {
            let reply = machine.etcd_forfeit_leadership(EtcdForfeitLeadershipRequest {}).await?;
            let heir = only(reply.into_inner().messages)?.member;
            return Ok(if heir.is_empty() {
                "does not lead etcd".to_owned()
            } else {
                format!("{heir} now leads etcd")
            });
        }
        _ => (machine.etcd_defragment(()).await?, "defragmented".to_owned()),
    };
    only(reply.into_inner().messages).map(|_| done)
}

fn find_member(members: &[EtcdMember], wanted: &str) -> Result<u64> {
    let id = u64::from_str_radix(wanted, 16).ok();
    let mut found = members.iter().filter(|it| Some(it.id) == id || (it.hostname == wanted && !wanted.is_empty()));
    let first =
        found.next().with_context(|| format!("etcd has no member {wanted:?}: `osctl etcd members` lists them"))?;
    if found.next().is_some() {
        bail!("several members are called {wanted:?}: give the id");
    }
    Ok(first.id)
}

async fn members(connection: &Connection) -> Result<Vec<EtcdMember>> {
    let reply = connection.machine().etcd_member_list(EtcdMemberListRequest { query_local: true }).await?;
    Ok(only(reply.into_inner().messages)?.members)
}

async fn list_members(nodes: &[Node], format: FormatOption) -> Result<()> {
    let mut listing = Listing::new(format.output, ["NODE", "ID", "NAME", "PEER URLS", "CLIENT URLS", "LEARNER"]);
    let (replies, outcome) =
        on_each(nodes, async |node| Ok((&node.name, members(&node.connect().await?).await?))).await;
    for (node, members) in replies {
        for EtcdMember { id, hostname, peer_urls, client_urls, is_learner } in members {
            let item = json!({
                "node": node, "id": hex(id), "name": hostname,
                "peerUrls": peer_urls, "clientUrls": client_urls, "learner": is_learner,
            });
            let cells =
                [node.clone(), hex(id), hostname, peer_urls.join(","), client_urls.join(","), is_learner.to_string()];
            listing.push(cells, &item)?;
        }
    }
    listing.finish(outcome)
}

async fn list_statuses(nodes: &[Node], format: FormatOption) -> Result<()> {
    let headings = ["NODE", "MEMBER", "ROLE", "VERSION", "SIZE", "IN USE", "TERM", "INDEX", "APPLIED", "ERRORS"];
    let mut listing = Listing::new(format.output, headings);
    let (replies, outcome) = on_each(nodes, async |node| {
        let reply = only(node.connect().await?.machine().etcd_status(()).await?.into_inner().messages)?;
        Ok((&node.name, reply.member_status.unwrap_or_default()))
    })
    .await;
    for (node, status) in replies {
        let role = match status.is_learner {
            true => "learner",
            false if status.leader == status.member_id => "leader",
            false => "follower",
        };
        let item = json!({
            "node": node, "member": hex(status.member_id), "role": role, "leader": hex(status.leader),
            "version": status.protocol_version, "size": status.db_size, "inUse": status.db_size_in_use,
            "term": status.raft_term, "index": status.raft_index, "applied": status.raft_applied_index,
            "errors": status.errors,
        });
        let sizes = [status.db_size, status.db_size_in_use].map(|size| HumanBytes(size.unsigned_abs()).to_string());
        let progress = [status.raft_term, status.raft_index, status.raft_applied_index].map(|it| it.to_string());
        let identity = [node.clone(), hex(status.member_id), role.to_owned(), status.protocol_version];
        listing.push([&identity[..], &sizes, &progress, &[status.errors.join(", ")]].concat(), &item)?;
    }
    listing.finish(outcome)
}

async fn list_alarms(nodes: &[Node], command: &Alarm) -> Result<()> {
    let (Alarm::List(format) | Alarm::Disarm(format)) = command;
    let mut listing = Listing::new(format.output, ["NODE", "MEMBER", "ALARM"]);
    let (replies, outcome) = on_each(nodes, async |node| {
        let mut machine = node.connect().await?.machine();
        let reply = match command {
            Alarm::List(_) => machine.etcd_alarm_list(()).await?,
            Alarm::Disarm(_) => machine.etcd_alarm_disarm(()).await?,
        };
        Ok((&node.name, only(reply.into_inner().messages)?.member_alarms))
    })
    .await;
    for (node, alarms) in replies {
        for alarm in alarms {
            let (member, kind) = (hex(alarm.member_id), alarm.alarm().as_str_name());
            listing.push([node, &member, kind], &json!({ "node": node, "member": member, "alarm": kind }))?;
        }
    }
    listing.finish(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_named_without_doubt_or_not_at_all() {
        let member = |id, name: &str| EtcdMember { id, hostname: name.to_owned(), ..Default::default() };
        let members = [member(0xab, "one"), member(2, "twin"), member(3, "twin"), member(4, "")];
        let found = ["one", "00000000000000ab", "3", "twin", "", "two"].map(|it| find_member(&members, it).ok());
        assert_eq!(found, [Some(0xab), Some(0xab), Some(3), None, None, None]);
    }
}
