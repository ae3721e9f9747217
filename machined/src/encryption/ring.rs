//! The keys that Secrets are encrypted with, and the steps of a rotation. No I/O.

use std::collections::BTreeMap;

use anyhow::Context;
use aws_lc_rs::cipher::{AES_128, AES_192, AES_256, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use corten_config::ControlPlane;
use corten_pki::{Secret, random_bytes};
use crypto_secretbox::aead::{AeadInPlace, KeyInit};
use crypto_secretbox::{Nonce, XSalsa20Poly1305};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::seal::Sealer;

/// Stands for the keys in the machine config.
const CONFIG: &str = "config";
const SECRETBOX: &str = "secretbox";
/// How Kubernetes starts an encrypted value.
const ENCRYPTED: &[u8] = b"k8s:enc:";

/// Keys by name. A name is random, and so never stands for two keys.
pub type Known = BTreeMap<String, String>;

/// As etcd holds it. So every snapshot has the keys of its own Secrets, sealed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ring {
    /// The first encrypts, and all decrypt.
    pub names: Vec<String>,
    pub rotating_to: Option<String>,
    /// In hex.
    sealed: BTreeMap<String, String>,
}

impl Default for Ring {
    fn default() -> Self {
        Self { names: vec![CONFIG.to_owned()], rotating_to: None, sealed: BTreeMap::new() }
    }
}

/// What follows once every API server has loaded the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    MakePrimary,
    RewriteAndRetire,
    Finish,
}

impl Ring {
    pub fn primary(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    pub fn uses_config(&self) -> bool {
        self.names.iter().any(|name| name == CONFIG)
    }

    pub fn with_new_key(mut self, sealer: &Sealer) -> anyhow::Result<Self> {
        let name = format!("corten-{}", hex::encode(random_bytes::<6>()?));
        self.sealed.insert(name.clone(), hex::encode(sealer.seal(&BASE64_STANDARD.encode(random_bytes::<32>()?))?));
        self.names.push(name.clone());
        Ok(Self { rotating_to: Some(name), ..self })
    }

    pub fn next(&self) -> Option<(Step, Self)> {
        let (new, mut next) = (self.rotating_to.as_ref()?, self.clone());
        let step = if self.primary() != new {
            next.names.sort_by_key(|name| name != new);
            Step::MakePrimary
        } else if self.names.len() > 1 {
            next.names.truncate(1);
            next.sealed.retain(|name, _| name == new);
            Step::RewriteAndRetire
        } else {
            next.rotating_to = None;
            Step::Finish
        };
        Some((step, next))
    }

    /// Adds its keys to those that are known.
    pub fn unseal(&self, sealer: &Sealer, known: &mut Known) -> anyhow::Result<()> {
        for (name, sealed) in &self.sealed {
            if !known.contains_key(name) {
                let secret = sealer.open(&hex::decode(sealed)?).with_context(|| format!("opening the key {name:?}"))?;
                known.insert(name.clone(), secret);
            }
        }
        Ok(())
    }

    /// The config's keys have the names that Talos gives them, since its snapshots carry those in each Secret.
    pub fn keys(&self, control_plane: &ControlPlane, known: &Known) -> anyhow::Result<Keys> {
        let mut keys = Vec::new();
        for name in &self.names {
            if name == CONFIG {
                let own = [
                    (SECRETBOX, "key2", &control_plane.secretbox_secret),
                    ("aescbc", "key1", &control_plane.aescbc_secret),
                ];
                keys.extend(own.into_iter().filter_map(|(provider, name, secret)| {
                    Some(Key { provider, name: name.to_owned(), secret: secret.clone()? })
                }));
            } else {
                let secret = Secret::new(known.get(name).with_context(|| format!("the key {name:?} is missing"))?);
                keys.push(Key { provider: SECRETBOX, name: name.clone(), secret });
            }
        }
        Ok(Keys(keys))
    }
}

/// Whether an API server that has `old` can serve beside one that has `new`: each reads what the other writes.
pub fn can_mix(old: &[String], new: &[String]) -> bool {
    let reads = |reader: &[String], writer: &[String]| writer.first().is_some_and(|key| reader.contains(key));
    reads(old, new) && reads(new, old)
}

struct Key {
    provider: &'static str,
    name: String,
    /// In base64.
    secret: Secret,
}

impl Key {
    fn ciphertext<'a>(&self, stored: &'a [u8]) -> Option<&'a [u8]> {
        stored.strip_prefix(ENCRYPTED)?.strip_prefix(format!("{}:v1:{}:", self.provider, self.name).as_bytes())
    }

    fn decrypt(&self, stored: &[u8]) -> Option<Vec<u8>> {
        let (secret, ciphertext) = (BASE64_STANDARD.decode(self.secret.expose()).ok()?, self.ciphertext(stored)?);
        if self.provider == SECRETBOX {
            let (nonce, sealed) = ciphertext.split_first_chunk::<24>()?;
            let (cipher, mut plain) = (XSalsa20Poly1305::new_from_slice(&secret).ok()?, sealed.to_vec());
            return cipher.decrypt_in_place(&Nonce::from(*nonce), &[], &mut plain).ok().map(|()| plain);
        }
        let (vector, blocks) = ciphertext.split_first_chunk::<16>()?;
        let cipher = match secret.len() {
            16 => &AES_128,
            24 => &AES_192,
            _ => &AES_256,
        };
        let cipher = PaddedBlockDecryptingKey::cbc_pkcs7(UnboundCipherKey::new(cipher, &secret).ok()?).ok()?;
        Some(cipher.decrypt(&mut blocks.to_vec(), DecryptionContext::Iv128(vector.into())).ok()?.to_vec())
    }
}

