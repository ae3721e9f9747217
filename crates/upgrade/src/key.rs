//! The keys that sign releases.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use hex::FromHex;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const PREFIX: &str = "ed25519:";
/// What precedes an Ed25519 key in a `SubjectPublicKeyInfo` (RFC 8410).
const KEY_INFO_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PublicKey(pub(crate) [u8; 32]);

impl PublicKey {
    pub(crate) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, self.0).verify(message, signature).is_ok()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{PREFIX}{}", hex::encode(self.0))
    }
}

/// Takes the form that `Display` gives, and PEM.
impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let key = match text.trim_start_matches('\u{feff}').trim().strip_prefix(PREFIX) {
            Some(digits) => FromHex::from_hex(digits).ok(),
            None => pem::parse(text).ok().and_then(|pem| pem.contents().strip_prefix(KEY_INFO_PREFIX)?.try_into().ok()),
        };
        key.map(Self).ok_or(Error::PublicKey)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

/// It has no `Debug`, so it cannot reach a log.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn generate_pem() -> Result<String> {
        let der = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1()).map_err(std::io::Error::other)?;
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Ok(pem::encode_config(&pem::Pem::new("PRIVATE KEY", der.as_ref()), config))
    }

    pub fn from_pem(text: impl AsRef<[u8]>) -> Result<Self> {
        let pem = pem::parse(text).map_err(|_| Error::SigningKey)?;
        Ed25519KeyPair::from_pkcs8(pem.contents()).map(Self).map_err(|_| Error::SigningKey)
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(std::array::from_fn(|index| self.0.public_key().as_ref()[index]))
    }

    pub(crate) fn sign(&self, message: &[u8]) -> impl AsRef<[u8]> + use<> {
        self.0.sign(message)
    }
}
