use super::membership::Membership;
use super::version::check_upgrade;
use crate::facts::bundle;
use crate::runtime::Store;

/// Refuses an image whose etcd cannot follow this node's data.
pub async fn prepare_for_upgrade(store: &Store, new_version: &str) -> anyhow::Result<()> {
    if !Membership::is_active(store)? {
        return Ok(());
    }
    check_upgrade(bundle()?.etcd.parse()?, new_version.parse()?)
}
