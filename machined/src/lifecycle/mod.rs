//! The node's course from boot to power-off: taking a config, who may call, how it is, going down.

mod api_identity;
mod apply;
mod change;
mod console;
mod power;
mod reset;
mod status;
mod stored;

pub use api_identity::ApiTrust;
pub use apply::{Applier, ApplyError, ApplyMode, ApplyRequest};
pub use power::{Power, PowerOperation};
pub use reset::Reset;
pub use status::{MachineStatus, Stage};
pub use stored::{drop_config_for, keep_config_for, load, saved_documents, staged_documents};

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(api_identity::ApiIdentityFile);
    runtime.spawn(status::StatusSummary);
    runtime.spawn(console::Console::default());
}
