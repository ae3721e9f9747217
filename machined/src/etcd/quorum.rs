//! Whether the cluster can do without this member for a while.

use anyhow::{Context, ensure};

use super::client::Client;
use super::membership::Membership;
use crate::runtime::Store;

/// Passes if every member is healthy and they are not two, and on a node that is no member.
pub async fn check_quorum(store: &Store) -> anyhow::Result<()> {
    if !Membership::is_active(store)? {
        return Ok(());
    }
    let local = Client::local(store).await?;
    let members = local.members().await?;
    check_count(members.iter().filter(|member| !member.is_learner()).count())?;
    for member in &members {
        let health = async { local.of_member(member).await?.check_health().await };
        health.await.with_context(|| format!("the etcd member {:?} is not healthy", member.name()))?;
    }
    Ok(())
}

fn check_count(voters: usize) -> anyhow::Result<()> {
    ensure!(voters != 2, "etcd has two members and loses its quorum without either: add a third, or remove one");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_two_voters_are_refused() {
        assert!(check_count(1).is_ok() && check_count(2).is_err() && check_count(3).is_ok());
    }

    #[tokio::test]
    async fn a_node_without_kubernetes_passes() {
        check_quorum(&Store::default()).await.unwrap();
    }
}
