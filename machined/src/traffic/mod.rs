//! How calls reach an API server that works: the proxy on each node, the virtual IP and the `kubernetes` endpoints.
//!
//! [`serving`] decides whether this node's API server may take traffic. While it may, [`virtual_ip`] and
//! [`endpoints`] hold keys in etcd, which lapse by themselves if the node dies or is cut off.

mod claim;
mod endpoints;
mod floating_address;
mod monitoring;
mod prism;
mod proxy;
mod readiness;
mod serving;
mod virtual_ip;

pub use prism::prism_if_on;
pub use proxy::{COMMAND as PROXY_COMMAND, run as run_proxy};
pub use virtual_ip::is_held as is_virtual_ip_held;

use crate::runtime::Runtime;

pub fn spawn(runtime: &Runtime) {
    runtime.spawn(prism::KubePrism);
    runtime.spawn(serving::ServingWatch::default());
    runtime.spawn(virtual_ip::VirtualIps::default());
    runtime.spawn(endpoints::ApiEndpoints::default());
    runtime.spawn(monitoring::MonitoringEndpoints::default());
}
