//! Reading certificates.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Certificate};

use crate::{Error, San, Usage, encode_pem};

const LABEL: &str = "CERTIFICATE";

/// A well-formed X.509 certificate. Holding one says nothing of who signed it.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate(Vec<u8>);

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, Error> {
        match x509_parser::parse_x509_certificate(der) {
            Ok(([], _)) => Ok(Self(der.to_vec())),
            _ => Err(Error::Certificate),
        }
    }

    pub fn from_pem(pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let [only] =
            Self::all_from_pem(pem)?.try_into().map_err(|all: Vec<_>| Error::SeveralCertificates(all.len()))?;
        Ok(only)
    }

    /// One or more.
    pub fn all_from_pem(pem: impl AsRef<[u8]>) -> Result<Vec<Self>, Error> {
        let blocks = pem::parse_many(pem).map_err(|_| Error::Certificate)?;
        if blocks.is_empty() || blocks.iter().any(|block| block.tag() != LABEL) {
            return Err(Error::Certificate);
        }
        blocks.iter().map(|block| Self::from_der(block.contents())).collect()
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn pem(&self) -> String {
        encode_pem(LABEL, &self.0)
    }

    pub fn to_rustls(&self) -> CertificateDer<'static> {
        self.0.clone().into()
    }

    /// The SHA-256 of the public key in base64, as `--cert-fingerprint` takes it.
    pub fn fingerprint(&self) -> String {
        STANDARD.encode(digest(&SHA256, self.parsed().public_key().raw))
    }

    pub fn has_key_of(&self, other: &Certificate) -> bool {
        self.parsed().public_key().raw == other.parsed().public_key().raw
    }

    /// Its subject, as in `O=system:nodes, CN=system:node:one`.
    pub fn subject(&self) -> String {
        self.parsed().subject().to_string()
    }

    pub fn common_name(&self) -> Option<String> {
        texts(self.parsed().subject().iter_common_name()).pop()
    }

    pub fn organizations(&self) -> Vec<String> {
        texts(self.parsed().subject().iter_organization())
    }

    pub fn not_before(&self) -> SystemTime {
        self.parsed().validity().not_before.to_datetime().into()
    }

    pub fn not_after(&self) -> SystemTime {
        self.parsed().validity().not_after.to_datetime().into()
    }

    /// `None` unless the extended key usage is exactly server, client or both.
    pub fn usage(&self) -> Option<Usage> {
        let parsed = self.parsed();
        let usage = parsed.extended_key_usage().ok()??.value;
        let others = [usage.any, usage.code_signing, usage.email_protection, usage.time_stamping, usage.ocsp_signing];
        if others.contains(&true) || !usage.other.is_empty() {
            return None;
        }
        match (usage.server_auth, usage.client_auth) {
            (true, true) => Some(Usage::ServerAndClient),
            (true, false) => Some(Usage::Server),
            (false, true) => Some(Usage::Client),
            (false, false) => None,
        }
    }

    pub fn sans(&self) -> BTreeSet<San> {
        let parsed = self.parsed();
        let Ok(Some(extension)) = parsed.subject_alternative_name() else { return BTreeSet::new() };
        extension.value.general_names.iter().filter_map(san).collect()
    }

    pub fn is_authority(&self) -> bool {
        self.parsed().is_ca()
    }

    /// Checks the issuer's name and signature, not the time.
    pub fn is_signed_by(&self, issuer: &Certificate) -> bool {
        let (leaf, issuer) = (self.parsed(), issuer.parsed());
        leaf.issuer().as_raw() == issuer.subject().as_raw() && leaf.verify_signature(Some(issuer.public_key())).is_ok()
    }

    pub(crate) fn parsed(&self) -> X509Certificate<'_> {
        x509_parser::parse_x509_certificate(&self.0).expect("from_der parsed the same bytes").1
    }
}

/// Checks the form of a [`Certificate::fingerprint`].
pub fn parse_fingerprint(text: &str) -> Result<String, &'static str> {
    let is_digest = STANDARD.decode(text.trim()).is_ok_and(|digest| digest.len() == SHA256.output_len());
    is_digest.then(|| text.trim().to_owned()).ok_or("expected a fingerprint: 44 characters of base64")
}

pub(crate) fn san(name: &GeneralName) -> Option<San> {
    match *name {
        GeneralName::DNSName(name) => Some(San::Dns(name.to_owned())),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(San::Ip)
        }
        _ => None,
    }
}

pub(crate) fn texts<'a>(attributes: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Vec<String> {
    attributes.filter_map(|attribute| attribute.as_str().ok()).map(str::to_owned).collect()
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Certificate({}, {})", self.parsed().subject(), self.fingerprint())
    }
}
