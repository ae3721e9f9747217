//! Private keys.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der, Pkcs8V1Der};
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair, RsaKeyPair};
use rcgen::{KeyPair, PublicKeyData};
use rustls::pki_types::PrivateKeyDer;

use crate::{Error, encode_pem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyAlgorithm {
    Ed25519,
    EcdsaP256,
    /// For service-account tokens, which not every OIDC verifier takes with another algorithm.
    Rsa2048,
}

/// `Debug` shows nothing of the key.
#[derive(Clone)]
pub struct PrivateKey(Arc<Loaded>);

struct Loaded {
    der: PrivateKeyDer<'static>,
    pair: KeyPair,
}

impl PrivateKey {
    /// Talos clients read Ed25519 as PKCS#8 v1, ECDSA as SEC1 and RSA as PKCS#1, so that is what is made.
    pub fn generate(algorithm: KeyAlgorithm) -> Result<Self, Error> {
        let generate = || match algorithm {
            KeyAlgorithm::Ed25519 => Some(Ed25519KeyPair::generate().ok()?.to_pkcs8v1().ok()?.as_ref().to_vec()),
            KeyAlgorithm::EcdsaP256 => {
                let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).ok()?;
                let sec1: EcPrivateKeyRfc5915Der = pair.private_key().as_der().ok()?;
                Some(sec1.as_ref().to_vec())
            }
            KeyAlgorithm::Rsa2048 => {
                let pkcs8: Pkcs8V1Der = RsaKeyPair::generate(KeySize::Rsa2048).ok()?.as_der().ok()?;
                // PKCS#8 is a version, an algorithm and the PKCS#1 key.
                let (_, wrapper) = x509_parser::der_parser::parse_der(pkcs8.as_ref()).ok()?;
                Some(wrapper.as_sequence().ok()?.get(2)?.as_slice().ok()?.to_vec())
            }
        };
        Self::from_der(generate().ok_or(Error::Generate)?)
    }

    /// Takes the standard labels and Talos's `ED25519 PRIVATE KEY`.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let blocks = pem::parse_many(pem).map_err(|_| Error::Key)?;
        let block = blocks.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY")).ok_or(Error::Key)?;
        Self::from_der(block.into_contents())
    }

    fn from_der(der: Vec<u8>) -> Result<Self, Error> {
        let der = PrivateKeyDer::try_from(der).map_err(|_| Error::Key)?;
        let pair = KeyPair::try_from(&der).map_err(|_| Error::Key)?;
        Ok(Self(Arc::new(Loaded { der, pair })))
    }

    /// With the standard label, as Kubernetes, etcd and OpenSSL read it.
    pub fn pem(&self) -> String {
        let label = match self.0.der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        encode_pem(label, self.0.der.secret_der())
    }

    /// With the label that talosctl expects in configs and client files.
    pub fn talos_pem(&self) -> String {
        if self.0.pair.algorithm() == &rcgen::PKCS_ED25519 {
            encode_pem("ED25519 PRIVATE KEY", self.0.der.secret_der())
        } else {
            self.pem()
        }
    }

    pub fn public_key_pem(&self) -> String {
        encode_pem("PUBLIC KEY", &self.public_key_info())
    }

    pub fn to_rustls(&self) -> PrivateKeyDer<'static> {
        self.0.der.clone_key()
    }

    /// Whether Kubernetes can sign service-account tokens with it: RSA and ECDSA only.
    pub fn can_sign_tokens(&self) -> bool {
        self.0.pair.algorithm() != &rcgen::PKCS_ED25519
    }

    pub(crate) fn is(&self, algorithm: KeyAlgorithm) -> bool {
        self.0.pair.algorithm()
            == match algorithm {
                KeyAlgorithm::Ed25519 => &rcgen::PKCS_ED25519,
                KeyAlgorithm::EcdsaP256 => &rcgen::PKCS_ECDSA_P256_SHA256,
                KeyAlgorithm::Rsa2048 => &rcgen::PKCS_RSA_SHA256,
            }
    }

    pub(crate) fn public_key_info(&self) -> Vec<u8> {
        self.0.pair.subject_public_key_info()
    }

    pub(crate) fn pair(&self) -> &KeyPair {
        &self.0.pair
    }
}

impl PartialEq for PrivateKey {
    fn eq(&self, other: &Self) -> bool {
        self.public_key_info() == other.public_key_info()
    }
}

impl Eq for PrivateKey {}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}
