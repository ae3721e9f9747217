//! Listing and revoking certificates, and issuing them to people.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use corten_api::Role;
use corten_api::corten::certificate_service_server::CertificateService;
use corten_api::corten::{
    CertificateInfo, Certificates, IssueKubeconfigRequest, IssueKubeconfigResponse, IssuedKubeconfig,
    ListCertificatesResponse, RevokeCertificate, RevokeCertificateRequest, RevokeCertificateResponse,
};
use corten_api::machine::{GenerateClientConfiguration, GenerateClientConfigurationRequest};
use corten_config::ControlPlane;
use corten_config::osconfig::{Context, OsConfig, client_request};
use corten_pki::Certificate;
use tonic::{Request, Response, Status};

use super::{Node, Reply, announce, failed, timestamp};
use crate::certificates;
use crate::kubernetes::{User, user_kubeconfig};
use crate::lifecycle::served_api_identity;
use crate::machine_config::MachineConfig;
use crate::runtime::Store;

/// Kubernetes cannot revoke a certificate, so a person's is short unless more is asked for.
const USER_LIFETIME: Duration = Duration::from_hours(2);
/// X.509's limit for a part of a subject.
const MAX_NAME_CHARS: usize = 64;

fn active(store: &Store) -> Result<Arc<MachineConfig>, Status> {
    MachineConfig::active(store).ok_or_else(|| Status::failed_precondition("the node's config is not loaded"))
}

fn control_plane(active: &MachineConfig) -> Result<&ControlPlane, Status> {
    let refusal = || Status::failed_precondition("a worker holds no CA key: ask a control plane");
    active.config.control_plane.as_ref().ok_or_else(refusal)
}

fn lifetime(given: Option<prost_types::Duration>) -> Result<Option<Duration>, Status> {
    let read = |given| Duration::try_from(given).ok().filter(|it| !it.is_zero());
    given.map(|it| read(it).ok_or_else(|| Status::invalid_argument("the lifetime must be above zero"))).transpose()
}

/// The fewest roles that allow as much, since a certificate holds two.
fn fewest_roles(names: &[String]) -> Result<Vec<String>, Status> {
    let unknown = |name| Status::invalid_argument(format!("{name:?} is not one of {}", Role::list(&Role::ALL)));
    let roles = names.iter().map(|name| Role::from_name(name).ok_or_else(|| unknown(name)));
    let roles = roles.collect::<Result<Vec<_>, _>>()?;
    let asked = Role::ALL.into_iter().filter(|role| roles.contains(role));
    let count = if roles.contains(&Role::Admin) || roles.contains(&Role::Operator) { 1 } else { 2 };
    let fewest: Vec<_> = asked.take(count).map(|role| role.name().to_owned()).collect();
    if fewest.is_empty() { Err(Status::invalid_argument("give at least one role")) } else { Ok(fewest) }
}

pub fn client_configuration(
    store: &Store,
    request: Request<GenerateClientConfigurationRequest>,
) -> Result<GenerateClientConfiguration, Status> {
    let (active, asked) = (active(store)?, request.get_ref());
    let (roles, config) = (fewest_roles(&asked.roles)?, &active.config);
    let lifetime = lifetime(asked.crt_ttl)?.ok_or_else(|| Status::invalid_argument("give a lifetime"))?;
    let name = format!("{}@{}", roles[0].trim_start_matches("os:"), config.cluster.name);
    let leaf = client_request(roles, lifetime);
    let identity = control_plane(&active)?.os_ca.issue(&leaf, SystemTime::now()).map_err(failed)?;
    announce(&request, &format!("issue {} to {}", leaf.organizations.join(", "), identity.certificate.fingerprint()))?;
    let cas: Vec<_> = [&config.machine.ca].into_iter().chain(&config.machine.accepted_cas).cloned().collect();
    let (ca, crt, key) =
        (cas.iter().map(Certificate::pem).collect::<String>(), identity.certificate.pem(), identity.key.talos_pem());
    let context = Context { cas, identity: Some(identity), ..Context::default() };
    let talosconfig = OsConfig { context: name.clone(), contexts: [(name, context)].into() }.to_yaml();
    let [ca, crt, key, talosconfig] = [ca, crt, key, talosconfig].map(String::into_bytes);
    Ok(GenerateClientConfiguration { metadata: None, ca, crt, key, talosconfig })
}