pub struct Keys(Vec<Key>);

impl Keys {
    /// The API server's `EncryptionConfiguration`.
    pub fn configuration(&self) -> Value {
        let provider =
            |key: &Key| json!({ key.provider: { "keys": [{ "name": key.name, "secret": key.secret.expose() }] } });
        let providers: Vec<_> = self.0.iter().map(provider).chain([json!({ "identity": {} })]).collect();
        json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{ "resources": ["secrets"], "providers": providers }],
        })
    }

    pub fn is_under_primary(&self, stored: &[u8]) -> bool {
        self.0.first().is_some_and(|key| key.ciphertext(stored).is_some())
    }

    /// CBC cannot tell a wrong key, so the result must look like an object, in protobuf or JSON.
    pub fn can_read(&self, stored: &[u8]) -> bool {
        let is_object = |plain: Vec<u8>| plain.starts_with(b"k8s\0") || plain.starts_with(b"{\"");
        !stored.starts_with(ENCRYPTED) || self.0.iter().filter_map(|key| key.decrypt(stored)).any(is_object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn each_step_of_two_rotations_can_serve_beside_the_one_before_and_a_snapshot_of_it_has_its_keys() {
        let control_plane = new_config().control_plane.unwrap();
        let (sealer, mut rings) = (Sealer::of(&control_plane), vec![Ring::default()]);
        for _ in 0..2 {
            let mut steps = Vec::new();
            rings.push(rings.last().unwrap().clone().with_new_key(&sealer).unwrap());
            while let Some((step, next)) = rings.last().unwrap().next() {
                steps.push(step);
                rings.push(next);
            }
            assert_eq!(steps, [Step::MakePrimary, Step::RewriteAndRetire, Step::Finish]);
            assert_eq!((rings.last().unwrap().names.len(), rings.last().unwrap().sealed.len()), (1, 1));
        }
        assert!(rings.windows(2).all(|pair| can_mix(&pair[0].names, &pair[1].names)));
        assert!(!can_mix(&rings[0].names, &rings[2].names));
        for ring in &rings {
            let (stored, mut known) = (serde_json::to_string(ring).unwrap(), Known::new());
            serde_json::from_str::<Ring>(&stored).unwrap().unseal(&sealer, &mut known).unwrap();
            assert_eq!(ring.keys(&control_plane, &known).unwrap().0.len(), ring.names.len());
            assert!(known.values().all(|secret| !stored.contains(secret)));
            // A key that the node kept needs no seal.
            ring.unseal(&Sealer::new(b"another"), &mut known).unwrap();
        }
        assert!(rings[1].unseal(&Sealer::new(b"another"), &mut Known::new()).is_err());
    }

    /// The value was encrypted by OpenSSL.
    #[test]
    fn a_cbc_secret_is_read_only_with_its_key() {
        let keys = |byte| {
            let secret = Secret::new(BASE64_STANDARD.encode([byte; 32]));
            Keys(vec![Key { provider: "aescbc", name: "key1".to_owned(), secret }])
        };
        let stored =
            [&b"k8s:enc:aescbc:v1:key1:"[..], &[0; 16], &hex::decode("dc9f6ea01fb1cc6e71d5964e267674c3").unwrap()]
                .concat();
        assert!(keys(0).can_read(&stored) && keys(0).is_under_primary(&stored));
        assert!((1..=255).all(|byte| !keys(byte).can_read(&stored)));
        assert!(keys(0).can_read(b"k8s\0plain") && !keys(0).can_read(b"k8s:enc:secretbox:v1:key2:short"));
    }
}
