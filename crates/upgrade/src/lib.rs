//! The upgrade file: a signed [`Header`], then chunks. `docs/releases.md` has the format.
//!
//! A builder cuts each [`Part`] into chunks and calls [`write`]. A sender opens an [`UpgradeFile`]. A node verifies
//! the header, then fills an [`Assembly`] from an [`Index`] of what it runs and from the chunks that it asks for.
//!
//! Chunks are not compressed, because the kernel and the root already are.

mod assembly;
mod error;
mod file;
mod header;
mod index;
mod key;
mod manifest;

pub use assembly::{Assembly, PartReader};
pub use error::{Error, Result};
pub use file::{UpgradeFile, write};
pub use header::{Header, MAX_HEADER_BYTES};
pub use index::Index;
pub use key::{PublicKey, SigningKey};
pub use manifest::{Chunk, Digest, Manifest, Part, Stored, is_label};

/// In a registry, the media type of the one layer, which is the whole file.
pub const MEDIA_TYPE: &str = "application/vnd.corten.upgrade.v1";
