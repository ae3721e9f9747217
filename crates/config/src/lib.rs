//! Machine configs: parse, validate, patch and generate.
