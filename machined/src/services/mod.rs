//! The supervisor: runs each [`ServiceSpec`] as a host process and reports a [`ServiceStatus`].
//!
//! Services outlive machined. The next machined finds them through the records in `/run`, and leaves
//! each alone until its spec is published again and turns out to differ.

mod cgroup;
mod flags;
mod folder;
mod launch;
mod mounts;
mod notice;
mod plan;
mod probe;
mod process;
mod spec;
mod status;
mod supervisor;
pub mod system;
mod unit;

pub use cgroup::{Cgroups, Limits};
pub use flags::Flags;
pub use folder::{LEAF_LIFETIME, SERVICE_FOLDERS, ServiceFolder, private_folder, read_identity};
pub use launch::{LAUNCH_COMMAND, launch};
pub use notice::{StopGuard, StopNotice};
pub use probe::Probe;
pub use spec::{Privileges, Program, Service, ServiceSpec};
pub use status::{ServiceState, ServiceStatus, is_ready};
pub use supervisor::{Order, Supervisor, SupervisorHandle};
