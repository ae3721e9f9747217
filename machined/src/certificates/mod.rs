//! Looking after certificates once they are issued: listing, revoking, and approving kubelets' requests.

mod approver;
mod inventory;
mod revocation;

pub use inventory::{api_pending, kubernetes_pending, list};
pub use revocation::{Revoked, revoke, revoked};

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(revocation::Revocations::default());
    runtime.spawn(approver::Approver::default());
}
