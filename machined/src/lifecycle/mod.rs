//! The node's course from boot to power-off: taking a config, who may call, how it is, going down.

mod api_identity;
mod apply;
mod change;
mod commit;
mod console;
mod history;
mod power;
mod reset;
mod status;
mod stored;
mod trial;

pub use api_identity::ApiTrust;
pub use api_identity::served_api_identity;
pub use apply::{Applier, ApplyError, ApplyMode, ApplyRequest, CurrentConfig, DEFAULT_TIMEOUT, Safeguard};
pub use history::{History, Revision};
pub use power::{Power, PowerOperation};
pub use reset::Reset;
pub use status::{MachineStatus, Stage};
pub use stored::{drop_config_for, keep_config_for, saved_documents, staged_documents};
pub use trial::{ConfigTrial, ConfirmError};

use crate::runtime::{Runtime, Store};

/// Puts the config that this boot runs with into the store. It blocks.
pub fn load(store: &Store) {
    stored::load(store);
    trial::resume(store);
}

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(api_identity::ApiIdentityFile);
    runtime.spawn(status::StatusSummary);
    runtime.spawn(console::Console::default());
}
