//! Applying, confirming and fetching configs.

use std::time::Duration;

use corten_api::corten::config_service_server::ConfigService;
use corten_api::corten::{self as wire, ConfigText, ConfirmResponse, GetConfigResponse, ListRevisionsResponse};
use corten_api::machine::apply_configuration_request::{self, Mode};
use corten_api::machine::{ApplyConfiguration, ApplyConfigurationRequest};
use corten_api::{Access, Arrival, Caller};
use tonic::{Request, Response, Status};

use super::{Node, Reply, announce, failed};
use crate::lifecycle::{
    ApplyError, ApplyMode, ApplyRequest, ConfigTrial, ConfirmError, CurrentConfig, DEFAULT_TIMEOUT, History, Revision,
    Safeguard,
};
use crate::runtime::Store;

const LONGEST_TIMEOUT: Duration = Duration::from_hours(24);

/// Sees every call.
pub fn hear(store: &Store, request: &Request<()>) {
    let is_authenticated = |caller: Caller| matches!(caller.access, Access::Roles(_));
    if let Some(arrival) = Arrival::from_metadata(request.metadata())
        && Caller::from_metadata(request.metadata()).is_ok_and(is_authenticated)
    {
        ConfigTrial::hear(store, arrival);
    }
}

fn from_wire(request: Request<ApplyConfigurationRequest>, caller: &Caller) -> Result<ApplyRequest, Status> {
    let (metadata, _, request) = request.into_parts();
    let timeout = request.try_mode_timeout.map_or(Ok(Duration::ZERO), Duration::try_from);
    let timeout = timeout.ok().filter(|timeout| *timeout <= LONGEST_TIMEOUT);
    let timeout = timeout.ok_or_else(|| Status::invalid_argument("the timeout must be above zero and at most 24h"))?;
    Ok(ApplyRequest {
        mode: match Mode::try_from(request.mode).map_err(|_| Status::invalid_argument("there is no such mode"))? {
            Mode::Auto => ApplyMode::Auto,
            Mode::NoReboot => ApplyMode::NoReboot,
            Mode::Reboot => ApplyMode::Reboot,
            Mode::Staged => ApplyMode::Staged,
            Mode::Try => ApplyMode::Try,
        },
        safeguard: match request.safeguard() {
            apply_configuration_request::Safeguard::Evidence => Safeguard::Evidence,
            apply_configuration_request::Safeguard::Confirmation => Safeguard::Confirmation,
            apply_configuration_request::Safeguard::None => Safeguard::None,
        },
        text: request.data,
        dry_run: request.dry_run,
        is_anonymous: caller.is_anonymous(),
        keep_corten_documents: !corten_api::is_corten_client(&metadata),
        timeout: if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout },
        replaces: Some(request.replaces).filter(|digest| !digest.is_empty()),
        by: caller.to_string(),
        from: Arrival::from_metadata(&metadata).map(|arrival| arrival.from),
    })
}

pub async fn apply(node: &Node, request: Request<ApplyConfigurationRequest>) -> Result<ApplyConfiguration, Status> {
    let caller = announce(&request, "apply a config")?;
    let applied = node.applier.apply(from_wire(request, &caller)?).await.map_err(|error| match error {
        ApplyError::Invalid(_) => Status::invalid_argument(error.to_string()),
        ApplyError::Owned => Status::permission_denied(error.to_string()),
        ApplyError::Outdated => Status::aborted(error.to_string()),
        ApplyError::Refused(_) => Status::failed_precondition(error.to_string()),
        ApplyError::Failed(_) => Status::internal(error.to_string()),
    })?;
    let mode = match applied.mode {
        ApplyMode::Reboot => Mode::Reboot,
        ApplyMode::Staged => Mode::Staged,
        ApplyMode::Try => Mode::Try,
        ApplyMode::Auto | ApplyMode::NoReboot => Mode::NoReboot,
    };
    Ok(ApplyConfiguration {
        metadata: None,
        warnings: applied.warnings,
        mode: mode.into(),
        mode_details: applied.details,
        trial: applied.trial.unwrap_or_default(),
        new_addresses: applied.new_addresses.iter().map(ToString::to_string).collect(),
    })
}

#[tonic::async_trait]
impl ConfigService for Node {
    async fn get_config(&self, request: Request<wire::GetConfigRequest>) -> Reply<GetConfigResponse> {
        let message = match request.get_ref().revision {
            0 => {
                let current = CurrentConfig::read(&self.store).map_err(failed)?;
                let CurrentConfig { text, staged, digest } = current.ok_or_else(|| {
                    Status::failed_precondition("the node has no config in use; see `osctl get conditions`")
                })?;
                ConfigText { metadata: None, text, staged: staged.unwrap_or_default(), digest }
            }
            number => {
                let missing =
                    || Status::not_found(format!("there is no revision {number}; see `osctl config-history list`"));
                ConfigText { text: History::of_node().documents(number).ok_or_else(missing)?, ..ConfigText::default() }
            }
        };
        Ok(Response::new(GetConfigResponse { messages: vec![message] }))
    }

    async fn list_revisions(&self, _: Request<()>) -> Reply<ListRevisionsResponse> {
        let revisions = Revision::all(&self.store).into_iter().map(|revision| wire::Revision {
            number: revision.number,
            time: Some(prost_types::Timestamp { seconds: revision.time.as_second(), nanos: 0 }),
            by: revision.by.clone(),
            outcome: revision.outcome.to_string(),
            reason: revision.reason.clone(),
        });
        let message = wire::Revisions { metadata: None, revisions: revisions.collect() };
        Ok(Response::new(ListRevisionsResponse { messages: vec![message] }))
    }

    async fn confirm(&self, request: Request<wire::ConfirmRequest>) -> Reply<ConfirmResponse> {
        let arrival = Arrival::from_metadata(request.metadata());
        let arrival = arrival.ok_or_else(|| Status::internal("the call does not name its connection"))?;
        self.applier.confirm(&request.get_ref().trial, arrival).await.map_err(|error| match error {
            ConfirmError::TooEarly => Status::unavailable(error.to_string()),
            ConfirmError::Unknown => Status::not_found(error.to_string()),
            ConfirmError::Gone(..) => Status::failed_precondition(error.to_string()),
        })?;
        Ok(Response::new(ConfirmResponse { messages: vec![wire::Confirmed::default()] }))
    }
}
