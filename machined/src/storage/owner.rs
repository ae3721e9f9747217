//! Whose data EPHEMERAL holds.
//!
//! A node whose STATE is lost takes a config from anyone. That must not hand them what is on EPHEMERAL.

use std::path::Path;

use anyhow::Result;
use corten_config::Machine;
use corten_pki::{Certificate, Identity};
use sha2::{Digest, Sha256};

/// The fingerprints of the API's CAs, and a worker's proofs, one a line. The suffix is the format's version.
const FILE: &str = "corten-owners.v1";

/// What a worker shows in place of a CA's key. Either will do, so that its token can change and its STATE be lost.
pub fn worker_proofs(machine: &Machine, node_key: &Identity) -> Vec<String> {
    let secrets = [machine.token.expose().to_owned(), node_key.key.pem()];
    secrets.iter().map(|secret| format!("worker:{}", hex::encode(Sha256::digest(secret)))).collect()
}

/// Records the config's CAs as the owners, unless the volume is someone else's. Tells whether it did.
///
/// Only a control plane's `machine.ca` counts as proof: anyone can list a certificate whose key they need not have.
pub fn claim(volume: &Path, machine: &Machine, worker_proofs: Option<Vec<String>>) -> Result<bool> {
    let path = volume.join(FILE);
    let proofs = worker_proofs.clone().unwrap_or_else(|| vec![machine.ca.fingerprint()]);
    if path.exists() && !std::fs::read_to_string(&path)?.lines().any(|owner| proofs.iter().any(|it| it == owner)) {
        return Ok(false);
    }
    let owners = [&machine.ca].into_iter().chain(&machine.accepted_cas).map(Certificate::fingerprint);
    let owners: Vec<_> = owners.chain(worker_proofs.unwrap_or_default()).collect();
    corten_node::fs::ensure(&path, owners.join("\n").as_bytes(), 0o600, None)?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn a_workers_config_opens_only_a_workers_volume_and_only_with_a_secret() {
        let (ours, [key, other_key]) = (new_config().machine, [(); 2].map(|()| Identity::self_signed(&[]).unwrap()));
        let forged = Machine { ca: ours.ca.clone(), ..new_config().machine };
        let [of_control_plane, of_worker] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let as_worker = |volume: &tempfile::TempDir, machine, key| {
            claim(volume.path(), machine, Some(worker_proofs(machine, key))).unwrap()
        };
        assert!(claim(of_control_plane.path(), &ours, None).unwrap());
        assert!(!as_worker(&of_control_plane, &ours, &key));
        assert!(as_worker(&of_worker, &ours, &key));
        assert!(!as_worker(&of_worker, &forged, &other_key));
        assert!(as_worker(&of_worker, &ours, &other_key));
        assert!(as_worker(&of_worker, &forged, &other_key));
    }

    #[test]
    fn a_stranger_is_kept_out_and_an_announced_ca_takes_over() {
        let volume = tempfile::tempdir().unwrap();
        let [mut first, mut second] = [new_config().machine, new_config().machine];
        assert!(claim(volume.path(), &first, None).unwrap());
        second.accepted_cas.push(first.ca.clone());
        assert!(!claim(volume.path(), &second, None).unwrap());

        first.accepted_cas.push(second.ca.clone());
        assert!(claim(volume.path(), &first, None).unwrap());
        assert!(claim(volume.path(), &second, None).unwrap());
    }
}
