//! What is issued, as this crate and as OpenSSL read it.

#![cfg(test)]

use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use corten_pki::KeyAlgorithm::{EcdsaP256, Ed25519, Rsa2048};
use corten_pki::{Certificate, CertificateAuthority, Error, Identity, LeafRequest, PrivateKey, Secret, Usage};

const DAY: Duration = Duration::from_hours(24);

fn request() -> LeafRequest {
    let sans = ["node.example.com", "10.0.0.2", "fd00::2"].map(|san| san.parse().unwrap());
    LeafRequest::new("node", Usage::ServerAndClient, 10 * DAY).organization("one").organization("two").sans(sans)
}

fn authority(now: SystemTime) -> CertificateAuthority {
    CertificateAuthority::generate(Some("test"), Ed25519, now).unwrap()
}

fn openssl(folder: &Path, arguments: &str) -> String {
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn openssl_verifies_leaves_of_every_kind_of_authority() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, now) = (folder.path(), SystemTime::now());
    for (organization, algorithm) in [(Some("os"), Ed25519), (Some("etcd"), EcdsaP256), (None, EcdsaP256)] {
        let ca = CertificateAuthority::generate(organization, algorithm, now).unwrap();
        let leaf = ca.issue(&LeafRequest { algorithm, ..request() }, now).unwrap();
        std::fs::write(folder.join("ca"), ca.certificate().pem()).unwrap();
        std::fs::write(folder.join("leaf"), leaf.certificate.pem()).unwrap();
        openssl(folder, "verify -CAfile ca -purpose sslserver -verify_hostname node.example.com leaf");
        openssl(folder, "verify -CAfile ca -purpose sslclient -verify_ip fd00::2 leaf");
        assert_eq!(openssl(folder, "x509 -in leaf -noout -subject -nameopt RFC2253"), "subject=CN=node,O=two,O=one\n");
    }
}

#[test]
fn keys_have_the_encodings_of_talos_and_openssl_finds_the_same_public_key() {
    let folder = tempfile::tempdir().unwrap();
    for (algorithm, label) in [(Ed25519, "ED25519"), (EcdsaP256, "EC"), (Rsa2048, "RSA")] {
        let key = PrivateKey::generate(algorithm).unwrap();
        assert!(key.talos_pem().starts_with(&format!("-----BEGIN {label} PRIVATE KEY-----\n")));
        assert_eq!(PrivateKey::from_pem(key.talos_pem()).unwrap(), key);
        rustls::crypto::aws_lc_rs::sign::any_supported_type(&key.to_rustls()).unwrap();
        std::fs::write(folder.path().join("key"), key.pem()).unwrap();
        assert_eq!(openssl(folder.path(), "pkey -in key -pubout"), key.public_key_pem());
    }
}

#[test]
fn an_authority_made_by_openssl_issues_leaves_unless_its_subject_cannot_be_copied() {
    let folder = tempfile::tempdir().unwrap();
    let load = |subject: &str| {
        openssl(folder.path(), &format!("req -x509 -newkey rsa:2048 -nodes -keyout key -out ca -subj {subject}"));
        let read = |name| std::fs::read(folder.path().join(name)).unwrap();
        CertificateAuthority::new(Certificate::from_pem(read("ca"))?, PrivateKey::from_pem(read("key"))?)
    };
    let ca = load("/C=SE/O=example/CN=root").unwrap();
    assert!(ca.issue(&request(), SystemTime::now()).unwrap().certificate.is_signed_by(ca.certificate()));
    assert!(matches!(load("/O=one/O=two"), Err(Error::RepeatedAttribute)));
}

#[test]
fn the_maintenance_identity_is_valid_at_any_time_and_its_fingerprint_is_the_key_hash() {
    let folder = tempfile::tempdir().unwrap();
    let identity = Identity::self_signed(&request().sans).unwrap();
    std::fs::write(folder.path().join("key"), identity.key.pem()).unwrap();
    openssl(folder.path(), "pkey -in key -pubout -outform der -out public");
    openssl(folder.path(), "dgst -sha256 -binary -out hash public");
    assert_eq!(openssl(folder.path(), "base64 -in hash").trim(), identity.certificate.fingerprint());
    assert_eq!(identity.certificate.not_before(), UNIX_EPOCH);
    assert!(identity.certificate.not_after() > SystemTime::now() + 1000 * 365 * DAY);
}

#[test]
fn a_clock_far_behind_still_issues_a_leaf_for_today() {
    let ca = authority(SystemTime::now());
    let leaf = ca.issue(&request(), UNIX_EPOCH).unwrap();
    assert_eq!(leaf.certificate.not_before(), ca.certificate().not_before());
    assert_eq!(leaf.certificate.not_after(), ca.certificate().not_before() + 10 * DAY);
    assert!(ca.suits(&leaf, &request(), UNIX_EPOCH));
}

#[test]
fn a_leaf_suits_until_half_life_or_any_change() {
    let now = SystemTime::now();
    let ca = authority(now);
    let issued = ca.issue(&request(), now).unwrap();
    let leaf = Identity::from_pem(issued.certificate.pem(), issued.key.pem()).unwrap();
    assert!(ca.suits(&leaf, &request().sans(request().sans), now + 4 * DAY));
    assert!(!ca.suits(&leaf, &request(), now + 5 * DAY));
    assert!(!authority(now).suits(&leaf, &request(), now));
    assert!(!ca.suits(&ca.issue(&request(), now + 2 * DAY).unwrap(), &request(), now), "its clock was ahead");
    for changed in [
        LeafRequest { common_name: "other".into(), ..request() },
        LeafRequest { organizations: vec!["one".into()], ..request() },
        LeafRequest { usage: Usage::Client, ..request() },
        LeafRequest { algorithm: Ed25519, ..request() },
        request().sans(["10.0.0.3".parse().unwrap()]),
    ] {
        assert!(!ca.suits(&leaf, &changed, now), "{changed:?}");
    }
}

#[test]
fn wrong_material_is_refused() {
    let now = SystemTime::now();
    let ca = authority(now);
    let leaf = ca.issue(&request(), now).unwrap();
    assert!(matches!(CertificateAuthority::new(ca.certificate().clone(), leaf.key.clone()), Err(Error::KeyMismatch)));
    assert!(matches!(CertificateAuthority::new(leaf.certificate, leaf.key), Err(Error::NotAuthority)));
    assert!(matches!(Certificate::from_pem(ca.key().pem()), Err(Error::Certificate)));
    assert!(matches!(PrivateKey::from_pem(ca.certificate().pem()), Err(Error::Key)));
    assert!(matches!(ca.issue(&request().organization("three"), now), Err(Error::TooManyOrganizations)));
    assert!(matches!(ca.issue(&LeafRequest { lifetime: Duration::MAX, ..request() }, now), Err(Error::Validity)));
    assert_eq!(format!("{:?} {:?}", ca.key(), Secret::new("hunter2")), "PrivateKey(..) Secret(..)");
}
