//! Machine configs: parse, validate, patch and generate. Nothing here does I/O.
//!
//! [`parse`] reads YAML into a tree with positions, holds it against the tables in [`schema`], and then
//! builds the [`Config`] that the node acts on. To make a key take effect, change its mark in the
//! schema, add it to the model and read it in `lower`.

mod cursor;
mod diagnostic;
mod document;
mod generate;
mod joining;
mod kernel_network;
mod keys;
mod link_expression;
mod lower;
pub mod model;
pub mod osconfig;
mod patch;
pub mod policy;
mod ranges;
mod review;
pub mod rotation;
pub mod schema;
mod secrets;
mod yaml;

pub use diagnostic::{Diagnostic, Errors, Position};
pub use document::{KUBERNETES_OFF, Split, split};
pub use generate::{DEFAULT_INSTALL_DISK, DEFAULT_KUBERNETES_VERSION, GenerateOptions, generate};
pub use joining::for_another_node;
pub use kernel_network::KernelNetwork;
pub use link_expression::{LinkExpression, LinkFacts};
pub use lower::{Parsed, manifest_objects, parse, parse_endpoint, parse_stored};
pub use model::*;
pub use patch::{Patch, patch, set_image};
pub use ranges::Ranges;
pub use review::Review;
pub use secrets::SecretsBundle;
pub use yaml::MAX_CONFIG_BYTES;
