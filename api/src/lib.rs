//! The node API: wire types, the role each method needs, and how apid tells machined who calls.

mod arrival;
mod caller;
mod events;
mod methods;

pub use arrival::Arrival;
pub use caller::{Access, Caller, Role};
pub use events::EventPayload;
pub use methods::{METHODS, Method, Replies};

pub mod common {
    tonic::include_proto!("common");
}

pub mod machine {
    tonic::include_proto!("machine");
}

pub mod cluster {
    tonic::include_proto!("cluster");
}

pub mod storage {
    tonic::include_proto!("storage");
}

pub mod time {
    tonic::include_proto!("time");
}

pub mod cosi {
    tonic::include_proto!("cosi.resource");
}

pub mod corten {
    pub use v1::*;

    // Generated code finds `common` by the depth of its package name.
    mod v1 {
        tonic::include_proto!("corten.v1");
    }
}

/// Where apid listens.
pub const PORT: u16 = 50000;

/// Where a control plane takes the calls of `JoinService`.
pub const JOIN_PORT: u16 = 50001;

/// The name in the certificate of [`JOIN_PORT`]. No worker is granted it, so it proves a control plane at any address.
pub const JOIN_SERVER_NAME: &str = "control-plane.corten.invalid";

/// The organisation in the certificate with which a control plane forwards calls.
pub const FORWARDER_ROLE: &str = "os:impersonator";

/// In the error for a target that the endpoint reached and could not verify.
pub const UNKNOWN_CERTIFICATE: &str = "has no certificate from this cluster";

/// The largest message that a client accepts.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// A node's version tag is this, followed by its Corten version.
pub const VERSION_TAG_PREFIX: &str = "v1.12.6+corten.";

/// The header in which a client names itself, and osctl's value for it. talosctl sends `Talos`.
pub const RUNTIME_HEADER: (&str, &str) = ("runtime", "Corten");

/// The header that names targets whose replies are labelled and gathered.
pub const NODES_HEADER: &str = "nodes";
/// The header that names one target, whose replies pass through unchanged.
pub const NODE_HEADER: &str = "node";

/// A call with this header is forwarded over a new connection, to show that the target still takes those.
pub const FRESH_CONNECTION_HEADER: &str = "corten-fresh-connection";

/// The task whose event tells a waiting client that a shutdown is over.
pub const STOP_ALL_SERVICES_TASK: &str = "stopAllServices";

/// The file by which a waiting client tells that a node has booted again.
pub const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";

/// The namespace and type of the resources that describe every resource type.
pub const RESOURCE_DEFINITIONS: (&str, &str) = ("meta", "ResourceDefinitions.meta.cosi.dev");

/// The namespace and type of the resources by which a waiting client learns how an upgrade ended.
pub const UPGRADES: (&str, &str) = ("runtime", "Upgrades.runtime.corten.dev");

/// Whether a call comes from osctl, which knows Corten's own config documents.
pub fn is_corten_client(metadata: &tonic::metadata::MetadataMap) -> bool {
    metadata.get(RUNTIME_HEADER.0).is_some_and(|runtime| runtime == RUNTIME_HEADER.1)
}

macro_rules! hide_debug {
    ($($message:ty),*) => {$(
        impl std::fmt::Debug for $message {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

hide_debug!(corten::ApplyPolicyRequest, corten::Policy);
hide_debug!(common::Data, corten::ConfigText, cosi::MachineConfigSpec, cosi::Spec, machine::ApplyConfigurationRequest);
hide_debug!(corten::IssuedCertificate, corten::JoinRequest, corten::ListMembersRequest, corten::RedeemRequest);
hide_debug!(corten::RedeemResponse, corten::SyncRequest, corten::Token);
hide_debug!(corten::IssuedKubeconfig, machine::GenerateClientConfiguration);
