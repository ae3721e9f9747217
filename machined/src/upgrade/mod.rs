//! Upgrades: taking a release, putting it into the idle slot, and judging its trial.
//!
//! `docs/upgrades.md` has the rules, and `corten_disk::slots` the writes.

mod arguments;
mod disk;
mod downgrade;
mod health;
mod receive;
mod release;
mod status;
mod trial;
mod trust;
mod upgrader;

pub use arguments::prepare_kernel_arguments;
pub use receive::Offer;
pub use release::Release;
pub use status::{Activity, is_on_trial, is_under_way};
pub use trial::{load, spawn};
pub use trust::Trust;
pub use upgrader::{Options, Upgrader};
