//! Makes the node match its config.

mod machine_config;
mod network;
mod runtime;
mod storage;

fn main() {}
