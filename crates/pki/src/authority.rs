//! Making certificates.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PublicKeyData, SanType,
};
use time::OffsetDateTime;

use crate::{Certificate, Error, KeyAlgorithm, LeafRequest, PrivateKey, San, Usage, random_bytes};

const DAY: Duration = Duration::from_hours(24);
const AUTHORITY_LIFETIME: Duration = Duration::from_hours(24 * 3650);
/// The end of the year 9999, which RFC 5280 gives to a certificate that never expires.
const NEVER: Duration = Duration::from_secs(253_402_300_799);

/// A certificate and its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub certificate: Certificate,
    pub key: PrivateKey,
}

impl Identity {
    /// Refuses a key that is not the certificate's.
    pub fn new(certificate: Certificate, key: PrivateKey) -> Result<Self, Error> {
        if certificate.parsed().public_key().raw != key.public_key_info() {
            return Err(Error::KeyMismatch);
        }
        Ok(Self { certificate, key })
    }

    pub fn from_pem(certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Self, Error> {
        Self::new(Certificate::from_pem(certificate)?, PrivateKey::from_pem(key)?)
    }

    /// A server identity for maintenance mode. Clients pin its key, so it is valid at any time.
    pub fn self_signed(sans: &[San]) -> Result<Self, Error> {
        let request = LeafRequest::new("maintenance", Usage::Server, NEVER).sans(sans.iter().cloned());
        Self::sign_own(&params(&request, UNIX_EPOCH, UNIX_EPOCH)?, request.algorithm)
    }

    fn sign_own(params: &CertificateParams, algorithm: KeyAlgorithm) -> Result<Self, Error> {
        let key = PrivateKey::generate(algorithm)?;
        let certificate = Certificate::from_der(params.self_signed(key.pair()).map_err(Error::Sign)?.der())?;
        Ok(Self { certificate, key })
    }
}

/// A CA certificate with the key that belongs to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateAuthority(Identity);

impl CertificateAuthority {
    /// Valid for ten years, and from a day ago, since a hardware clock is often set to local time.
    /// Without an organisation the subject is empty, like that of Talos's aggregator CA.
    pub fn generate(organization: Option<&str>, algorithm: KeyAlgorithm, now: SystemTime) -> Result<Self, Error> {
        let mut request = LeafRequest::new("", Usage::ServerAndClient, AUTHORITY_LIFETIME);
        request.organizations.extend(organization.map(str::to_owned));
        Identity::sign_own(&authority_params(&request, now - DAY, now)?, algorithm).map(Self)
    }

    /// A CA to replace this one. It starts when this one did, so no clock that worked stops working,
    /// and has a name of its own, so no verifier confuses the two.
    pub fn successor(&self, algorithm: KeyAlgorithm, now: SystemTime) -> Result<Self, Error> {
        let name = format!("CA {:016x}", u64::from_be_bytes(random_bytes()?));
        let mut request = LeafRequest::new(name, Usage::ServerAndClient, AUTHORITY_LIFETIME);
        request.organizations.extend(self.certificate().organizations().pop());
        let start = self.certificate().not_before().min(now - DAY);
        Identity::sign_own(&authority_params(&request, start, now)?, algorithm).map(Self)
    }

    /// The name and key of a [`Self::successor`], signed by this CA. A server that sends it along
    /// is believed by clients that still know only this CA.
    pub fn vouch_for(&self, successor: &Self) -> Result<Certificate, Error> {
        let theirs = successor.certificate();
        let mut request =
            LeafRequest::new(theirs.common_name().unwrap_or_default(), Usage::ServerAndClient, Duration::ZERO);
        request.organizations = theirs.organizations();
        self.sign(authority_params(&request, theirs.not_before(), theirs.not_after())?, successor.key().pair())
    }

    fn sign(&self, mut params: CertificateParams, key: &impl PublicKeyData) -> Result<Certificate, Error> {
        params.use_authority_key_identifier_extension = true;
        let signed = Issuer::from_ca_cert_der(&self.certificate().der().into(), self.key().pair())
            .and_then(|issuer| params.signed_by(key, &issuer))
            .map_err(Error::Sign)?;
        Certificate::from_der(signed.der())
    }

