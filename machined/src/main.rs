//! Makes the node match its config.

fn main() {}
