//! Typed resources, and the loop that runs each controller when its inputs change.
//!
//! Resources live in memory only. After a restart of machined every controller starts from an empty
//! store, so a missing input means "not known yet", never "tear it down".

mod backoff;
mod controller;
mod resource;
mod settle;
mod store;

pub use backoff::backoff;
pub use controller::{Condition, ConditionState, Controller, Pass, Runtime, Waker, Wiring};
pub use resource::{Definition, Resource};
pub use settle::Gatekeepers;
pub use store::{Change, Entry, Store};
