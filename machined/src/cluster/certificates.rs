//! What a worker has been issued. It holds no CA key, so a control plane makes all of its certificates.

use corten_pki::{Identity, LeafRequest};
use serde::Serialize;

use crate::runtime::{Definition, Resource};

#[derive(Clone, Default, PartialEq, Serialize)]
pub struct WorkerCertificates {
    /// From the CA of the node API.
    #[serde(skip)]
    pub api: Option<Identity>,
    /// The kubelet's two and kube-proxy's. Empty until the cluster is bootstrapped.
    #[serde(skip)]
    pub kubernetes: Vec<Identity>,
    /// What the worker asked to have in them, and is not its own.
    pub withheld: Vec<String>,
}

impl Resource for WorkerCertificates {
    const DEFINITION: Definition =
        Definition::new("secrets", "WorkerCertificates.secrets.corten.dev", "WorkerCertificate")
            .columns(&[("Withheld", "{.withheld}")]);
}

impl WorkerCertificates {
    pub const ID: &str = "current";

    pub fn all(&self) -> impl Iterator<Item = &Identity> {
        self.api.iter().chain(&self.kubernetes)
    }

    /// The Kubernetes certificate for this subject and usage. Its other names are the control plane's choice.
    pub fn find(&self, request: &LeafRequest) -> Option<&Identity> {
        self.kubernetes.iter().find(|Identity { certificate, .. }| {
            certificate.common_name().as_ref() == Some(&request.common_name)
                && certificate.usage() == Some(request.usage)
        })
    }
}
