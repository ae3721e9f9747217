//! Builds Corten's images from signed packages and our own programs. `docs/image.md` is the manual.
//!
//! It runs as any user, mounts nothing, and gives the same bytes for the same inputs.

mod boot;
pub mod cache;
mod check;
mod digest;
pub mod image;
mod kernel;
mod output;
mod parallel;
pub mod push;
mod root;
mod signing;
pub mod sources;
pub mod spec;
pub mod test_tools;
pub mod tools;
pub mod tree;
