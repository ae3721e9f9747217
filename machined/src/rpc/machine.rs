//! `MachineService`: each method turns wire types into a call to the domain that does the work.

use std::time::Duration;

use corten_api::common::Data;
use corten_api::machine::machine_service_server::MachineService;
use corten_api::machine::*;
use corten_node::init_request::PowerAction;
use tonic::{Request, Response, Status};

use super::etcd_members::{self, refused};
use super::{Node, Replies, Reply, announce, failed, images, inventory, services, streams};
use crate::backup::Recovery;
use crate::etcd::{self, BootstrapError};
use crate::facts::{ControlPlaneFacts, NoFacts};
use crate::machine_config::MachineConfig;
use crate::services::Order;

/// A bootstrap that follows the config at once waits this long for the disk and the network.
const BOOTSTRAP_PATIENCE: Duration = Duration::from_secs(60);

impl Node {
    fn go_down<T>(&self, request: &Request<T>, action: PowerAction, forced: bool) -> Result<String, Status> {
        announce(request, if action == PowerAction::Reboot { "reboot" } else { "shut down" })?;
        match self.power.begin(action, forced) {
            operation if operation.action == action => Ok(operation.id),
            _ if action == PowerAction::Reboot => Err(Status::failed_precondition("the node is already shutting down")),
            _ => Err(Status::failed_precondition("the node is already rebooting")),
        }
    }

    async fn order<T>(&self, request: &Request<T>, service: &str, order: Order) -> Result<String, Status> {
        announce(request, &format!("{} {service:?}", format!("{order:?}").to_lowercase()))?;
        services::order(self, service, order).await
    }