    pub fn new(certificate: Certificate, key: PrivateKey) -> Result<Self, Error> {
        if !certificate.is_authority() {
            return Err(Error::NotAuthority);
        }
        // rcgen keeps one value of each attribute, so leaves would name another issuer.
        let mut seen = HashSet::new();
        if !certificate.parsed().subject().iter_attributes().all(|part| seen.insert(part.attr_type().to_id_string())) {
            return Err(Error::RepeatedAttribute);
        }
        Identity::new(certificate, key).map(Self)
    }

    pub fn certificate(&self) -> &Certificate {
        &self.0.certificate
    }

    pub fn key(&self) -> &PrivateKey {
        &self.0.key
    }

    /// Makes a key and a certificate for it. The certificate is valid from the CA's own start, and its
    /// lifetime counts from `now` or that start, whichever is later, so a wrong clock does little harm.
    pub fn issue(&self, request: &LeafRequest, now: SystemTime) -> Result<Identity, Error> {
        let start = self.certificate().not_before();
        let key = PrivateKey::generate(request.algorithm)?;
        Ok(Identity { certificate: self.sign(params(request, start, now.max(start))?, key.pair())?, key })
    }

    /// Whether this CA issued `leaf` for the same request, and more than half the lifetime is left.
    pub fn suits(&self, leaf: &Identity, request: &LeafRequest, now: SystemTime) -> bool {
        leaf.key.is(request.algorithm) && self.still_issues(&leaf.certificate, request, now)
    }

    /// [`Self::suits`], for a certificate whose key is elsewhere.
    pub fn still_issues(&self, certificate: &Certificate, request: &LeafRequest, now: SystemTime) -> bool {
        certificate.is_signed_by(self.certificate())
            && certificate.common_name().unwrap_or_default() == request.common_name
            && certificate.organizations() == request.organizations
            && certificate.sans() == request.sans.iter().cloned().collect()
            && certificate.usage() == Some(request.usage)
            && certificate.not_after().duration_since(now).is_ok_and(|left| left > request.lifetime / 2)
            // It was issued under a clock that was ahead.
            && certificate.not_after() <= now.max(self.certificate().not_before()) + request.lifetime + DAY
    }
}

fn params(request: &LeafRequest, start: SystemTime, counted_from: SystemTime) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::default();
    params.not_before = date(start)?;
    params.not_after = date(counted_from.checked_add(request.lifetime).ok_or(Error::Validity)?)?;
    params.serial_number = Some(random_bytes::<16>()?.to_vec().into());
    params.distinguished_name = subject(request)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = match request.usage {
        Usage::Server => vec![ExtendedKeyUsagePurpose::ServerAuth],
        Usage::Client => vec![ExtendedKeyUsagePurpose::ClientAuth],
        Usage::ServerAndClient => vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth],
    };
    for san in BTreeSet::from_iter(&request.sans) {
        params.subject_alt_names.push(match san {
            San::Dns(name) => SanType::DnsName(name.as_str().try_into().map_err(Error::Sign)?),
            San::Ip(address) => SanType::IpAddress(*address),
        });
    }
    Ok(params)
}

fn authority_params(request: &LeafRequest, start: SystemTime, from: SystemTime) -> Result<CertificateParams, Error> {
    let mut params = params(request, start, from)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(params)
}

fn subject(request: &LeafRequest) -> Result<DistinguishedName, Error> {
    // rcgen keeps one value per `DnType`, and has two ways to spell "organisation".
    let slots = [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])];
    if request.organizations.len() > slots.len() {
        return Err(Error::TooManyOrganizations);
    }
    let mut name = DistinguishedName::new();
    for (slot, organization) in slots.into_iter().zip(&request.organizations) {
        name.push(slot, organization.as_str());
    }
    if !request.common_name.is_empty() {
        name.push(DnType::CommonName, request.common_name.as_str());
    }
    Ok(name)
}

fn date(time: SystemTime) -> Result<OffsetDateTime, Error> {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    seconds.try_into().ok().and_then(|seconds| OffsetDateTime::from_unix_timestamp(seconds).ok()).ok_or(Error::Validity)
}
