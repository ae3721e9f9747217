//! Who is in the cluster, and how a node gets in.

mod certificates;
mod member;

pub use certificates::WorkerCertificates;
#[allow(unused_imports)]
pub use member::Member;
