use crate::PublicKey;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this is not a Corten upgrade file; use the one that ends in .upgrade")]
    NotAnUpgrade,
    #[error("the upgrade file has format {0}, which this release cannot read; upgrade to a release in between first")]
    Format(u32),
    #[error("the upgrade file is truncated; download or build it again")]
    Truncated,
    #[error("the upgrade file is oversized: {what} takes {size} bytes, and the limit is {limit}")]
    Oversized { what: &'static str, size: u64, limit: u64 },
    #[error("the upgrade file is unsigned; image-build signs the ones it makes")]
    Unsigned,
    #[error("the upgrade file is corrupted: its signature does not match; download or build it again")]
    Signature,
    #[error(
        "the upgrade file is signed by a key that is not trusted, {0}; if the key is yours, add it with `osctl trust add`"
    )]
    Untrusted(PublicKey),
    #[error("the upgrade file's manifest is not valid: {0}")]
    Manifest(String),
    #[error("the upgrade file is corrupted: the chunk at byte {0} does not match its hash; download or build it again")]
    Corrupted(u64),
    #[error("expected an Ed25519 public key, as `ed25519:` and 64 hex digits, or in PEM")]
    PublicKey,
    #[error("expected an unencrypted Ed25519 private key in PEM, as `openssl genpkey -algorithm ed25519` writes it")]
    SigningKey,
    #[error(transparent)]
    Io(std::io::Error),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        if error.kind() == std::io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

pub(crate) fn within(what: &'static str, size: u64, limit: u64) -> Result<()> {
    if size <= limit { Ok(()) } else { Err(Error::Oversized { what, size, limit }) }
}
