//! The node's management listener. It ends TLS, finds out who calls, checks the role table, and passes gRPC
//! messages to machined without knowing their schemas.
//!
//! It runs on one thread, with a task for each connection and each call. It does not forward to other nodes.

mod call;
mod connection;
mod envelope;
mod grpc;
mod machined;
mod routing;
mod seats;
mod trust;

pub use connection::{Server, listen};
