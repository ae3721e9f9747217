//! Whose data EPHEMERAL holds.
//!
//! A node whose STATE is lost takes a config from anyone. That must not hand them what is on EPHEMERAL.

use std::path::Path;

use anyhow::Result;
use corten_config::Machine;
use corten_pki::Certificate;

/// The fingerprints of the API's CAs, one a line. The suffix is the format's version.
const FILE: &str = "corten-owners.v1";

/// Records the config's CAs as the owners, unless the volume is someone else's. Tells whether it did.
///
/// Only `machine.ca` counts as proof, since anyone can list a certificate in `acceptedCAs`.
pub fn claim(volume: &Path, machine: &Machine) -> Result<bool> {
    let path = volume.join(FILE);
    if path.exists() && !std::fs::read_to_string(&path)?.lines().any(|owner| owner == machine.ca.fingerprint()) {
        return Ok(false);
    }
    let owners = [&machine.ca].into_iter().chain(&machine.accepted_cas).map(Certificate::fingerprint);
    corten_node::fs::ensure(&path, owners.collect::<Vec<_>>().join("\n").as_bytes(), 0o600, None)?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn a_stranger_is_kept_out_and_an_announced_ca_takes_over() {
        let volume = tempfile::tempdir().unwrap();
        let [mut first, mut second] = [new_config().machine, new_config().machine];
        assert!(claim(volume.path(), &first).unwrap());
        second.accepted_cas.push(first.ca.clone());
        assert!(!claim(volume.path(), &second).unwrap());

        first.accepted_cas.push(second.ca.clone());
        assert!(claim(volume.path(), &first).unwrap());
        assert!(claim(volume.path(), &second).unwrap());
    }
}
