//! Builds the disk image and the ISO.

fn main() {}
