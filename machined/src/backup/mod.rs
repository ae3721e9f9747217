//! Backups of etcd: taken on a schedule, kept on each control plane and in S3, and recovered from.

mod bucket;
mod catalog;
mod local;
mod recovery;
mod restore;
mod retention;
mod schedule;

pub use catalog::{Backup, Catalog};
pub use recovery::{Recovery, keep_upload};
pub use schedule::{off_site_warning, take_now};

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(schedule::Scheduler::default());
    tokio::spawn(recovery::remove_leftovers(runtime.store().clone()));
}
