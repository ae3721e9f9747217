//! Certificate authorities, certificates and keys, in the encodings that Talos clients read.
//!
//! Nothing here does I/O or reads the clock. A subject holds at most two organisations.

mod authority;
mod certificate;
mod key;
mod request;
mod secret;
mod signing_request;

pub use authority::{CertificateAuthority, Identity};
pub use certificate::{Certificate, parse_fingerprint};
pub use key::{KeyAlgorithm, PrivateKey};
pub use request::{LeafRequest, San, Usage, is_dns_name};
pub use secret::{Secret, random_bytes};
pub use signing_request::SigningRequest;

/// No variant holds any part of a key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a PEM-encoded X.509 certificate")]
    Certificate,
    #[error("not a PEM-encoded certificate request that its own key signed")]
    SigningRequest,
    #[error("it asks for more than host names and addresses")]
    OtherExtension,
    #[error("found {0} certificates where one is expected")]
    SeveralCertificates(usize),
    #[error("not a PEM-encoded, unencrypted Ed25519, ECDSA or RSA private key")]
    Key,
    #[error("the key does not belong to the certificate")]
    KeyMismatch,
    #[error("the certificate is not that of a certificate authority")]
    NotAuthority,
    #[error("the certificate authority's subject repeats an attribute, which is not supported")]
    RepeatedAttribute,
    #[error("a certificate holds at most two organisations")]
    TooManyOrganizations,
    #[error("the certificate's validity would end after the year 9999")]
    Validity,
    #[error("generating a key failed")]
    Generate,
    #[error("signing a certificate: {0}")]
    Sign(rcgen::Error),
}

fn encode_pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}
