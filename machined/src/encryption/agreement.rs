//! Whether this node's config has the same keys as those of the other control planes.

use corten_config::ControlPlane;

use super::FILE_FLAG;
use super::ring::Ring;
use super::secrets::check_readable;
use crate::etcd::{Change, Client, call};
use crate::seal::Sealer;

/// Holds the [`fingerprints`] of the first member.
const KEY: &str = "encryption/config";

/// The first is that of the key that encrypts.
fn fingerprints(control_plane: &ControlPlane) -> Vec<String> {
    let sealer = Sealer::of(control_plane);
    let keys = [("secretbox", &control_plane.secretbox_secret), ("aescbc", &control_plane.aescbc_secret)];
    keys.into_iter()
        .filter_map(|(provider, key)| Some(sealer.fingerprint(&format!("{provider}:{}", key.as_ref()?.expose()))))
        .collect()
}

/// Makes this node's keys the cluster's. It must be the only member, and able to read the Secrets.
pub async fn declare_keys(client: &Client, control_plane: &ControlPlane) -> anyhow::Result<()> {
    client.put(KEY, &fingerprints(control_plane)).await
}

/// Whether this node would read every Secret, and write none that another cannot read.
pub(super) async fn agrees(client: &Client, ring: &Ring, control_plane: &ControlPlane) -> anyhow::Result<bool> {
    if !ring.uses_config() || control_plane.api_server.extra_args.contains_key(FILE_FLAG) {
        return Ok(true);
    }
    let own = fingerprints(control_plane);
    loop {
        let revision = match client.get::<Vec<String>>(KEY).await? {
            None => 0,
            Some(recorded) if own.starts_with(&recorded.value) => return Ok(true),
            // A cluster of one may add a key.
            Some(recorded) => {
                let is_alone = call(client.raw().member_list()).await?.members().len() == 1;
                if !is_alone || check_readable(client, control_plane).await.is_err() {
                    return Ok(false);
                }
                recorded.revision
            }
        };
        if client.commit(Change::default().if_unchanged(KEY, revision).put(KEY, &own)?).await?.is_some() {
            return Ok(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use corten_pki::Secret;

    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn a_node_may_differ_only_by_a_key_that_it_never_writes_with() {
        let control_plane = new_config().control_plane.unwrap();
        let of = |secretbox: Option<&str>, aescbc: Option<&str>| {
            let mut own = control_plane.clone();
            (own.secretbox_secret, own.aescbc_secret) = (secretbox.map(Secret::new), aescbc.map(Secret::new));
            fingerprints(&own)
        };
        let (secretbox, aescbc, both) = (of(Some("a"), None), of(None, Some("b")), of(Some("a"), Some("b")));
        assert!(both.starts_with(&secretbox));
        assert!(!both.starts_with(&aescbc) && !secretbox.starts_with(&both));
        assert!(!of(Some("b"), None).starts_with(&secretbox) && !of(Some("b"), None).starts_with(&aescbc));
    }
}
