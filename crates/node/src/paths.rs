//! Where things are on a node.

pub const INIT: &str = "/usr/bin/init";
pub const MACHINED: &str = "/usr/bin/machined";
pub const APID: &str = "/usr/bin/apid";
/// The `PATH` of machined and of every service.
pub const SEARCH_PATH: &str = "/usr/bin:/usr/sbin";

/// Names the release; see [`crate::image::Image`].
pub const IMAGE: &str = "/usr/share/corten/image.json";
/// Describes what the image bundles; see [`crate::bundle::Bundle`].
pub const BUNDLE: &str = "/usr/share/corten/bundle.json";
/// The CNI plugins of the built-in pod network.
pub const CNI_PLUGINS: &str = "/usr/lib/cni";

/// The STATE partition: the config and the node's identity.
pub const STATE: &str = "/system/state";
/// The EPHEMERAL partition: everything that Kubernetes stores.
pub const EPHEMERAL: &str = "/var";

/// What must outlive machined but not the boot.
pub const RUN: &str = "/run/corten";
/// The writable side of `/etc`, which is a read-only view of this folder.
pub const ETC: &str = "/run/corten/etc";
/// One FIFO per service, which takes its output.
pub const LOG_PIPES: &str = "/run/corten/pipes";
/// machined creates an empty file named after each service's process id. If init reaps that
/// process, it writes the raw wait status there, in decimal.
pub const EXIT_STATUSES: &str = "/run/corten/exits";
/// init's datagram socket; see [`crate::init_request::InitRequest`].
pub const INIT_SOCKET: &str = "/run/corten/init.sock";
/// Where `tracing-journald` sends. init binds it and gives it to machined as standard input.
pub const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

/// machined's gRPC socket, open to root and apid only.
pub const MACHINED_SOCKET: &str = "/run/corten/machined.sock";
/// Written by machined, read by apid; see [`crate::api_identity::ApiIdentity`].
pub const API_IDENTITY: &str = "/run/corten/api-identity.json";

/// Where init found the root, in the text form of `corten_disk::RootSource`. A sandbox has none.
pub const ROOT_SOURCE: &str = "/run/corten/root-source";
/// The ISO, on a node that runs from it.
pub const ISO: &str = "/run/corten/iso";
pub const EFI_VARIABLES: &str = "/sys/firmware/efi/efivars";
