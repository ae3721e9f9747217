//! The keys that encrypt Kubernetes Secrets in etcd, and their rotation.
//!
//! etcd says which keys are in use. Until the first rotation those are the machine config's, and no rotation changes
//! the config. The API server rereads its keys each minute, so it never restarts for one.

mod agreement;
mod follow;
mod ring;
mod rotation;
mod secrets;

use corten_config::ControlPlane;

pub use agreement::declare_keys;
pub use follow::{EncryptionKeys, once_keys_are_known, set_flags, was_rotated};
pub use rotation::{begin, progress};
pub use secrets::check_readable;

use crate::runtime::Runtime;
use crate::services::SupervisorHandle;

const PREFIX: &str = "encryption/";
const RING_KEY: &str = "encryption/keys";
/// Followed by a member's name: the keys that its API server has loaded.
const LOADED_PREFIX: &str = "encryption/loaded/";

const FILE_FLAG: &str = "encryption-provider-config";
const RELOAD_FLAG: &str = "encryption-provider-config-automatic-reload";

/// An extra argument of the API server by which the user has taken over how or where Secrets are stored.
fn overriding_flag(control_plane: &ControlPlane) -> Option<&'static str> {
    let flags = [FILE_FLAG, RELOAD_FLAG, "etcd-prefix", "etcd-servers", "etcd-servers-overrides"];
    flags.into_iter().find(|flag| control_plane.api_server.extra_args.contains_key(*flag))
}

pub fn spawn(runtime: &Runtime, supervisor: SupervisorHandle) {
    runtime.spawn(follow::KeyFollower::new(supervisor));
    runtime.spawn(rotation::Rotator::default());
}
