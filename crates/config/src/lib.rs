//! Machine configs: parse, validate, patch and generate. Nothing here does I/O.

pub mod model;

pub use model::*;
