//! `JoinService`, which apid serves to anyone on the port for joining, and `MemberService`.

use std::time::Duration;

use corten_api::Caller;
use corten_api::corten::join_service_server::JoinService;
use corten_api::corten::member_service_server::MemberService;
use corten_api::corten::*;
use corten_config::MachineType;
use corten_pki::{Certificate, Secret};
use tonic::{Request, Response, Status};

use super::{Node, Reply, announce};
use crate::cluster::{self, Application, Claim, Member, Refused, tokens};
use crate::lifecycle::{ApiTrust, ApplyError, ApplyMode, ApplyRequest, DEFAULT_TIMEOUT, Safeguard};

/// More than a worker has. Each costs a signature check.
const MAX_HELD_CERTIFICATES: usize = 8;

fn status(error: anyhow::Error) -> Status {
    let is_final = error.is::<Refused>() || error.is::<ApplyError>();
    if is_final { Status::failed_precondition(format!("{error:#}")) } else { Status::unavailable(format!("{error:#}")) }
}

fn encode(members: impl IntoIterator<Item = Member>) -> Vec<String> {
    members.into_iter().map(|member| serde_json::json!(member).to_string()).collect()
}

/// For the clients that read members as protobuf.
pub fn member_spec(member: &Member) -> MemberSpec {
    let address = |address: &std::net::IpAddr| member_spec::Address {
        ip: match address {
            std::net::IpAddr::V4(address) => address.octets().into(),
            std::net::IpAddr::V6(address) => address.octets().into(),
        },
    };
    let role = if member.is_control_plane() {
        member_spec::MachineType::ControlPlane
    } else {
        member_spec::MachineType::Worker
    };
    MemberSpec {
        node_id: member.node_id.clone(),
        addresses: member.addresses.iter().map(address).collect(),
        hostname: member.hostname.clone(),
        machine_type: role.into(),
        operating_system: member.operating_system.clone(),
        control_plane: member.api_server_port.map(|port| member_spec::ControlPlane { api_server_port: port.into() }),
    }
}

#[tonic::async_trait]
impl JoinService for Node {
    async fn sync(&self, request: Request<SyncRequest>) -> Reply<SyncResponse> {
        let (caller, request) = (Caller::from_metadata(request.metadata())?, request.into_inner());
        let addresses = request.addresses.iter().filter_map(|address| address.parse().ok());
        let claim = Claim {
            key: caller.name,
            source: caller.peer.ip().to_canonical(),
            hostname: request.hostname,
            addresses: addresses.map(|address: std::net::IpAddr| address.to_canonical()).collect(),
            aliases: request.aliases.iter().filter_map(|alias| alias.parse().ok()).collect(),
            operating_system: request.operating_system,
        };
        let held =
            request.certificates.iter().take(MAX_HELD_CERTIFICATES).filter_map(|pem| Certificate::from_pem(pem).ok());
        let (token, kubernetes_cas) = (Secret::new(request.token), request.kubernetes_cas);
        let application = Application { claim, token, kubernetes_cas, held: held.collect() };
        let cluster::Grant { members, api, kubernetes, waiting_for } =
            cluster::admit(&self.store, application).await.map_err(status)?;
        let issued = |(certificate, key): (Certificate, Option<corten_pki::PrivateKey>)| IssuedCertificate {
            certificate: certificate.pem(),
            key: key.map(|key| key.pem()).unwrap_or_default(),
        };
        Ok(Response::new(SyncResponse {
            members: encode(members.into_values()),
            api: api.map(issued),
            kubernetes: kubernetes.into_iter().map(issued).collect(),
            waiting_for,
            revoked: crate::certificates::revoked().into_iter().collect(),
        }))
    }

    async fn list_members(&self, request: Request<ListMembersRequest>) -> Reply<ListMembersResponse> {
        let members = cluster::list_members(&self.store, &Secret::new(request.into_inner().token)).map_err(status)?;
        Ok(Response::new(ListMembersResponse { members: encode(members.into_values()) }))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        cluster::release(&self.store, &Caller::from_metadata(request.metadata())?.name).await.map_err(status)?;
        Ok(Response::new(LeaveResponse {}))
    }