#[tonic::async_trait]
impl CertificateService for Node {
    async fn list_certificates(&self, _: Request<()>) -> Reply<ListCertificatesResponse> {
        let config = &active(&self.store)?.config;
        let info = |(name, certificate): (String, Certificate)| CertificateInfo {
            name,
            subject: certificate.subject(),
            fingerprint: certificate.fingerprint(),
            not_after: timestamp(certificate.not_after()),
            is_authority: certificate.is_authority(),
        };
        let message = Certificates {
            metadata: None,
            certificates: certificates::list(config).into_iter().map(info).collect(),
            api_pending: certificates::api_pending(config).into_iter().map(str::to_owned).collect(),
            kubernetes_pending: certificates::kubernetes_pending(&self.store, config),
        };
        Ok(Response::new(ListCertificatesResponse { messages: vec![message] }))
    }

    async fn revoke_certificate(&self, request: Request<RevokeCertificateRequest>) -> Reply<RevokeCertificateResponse> {
        let fingerprint =
            corten_pki::parse_fingerprint(&request.get_ref().fingerprint).map_err(Status::invalid_argument)?;
        let caller = announce(&request, &format!("revoke {fingerprint}"))?;
        if caller.name == fingerprint {
            return Err(Status::failed_precondition(
                "that is your own certificate; make another with `osctl config new`",
            ));
        }
        certificates::revoke(&self.store, [fingerprint.clone()]).await.map_err(failed)?;
        // The reply promises that apid refuses it.
        for _ in 0..500 {
            if served_api_identity().is_some_and(|served| served.revoked.contains(&fingerprint)) {
                return Ok(Response::new(RevokeCertificateResponse { messages: vec![RevokeCertificate::default()] }));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(Status::internal("it is recorded, but not yet in force; see `osctl get conditions`"))
    }

    async fn issue_kubeconfig(&self, request: Request<IssueKubeconfigRequest>) -> Reply<IssueKubeconfigResponse> {
        let (active, asked) = (active(&self.store)?, request.get_ref());
        let longest = control_plane(&active)?.admin_kubeconfig_lifetime;
        let mut user = User::admin(longest);
        if !asked.user.is_empty() || !asked.groups.is_empty() {
            let name = if asked.user.is_empty() { user.name } else { asked.user.clone() };
            user = User { name, groups: asked.groups.clone(), lifetime: USER_LIFETIME.min(longest) };
        }
        user.lifetime = lifetime(asked.lifetime)?.unwrap_or(user.lifetime);
        let is_name =
            |name: &String| (1..=MAX_NAME_CHARS).contains(&name.chars().count()) && !name.contains(char::is_control);
        let refusal = if user.lifetime > longest {
            format!("cluster.adminKubeconfig.certLifetime allows at most {} minutes", longest.as_secs() / 60)
        } else if user.groups.len() > 2 {
            "a certificate holds at most two groups; bind the further roles to the user".to_owned()
        } else if !user.groups.iter().chain([&user.name]).all(is_name) {
            format!("a user or group has 1 to {MAX_NAME_CHARS} characters, and no control character")
        } else {
            announce(&request, &format!("issue a kubeconfig to {:?} in {:?}", user.name, user.groups))?;
            let kubeconfig = user_kubeconfig(&active.config, &user).map_err(failed)?;
            let messages = vec![IssuedKubeconfig { metadata: None, kubeconfig }];
            return Ok(Response::new(IssueKubeconfigResponse { messages }));
        };
        Err(Status::invalid_argument(refusal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_roles_allow_the_same_methods() {
        let allowed = |names: &[String]| {
            let has = |role: &Role| names.iter().any(|name| name == role.name());
            corten_api::METHODS.iter().map(|method| method.roles.iter().any(has)).collect::<Vec<_>>()
        };
        for subset in 1..1 << Role::ALL.len() {
            let chosen = Role::ALL.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
            let names: Vec<_> = chosen.map(|(_, role)| role.name().to_owned()).collect();
            assert_eq!(allowed(&fewest_roles(&names).unwrap()), allowed(&names), "{names:?}");
        }
        assert!(fewest_roles(&[]).is_err() && fewest_roles(&["os:impersonator".to_owned()]).is_err());
    }
}
