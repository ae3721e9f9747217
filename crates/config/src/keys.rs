//! Certificates and keys as files hold them: base64 of a PEM text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use corten_pki::{Certificate, CertificateAuthority, Error, PrivateKey, Secret};
use serde_json::{Value, json};

use crate::BootstrapToken;
use crate::cursor::Cursor;

pub(crate) fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

/// Line breaks, as `base64` writes them, are passed over.
pub(crate) fn decode(cursor: &Cursor) -> Option<Vec<u8>> {
    cursor.parse_with(|text| {
        STANDARD.decode(text.split_whitespace().collect::<String>()).map_err(|_| {
            if text.contains("-----BEGIN") { "expected the PEM text encoded in base64" } else { "expected base64" }
        })
    })
}

pub(crate) fn authority_json(authority: &CertificateAuthority) -> Value {
    json!({ "crt": encode(authority.certificate().pem()), "key": encode(authority.key().talos_pem()) })
}

pub(crate) fn certificate(cursor: &Cursor) -> Option<Certificate> {
    cursor.accept(Certificate::from_pem(decode(cursor.required())?))
}

pub(crate) fn private_key(cursor: &Cursor) -> Option<PrivateKey> {
    cursor.accept(PrivateKey::from_pem(decode(cursor.required())?))
}

/// From the `crt` beneath `cursor`.
pub(crate) fn authority_certificate(cursor: &Cursor) -> Option<Certificate> {
    let crt = cursor.get("crt");
    let certificate = certificate(&crt)?;
    if certificate.is_authority() { Some(certificate) } else { crt.refuse(Error::NotAuthority) }
}

/// From the `crt` and `key` beneath `cursor`.
pub(crate) fn authority(cursor: &Cursor) -> Option<CertificateAuthority> {
    let (certificate, key) = (authority_certificate(cursor), private_key(&cursor.get("key")));
    CertificateAuthority::new(certificate?, key?)
        .map_err(|error| cursor.get(if matches!(error, Error::KeyMismatch) { "key" } else { "crt" }).error(error))
        .ok()
}

pub(crate) fn service_account_key(cursor: &Cursor) -> Option<PrivateKey> {
    let key = private_key(cursor)?;
    if key.can_sign_tokens() { Some(key) } else { cursor.refuse("Kubernetes needs an RSA or ECDSA key here") }
}

pub(crate) fn secret(cursor: &Cursor) -> Option<Secret> {
    cursor.text().map(Secret::new)
}

pub(crate) fn bootstrap_token(cursor: &Cursor) -> Option<BootstrapToken> {
    let is_part =
        |part: &str, length| part.len() == length && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9'));
    cursor.required().parse_with(|text| match text.split_once('.') {
        Some((id, secret)) if is_part(id, 6) && is_part(secret, 16) => {
            Ok(BootstrapToken { id: id.to_owned(), secret: Secret::new(secret) })
        }
        _ => Err("expected 6 and 16 lower-case letters or digits, joined by a dot"),
    })
}

/// The secretbox and AES-CBC keys that encrypt Secrets in etcd, of which one is needed.
pub(crate) fn encryption_secrets(secretbox: &Cursor, aescbc: &Cursor) -> (Option<Secret>, Option<Secret>) {
    let read = |cursor: &Cursor, lengths: &[usize]| {
        let bytes = decode(cursor)?;
        if lengths.contains(&bytes.len()) {
            Some(Secret::new(encode(bytes)))
        } else {
            cursor.refuse("expected 32 bytes in base64")
        }
    };
    if !aescbc.is_set() {
        secretbox.required();
    }
    (read(secretbox, &[32]), read(aescbc, &[16, 24, 32]))
}