    async fn redeem(&self, request: Request<RedeemRequest>) -> Reply<RedeemResponse> {
        let caller = Caller::from_metadata(request.metadata())?;
        let RedeemRequest { id, secret, rehearsal } = request.into_inner();
        let user = tokens::Use { key: caller.name, address: caller.peer.ip() };
        let config = tokens::redeem(&self.store, &id, &Secret::new(secret), user, rehearsal).await.map_err(status)?;
        Ok(Response::new(RedeemResponse { config }))
    }
}

fn describe(id: String, token: tokens::Token) -> Token {
    Token {
        id,
        role: token.role.as_str().to_owned(),
        state: format!("{:?}", token.state(jiff::Timestamp::now())).to_lowercase(),
        expires: token.expires.to_string(),
        uses: token.uses,
        used_by: token.used_by.iter().map(|user| user.address.to_string()).collect(),
        created_by: token.created_by,
        text: String::new(),
    }
}

fn listing(tokens: Vec<Token>) -> Reply<TokensResponse> {
    Ok(Response::new(TokensResponse { messages: vec![Tokens { metadata: None, tokens }] }))
}

#[tonic::async_trait]
impl MemberService for Node {
    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<TokensResponse> {
        let &CreateTokenRequest { control_plane, lifetime_seconds, uses } = request.get_ref();
        let role = if control_plane { MachineType::ControlPlane } else { MachineType::Worker };
        let caller = announce(&request, &format!("create a {} token", role.as_str()))?;
        let (lifetime, uses) =
            ((lifetime_seconds > 0).then(|| Duration::from_secs(lifetime_seconds)), (uses > 0).then_some(uses));
        let (id, token, text) = tokens::create(&self.store, role, lifetime, uses, caller.name).await.map_err(status)?;
        listing(vec![Token { text: text.expose().to_owned(), ..describe(id, token) }])
    }

    async fn list_tokens(&self, _: Request<ListTokensRequest>) -> Reply<TokensResponse> {
        let mut all = Vec::from_iter(tokens::list(&self.store).await.map_err(status)?);
        all.sort_by_key(|(_, token)| token.expires);
        listing(all.into_iter().map(|(id, token)| describe(id, token)).collect())
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<TokensResponse> {
        let id = &request.get_ref().id;
        let token = tokens::revoke(&self.store, id).await.map_err(status)?;
        // Only now is it known to be an id, and no secret.
        announce(&request, &format!("revoke the token {id}"))?;
        listing(vec![describe(id.clone(), token)])
    }

    async fn remove_member(&self, request: Request<RemoveMemberRequest>) -> Reply<RemoveMemberResponse> {
        announce(&request, &format!("remove the member {:?}", request.get_ref().name))?;
        cluster::forget(&self.store, &request.get_ref().name).await.map_err(status)?;
        Ok(Response::new(RemoveMemberResponse { messages: vec![RemovedMember::default()] }))
    }

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let caller = &announce(&request, "join a cluster")?;
        if self.store.get::<ApiTrust>(ApiTrust::ID).is_some() {
            return Err(Status::failed_precondition(
                "the node has a config; `osctl reset` returns it to maintenance mode",
            ));
        }
        let apply = |text: String, dry_run| async move {
            let (text, mode) = (text.into_bytes(), ApplyMode::Auto);
            let request = ApplyRequest {
                text,
                mode,
                dry_run,
                is_anonymous: true,
                keep_corten_documents: false,
                safeguard: Safeguard::None,
                timeout: DEFAULT_TIMEOUT,
                replaces: None,
                by: format!("{caller}, with a join token"),
                from: None,
            };
            Ok(self.applier.apply(request).await?)
        };
        let JoinRequest { token, patches, dry_run } = request.into_inner();
        let applied = cluster::join(&token, &patches, dry_run, apply).await.map_err(status)?;
        let joined = Joined { metadata: None, warnings: applied.warnings, details: applied.details };
        Ok(Response::new(JoinResponse { messages: vec![joined] }))
    }
}
