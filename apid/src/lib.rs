//! The node's management listener. It ends TLS, finds out who calls, checks the role table, and passes gRPC
//! messages to machined without knowing their schemas.
//!
//! It runs on one thread, with a task for each connection and each call. On a control plane it also forwards calls
//! to other nodes, and takes the calls of nodes that join.

mod call;
mod connection;
mod envelope;
mod forward;
mod grpc;
mod joining;
mod machined;
mod rate;
mod routing;
mod seats;
mod trust;

pub use connection::{Server, listen};
