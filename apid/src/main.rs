//! The node's management listener.

fn main() {}