    pub(super) async fn facts_for_bootstrap(&self) -> Result<ControlPlaneFacts, Status> {
        let deadline = tokio::time::Instant::now() + BOOTSTRAP_PATIENCE;
        loop {
            match ControlPlaneFacts::gather(&self.store) {
                Ok(node) => return Ok(node),
                Err(NoFacts::Off) => {
                    return Err(Status::failed_precondition("this node runs no Kubernetes control plane"));
                }
                Err(NoFacts::Waiting(reason)) if tokio::time::Instant::now() >= deadline => {
                    return Err(Status::failed_precondition(format!(
                        "the node is waiting for {reason}; see `osctl get conditions`"
                    )));
                }
                Err(NoFacts::Waiting(_)) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }
}

#[tonic::async_trait]
impl MachineService for Node {
    async fn apply_configuration(
        &self,
        request: Request<ApplyConfigurationRequest>,
    ) -> Reply<ApplyConfigurationResponse> {
        let message = super::config::apply(self, request).await?;
        Ok(Response::new(ApplyConfigurationResponse { messages: vec![message] }))
    }

    async fn bootstrap(&self, request: Request<BootstrapRequest>) -> Reply<BootstrapResponse> {
        announce(&request, "bootstrap the cluster")?;
        if request.get_ref().recover_etcd {
            self.recover(Recovery::FromUpload { skip_hash_check: request.get_ref().recover_skip_hash_check }).await?;
            return Ok(Response::new(BootstrapResponse { messages: vec![Bootstrap::default()] }));
        }
        match etcd::bootstrap(&self.store, &self.facts_for_bootstrap().await?).await {
            Ok(()) => Ok(Response::new(BootstrapResponse { messages: vec![Bootstrap::default()] })),
            Err(error @ BootstrapError::AlreadyDone) => Err(Status::already_exists(error.to_string())),
            Err(BootstrapError::Other(error)) => Err(failed(error)),
        }
    }

    async fn etcd_member_list(&self, _: Request<EtcdMemberListRequest>) -> Reply<EtcdMemberListResponse> {
        let messages = vec![etcd_members::list(&self.store).await.map_err(refused)?];
        Ok(Response::new(EtcdMemberListResponse { messages }))
    }

    async fn etcd_status(&self, _: Request<()>) -> Reply<EtcdStatusResponse> {
        let messages = vec![etcd_members::status(&self.store).await.map_err(refused)?];
        Ok(Response::new(EtcdStatusResponse { messages }))
    }

    async fn etcd_leave_cluster(&self, request: Request<EtcdLeaveClusterRequest>) -> Reply<EtcdDoneResponse> {
        announce(&request, "leave etcd")?;
        etcd_members::change(&self.store, |store| async move { etcd::leave(&store).await }).await
    }

    async fn etcd_remove_member_by_id(&self, request: Request<EtcdRemoveMemberByIdRequest>) -> Reply<EtcdDoneResponse> {
        let id = request.get_ref().member_id;
        announce(&request, &format!("remove the member {id:016x} from etcd"))?;
        etcd_members::change(&self.store, |store| async move { etcd::remove_member(&store, id).await }).await
    }

    async fn etcd_forfeit_leadership(
        &self,
        request: Request<EtcdForfeitLeadershipRequest>,
    ) -> Reply<EtcdForfeitLeadershipResponse> {
        announce(&request, "give up the lead of etcd")?;
        let member = etcd::forfeit_leadership(&self.store).await.map_err(refused)?.unwrap_or_default();
        Ok(Response::new(EtcdForfeitLeadershipResponse {
            messages: vec![EtcdForfeitLeadership { metadata: None, member }],
        }))
    }

    async fn etcd_defragment(&self, request: Request<()>) -> Reply<EtcdDoneResponse> {
        announce(&request, "defragment etcd")?;
        etcd_members::change(&self.store, |store| async move { etcd_members::defragment(&store).await }).await
    }

    async fn etcd_alarm_list(&self, _: Request<()>) -> Reply<EtcdAlarmsResponse> {
        etcd_members::alarms(&self.store, false).await.map(Response::new).map_err(refused)
    }

    async fn etcd_alarm_disarm(&self, request: Request<()>) -> Reply<EtcdAlarmsResponse> {
        announce(&request, "clear etcd's alarms")?;
        etcd_members::alarms(&self.store, true).await.map(Response::new).map_err(refused)
    }

    async fn etcd_recover(&self, request: Request<tonic::Streaming<Data>>) -> Reply<EtcdRecoverResponse> {
        self.receive_snapshot(request).await
    }

    type EtcdSnapshotStream = Replies<Data>;

    async fn etcd_snapshot(&self, request: Request<EtcdSnapshotRequest>) -> Reply<Replies<Data>> {
        announce(&request, "get a snapshot of etcd")?;
        super::etcd::snapshot(&self.store).await.map(Response::new)
    }

    type KubeconfigStream = Replies<Data>;

    async fn kubeconfig(&self, request: Request<()>) -> Reply<Replies<Data>> {
        announce(&request, "get an admin kubeconfig")?;
        let active =
            MachineConfig::active(&self.store).ok_or_else(|| Status::failed_precondition("the node has no config"))?;
        let kubeconfig = crate::kubernetes::admin_kubeconfig(&active.config).map_err(failed)?;
        streams::archive("kubeconfig", kubeconfig.as_bytes()).map(Response::new).map_err(failed)
    }

    async fn reboot(&self, request: Request<RebootRequest>) -> Reply<RebootResponse> {
        let actor_id =
            self.go_down(&request, PowerAction::Reboot, request.get_ref().mode() == reboot_request::Mode::Force)?;
        Ok(Response::new(RebootResponse { messages: vec![Reboot { metadata: None, actor_id }] }))
    }

    async fn upgrade(&self, request: Request<UpgradeRequest>) -> Reply<UpgradeResponse> {
        announce(&request, "upgrade")?;
        let message = super::upgrade::from_registry(self, request.into_inner()).await?;
        Ok(Response::new(UpgradeResponse { messages: vec![message] }))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<RollbackResponse> {
        announce(&request, "roll back")?;
        self.upgrader.roll_back().await.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        Ok(Response::new(RollbackResponse { messages: vec![Rollback::default()] }))
    }

    async fn reset(&self, request: Request<ResetRequest>) -> Reply<ResetResponse> {
        announce(&request, "reset the node")?;
        let actor_id = super::reset::begin(self, request.into_inner()).await?;
        Ok(Response::new(ResetResponse { messages: vec![Reset { metadata: None, actor_id }] }))
    }

    /// To Talos, `force` means to skip the drain. There is none, and pods still stop gracefully.
    async fn shutdown(&self, request: Request<ShutdownRequest>) -> Reply<ShutdownResponse> {
        let actor_id = self.go_down(&request, PowerAction::PowerOff, false)?;
        Ok(Response::new(ShutdownResponse { messages: vec![Shutdown { metadata: None, actor_id }] }))
    }

    type EventsStream = Replies<Event>;

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Replies<Event>> {
        Ok(Response::new(self.events.subscribe(request.into_inner())))
    }

    async fn service_list(&self, _: Request<()>) -> Reply<ServiceListResponse> {
        Ok(Response::new(ServiceListResponse { messages: vec![services::list(&self.store)] }))
    }

    async fn service_start(&self, request: Request<ServiceStartRequest>) -> Reply<ServiceStartResponse> {
        let resp = self.order(&request, &request.get_ref().id, Order::Start).await?;
        Ok(Response::new(ServiceStartResponse { messages: vec![ServiceStart { metadata: None, resp }] }))
    }

    async fn service_stop(&self, request: Request<ServiceStopRequest>) -> Reply<ServiceStopResponse> {
        let resp = self.order(&request, &request.get_ref().id, Order::Stop).await?;
        Ok(Response::new(ServiceStopResponse { messages: vec![ServiceStop { metadata: None, resp }] }))
    }

    async fn service_restart(&self, request: Request<ServiceRestartRequest>) -> Reply<ServiceRestartResponse> {
        let resp = self.order(&request, &request.get_ref().id, Order::Restart).await?;
        Ok(Response::new(ServiceRestartResponse { messages: vec![ServiceRestart { metadata: None, resp }] }))
    }

    type LogsStream = Replies<Data>;

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Replies<Data>> {
        streams::log(self, request.into_inner()).await.map(Response::new)
    }

    async fn logs_containers(&self, _: Request<()>) -> Reply<LogsContainersResponse> {
        let ids = self.logs.names();
        Ok(Response::new(LogsContainersResponse { messages: vec![LogsContainer { metadata: None, ids }] }))
    }

    type DmesgStream = Replies<Data>;

    async fn dmesg(&self, request: Request<DmesgRequest>) -> Reply<Replies<Data>> {
        streams::kernel_log(request.into_inner()).map(Response::new)
    }

    type ReadStream = Replies<Data>;

    async fn read(&self, request: Request<ReadRequest>) -> Reply<Replies<Data>> {
        announce(&request, &format!("read {:?}", request.get_ref().path))?;
        streams::file(&request.get_ref().path).await.map(Response::new)
    }

    type ImageListStream = Replies<ImageListResponse>;

    async fn image_list(&self, request: Request<ImageListRequest>) -> Reply<Replies<ImageListResponse>> {
        images::list(&self.store, request.get_ref().namespace()).await.map(Response::new)
    }

    async fn image_pull(&self, request: Request<ImagePullRequest>) -> Reply<ImagePullResponse> {
        let reference = &request.get_ref().reference;
        announce(&request, &format!("pull {reference:?}"))?;
        images::containerd(&self.store).await?.pull(reference).await.map_err(failed)?;
        Ok(Response::new(ImagePullResponse { messages: vec![ImagePull::default()] }))
    }

    async fn version(&self, _: Request<()>) -> Reply<VersionResponse> {
        Ok(Response::new(VersionResponse { messages: vec![inventory::version()] }))
    }

    async fn generate_client_configuration(
        &self,
        request: Request<GenerateClientConfigurationRequest>,
    ) -> Reply<GenerateClientConfigurationResponse> {
        let messages = vec![super::certificates::client_configuration(&self.store, request)?];
        Ok(Response::new(GenerateClientConfigurationResponse { messages }))
    }

    async fn hostname(&self, _: Request<()>) -> Reply<HostnameResponse> {
        let hostname = sysinfo::System::host_name().unwrap_or_default();
        Ok(Response::new(HostnameResponse { messages: vec![Hostname { metadata: None, hostname }] }))
    }

    async fn memory(&self, _: Request<()>) -> Reply<MemoryResponse> {
        let meminfo = Some(inventory::memory().map_err(failed)?);
        Ok(Response::new(MemoryResponse { messages: vec![Memory { metadata: None, meminfo }] }))
    }
}
