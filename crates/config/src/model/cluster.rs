//! The Kubernetes cluster that the node belongs to.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use corten_pki::{Certificate, CertificateAuthority, PrivateKey, San, Secret};
use ipnet::IpNet;
use url::Url;

use super::{Args, ImageRef, Manifests, Mount, Object, Resources, SubnetFilter};

pub const DEFAULT_DNS_DOMAIN: &str = "cluster.local";
pub const DEFAULT_POD_SUBNET: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 244, 0, 0)), 16);
pub const DEFAULT_SERVICE_SUBNET: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 0)), 12);

/// What every node knows of its cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub id: Option<String>,
    pub secret: Option<Secret>,
    pub name: String,
    pub token: BootstrapToken,
    /// An `https` URL with a host and no path. `Url` prints it with a trailing slash.
    pub endpoint: Url,
    /// The port that each control plane's API server listens on.
    pub local_api_server_port: u16,
    pub dns_domain: String,
    /// One range, or one of each address family.
    pub pod_subnets: Vec<IpNet>,
    /// Of the same families as `pod_subnets`, in the same order.
    pub service_subnets: Vec<IpNet>,
    pub cni: Cni,
    /// The Kubernetes CA. Its key is in [`ControlPlane::kubernetes_ca`].
    pub ca: Certificate,
    /// Trusted besides `ca`.
    pub accepted_cas: Vec<Certificate>,
    pub proxy: Proxy,
    pub core_dns: CoreDns,
    /// Whether a cloud controller manager sets up each Node.
    pub external_cloud_provider: bool,
}

impl Cluster {
    /// The addresses of the `kubernetes` Service: the first of each service range.
    pub fn api_service_addresses(&self) -> Vec<IpAddr> {
        self.service_subnets.iter().map(|subnet| nth_address(*subnet, 1)).collect()
    }

    /// The addresses of the DNS Service: the tenth of each service range.
    pub fn dns_service_addresses(&self) -> Vec<IpAddr> {
        self.service_subnets.iter().map(|subnet| nth_address(*subnet, 10)).collect()
    }
}

fn nth_address(subnet: IpNet, index: u8) -> IpAddr {
    match subnet.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() | u32::from(index)).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() | u128::from(index)).into(),
    }
}

/// A Kubernetes bootstrap token, written `id.secret`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootstrapToken {
    pub id: String,
    pub secret: Secret,
}

impl BootstrapToken {
    pub fn joined(&self) -> Secret {
        Secret::new(format!("{}.{}", self.id, self.secret.expose()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cni {
    /// The built-in pod network, which is what `flannel` means.
    BuiltIn,
    /// The user installs one, by hand or from the config's manifests.
    None,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub disabled: bool,
    pub image: Option<ImageRef>,
    pub extra_args: Args,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreDns {
    pub disabled: bool,
    /// `None` means the bundled image.
    pub image: Option<ImageRef>,
}

/// What only a control plane has.
#[derive(Clone, Debug, PartialEq)]
pub struct ControlPlane {
    pub os_ca: CertificateAuthority,
    pub kubernetes_ca: CertificateAuthority,
    pub aggregator_ca: CertificateAuthority,
    pub service_account_key: PrivateKey,
    /// Keys that encrypt Secrets in etcd, in base64. At least one is set.
    pub secretbox_secret: Option<Secret>,
    pub aescbc_secret: Option<Secret>,
    pub api_server: ApiServer,
    pub controller_manager: Component,
    pub scheduler: Component,
    /// Fields of a `KubeSchedulerConfiguration`.
    pub scheduler_config: Option<Object>,
    pub manifests: Manifests,
    pub etcd: Etcd,
    pub admin_kubeconfig_lifetime: Duration,
    pub allow_scheduling: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiServer {
    /// `None` means the bundled binary.
    pub image: Option<ImageRef>,
    pub extra_args: Args,
    pub env: BTreeMap<String, Secret>,
    pub cert_sans: Vec<San>,
    pub admission_control: Vec<AdmissionPlugin>,
    /// A whole `audit.k8s.io/v1` `Policy`. By default it logs every request's metadata.
    pub audit_policy: Object,
    /// Those of an `AuthorizationConfiguration`, with Node and RBAC among them. Empty when flags name them.
    pub authorizers: Vec<Object>,
    pub extra_volumes: Vec<Mount>,
    pub resources: Resources,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdmissionPlugin {
    pub name: String,
    pub configuration: Object,
}

/// The controller manager or the scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Component {
    pub disabled: bool,
    /// `None` means the bundled binary.
    pub image: Option<ImageRef>,
    pub extra_args: Args,
    pub env: BTreeMap<String, Secret>,
    pub extra_volumes: Vec<Mount>,
    pub resources: Resources,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Etcd {
    pub ca: CertificateAuthority,
    pub extra_args: Args,
    /// Which of the node's addresses the other members use.
    pub advertised_subnets: SubnetFilter,
    /// Which of them etcd listens on, besides loopback.
    pub listen_subnets: SubnetFilter,
}
