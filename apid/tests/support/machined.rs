//! A machined that gives fixed answers and records what it is asked.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use corten_api::cluster::cluster_service_server::{ClusterService, ClusterServiceServer};
use corten_api::cluster::{HealthCheckProgress, HealthCheckRequest};
use corten_api::common::Data;
use corten_api::corten::image_service_server::{ImageService, ImageServiceServer};
use corten_api::corten::{Import, ImportRequest, ImportResponse, ImportedImage};
use corten_api::cosi::state_server::{State, StateServer};
use corten_api::machine::machine_service_server::{MachineService, MachineServiceServer};
use corten_api::machine::machine_status_event::{MachineStage, MachineStatus};
use corten_api::machine::*;
use corten_api::{Caller, EventPayload, RESOURCE_DEFINITIONS, STOP_ALL_SERVICES_TASK, VERSION_TAG_PREFIX, cosi};
use futures_util::stream::{self, BoxStream, StreamExt};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{UnboundedReceiverStream, UnixListenerStream};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};

pub const FLOOD_CHUNK_BYTES: usize = 32 << 10;
pub const KUBECONFIG: &str = "apiVersion: v1
kind: Config
clusters: [{name: demo, cluster: {server: 'https://127.0.0.1:6443'}}]
users: [{name: admin@demo, user: {client-certificate-data: Y3J0}}]
contexts: [{name: admin@demo, context: {cluster: demo, user: admin@demo}}]
current-context: admin@demo
";

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Default)]
pub struct Record {
    /// The headers of the last call to Version.
    pub headers: MetadataMap,
    pub applied: Vec<(Caller, ApplyConfigurationRequest)>,
    pub imported: Vec<u8>,
    pub bootstrapped: bool,
    /// How many chunks of the endless log `flood` have been taken.
    pub flood_chunks: usize,
    pub boots: u32,
    pub power_requests: u32,
    events: Vec<Event>,
    subscribers: Vec<mpsc::UnboundedSender<Event>>,
}

impl Record {
    pub fn emit(&mut self, payload: EventPayload, actor_id: &str) {
        // An xid is twenty characters, and ends in 0 or g.
        let id = format!("{:09}{:010}0", self.boots, self.events.len());
        let event = Event { data: Some(payload.to_any()), id, actor_id: actor_id.into(), metadata: None };
        self.subscribers.retain(|subscriber| subscriber.send(event.clone()).is_ok());
        self.events.push(event);
    }

    pub fn has_subscriber(&self) -> bool {
        self.subscribers.iter().any(|subscriber| !subscriber.is_closed())
    }

    pub fn boot(&mut self) {
        self.boots += 1;
        self.subscribers.clear();
        self.events.clear();
        self.report(MachineStage::Booting, false);
    }

    pub fn report(&mut self, stage: MachineStage, ready: bool) {
        let status = Some(MachineStatus { ready, unmet_conditions: vec![] });
        self.emit(EventPayload::MachineStatus(MachineStatusEvent { stage: stage.into(), status }), "");
    }

    fn go_down(&mut self) -> String {
        self.power_requests += 1;
        self.emit(EventPayload::Task(TaskEvent { task: STOP_ALL_SERVICES_TASK.into(), action: 0 }), "actor");
        "actor".into()
    }
}

#[derive(Clone)]
pub struct Mock {
    record: Arc<Mutex<Record>>,
    on_apply: Arc<dyn Fn() + Send + Sync>,
}

impl Mock {
    pub fn new(on_apply: Arc<dyn Fn() + Send + Sync>) -> Mock {
        let mut record = Record::default();
        record.boot();
        record.report(MachineStage::Running, true);
        Mock { record: Arc::new(record.into()), on_apply }
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub async fn serve(self, socket: PathBuf) {
        tonic::transport::Server::builder()
            .add_service(MachineServiceServer::new(self.clone()))
            .add_service(ClusterServiceServer::new(self.clone()))
            .add_service(ImageServiceServer::new(self.clone()))
            .add_service(StateServer::new(self))
            .serve_with_incoming(UnixListenerStream::new(tokio::net::UnixListener::bind(socket).unwrap()))
            .await
            .unwrap();
    }
}

/// A reply whose envelope holds one message.
macro_rules! envelope {
    ($reply:ident, $message:ident { $($field:ident: $value:expr),* }) => {
        Ok(Response::new($reply { messages: vec![$message { metadata: None, $($field: $value),* }] }))
    };
}

fn items<T: Send + 'static>(items: Vec<T>, stay_open: bool) -> Reply<Items<T>> {
    let rest = if stay_open { stream::pending().boxed() } else { stream::empty().boxed() };
    Ok(Response::new(stream::iter(items).map(Ok).chain(rest).boxed()))
}

fn data(bytes: impl Into<Vec<u8>>) -> Data {
    Data { metadata: None, bytes: bytes.into() }
}

#[tonic::async_trait]
impl MachineService for Mock {
    type DmesgStream = Items<Data>;
    type EtcdSnapshotStream = Items<Data>;
    type EventsStream = Items<Event>;
    type ImageListStream = Items<ImageListResponse>;
    type KubeconfigStream = Items<Data>;
    type LogsStream = Items<Data>;
    type ReadStream = Items<Data>;

    async fn version(&self, request: Request<()>) -> Reply<VersionResponse> {
        self.record().headers = request.metadata().clone();
        let version = VersionInfo { tag: format!("{VERSION_TAG_PREFIX}7.8.9"), ..Default::default() };
        envelope!(VersionResponse, Version { version: Some(version), platform: None, features: None })
    }

    async fn generate_client_configuration(
        &self,
        _: Request<GenerateClientConfigurationRequest>,
    ) -> Reply<GenerateClientConfigurationResponse> {
        Err(Status::unimplemented("not in the mock"))
    }

    async fn apply_configuration(
        &self,
        request: Request<ApplyConfigurationRequest>,
    ) -> Reply<ApplyConfigurationResponse> {
        self.record().applied.push((Caller::from_metadata(request.metadata())?, request.into_inner()));
        (self.on_apply)();
        let warnings = vec!["a warning".into()];
        envelope!(
            ApplyConfigurationResponse,
            ApplyConfiguration {
                warnings: warnings,
                mode: 2,
                mode_details: "Applied".into(),
                trial: String::new(),
                new_addresses: Vec::new()
            }
        )
    }

    async fn bootstrap(&self, _: Request<BootstrapRequest>) -> Reply<BootstrapResponse> {
        if std::mem::replace(&mut self.record().bootstrapped, true) {
            return Err(Status::already_exists("etcd already has data"));
        }
        envelope!(BootstrapResponse, Bootstrap {})
    }

    async fn etcd_alarm_disarm(&self, _: Request<()>) -> Reply<EtcdAlarmsResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_alarm_list(&self, _: Request<()>) -> Reply<EtcdAlarmsResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_defragment(&self, _: Request<()>) -> Reply<EtcdDoneResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_forfeit_leadership(
        &self,
        _: Request<EtcdForfeitLeadershipRequest>,
    ) -> Reply<EtcdForfeitLeadershipResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_leave_cluster(&self, _: Request<EtcdLeaveClusterRequest>) -> Reply<EtcdDoneResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_member_list(&self, _: Request<EtcdMemberListRequest>) -> Reply<EtcdMemberListResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_remove_member_by_id(&self, _: Request<EtcdRemoveMemberByIdRequest>) -> Reply<EtcdDoneResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_recover(&self, _: Request<tonic::Streaming<Data>>) -> Reply<EtcdRecoverResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_status(&self, _: Request<()>) -> Reply<EtcdStatusResponse> {
        Err(Status::unimplemented("the mock has no etcd"))
    }

    async fn etcd_snapshot(&self, _: Request<EtcdSnapshotRequest>) -> Reply<Items<Data>> {
        items(vec![data([0; 512]), data([0; 32])], false)
    }

    async fn dmesg(&self, request: Request<DmesgRequest>) -> Reply<Items<Data>> {
        items(vec![data("first record"), data("second record\n")], request.get_ref().follow)
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Items<Data>> {
        let mock = self.clone();
        let flood = stream::repeat_with(move || {
            mock.record().flood_chunks += 1;
            Ok(data([b'\n'; FLOOD_CHUNK_BYTES]))
        });
        match request.get_ref().id.as_str() {
            "etcd" => items(vec![data("one\ntw"), data("o \x1b[2J\n")], request.get_ref().follow),
            "flood" => Ok(Response::new(flood.boxed())),
            _ => Err(Status::not_found("there is no such log")),
        }
    }

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Items<Event>> {
        let (subscriber, new) = mpsc::unbounded_channel();
        let mut record = self.record();
        record.subscribers.push(subscriber);
        let past = if request.get_ref().tail_events < 0 { record.events.clone() } else { vec![] };
        let events =
            stream::iter([Event::default()]).chain(stream::iter(past)).chain(UnboundedReceiverStream::new(new));
        Ok(Response::new(events.map(Ok).boxed()))
    }

    async fn read(&self, _: Request<ReadRequest>) -> Reply<Items<Data>> {
        items(vec![data(format!("boot {}\n", self.record().boots))], false)
    }

    async fn reboot(&self, _: Request<RebootRequest>) -> Reply<RebootResponse> {
        envelope!(RebootResponse, Reboot { actor_id: self.record().go_down() })
    }

    async fn upgrade(&self, _: Request<UpgradeRequest>) -> Reply<UpgradeResponse> {
        Err(Status::failed_precondition("a mock has no slots"))
    }

    async fn rollback(&self, _: Request<RollbackRequest>) -> Reply<RollbackResponse> {
        Err(Status::failed_precondition("there is nothing to roll back to"))
    }

    async fn reset(&self, _: Request<ResetRequest>) -> Reply<ResetResponse> {
        envelope!(ResetResponse, Reset { actor_id: self.record().go_down() })
    }

    async fn shutdown(&self, _: Request<ShutdownRequest>) -> Reply<ShutdownResponse> {
        envelope!(ShutdownResponse, Shutdown { actor_id: self.record().go_down() })
    }

    async fn kubeconfig(&self, _: Request<()>) -> Reply<Items<Data>> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        let mut header = tar::Header::new_ustar();
        header.set_size(KUBECONFIG.len() as u64);
        header.set_mode(0o600);
        archive.append_data(&mut header, "kubeconfig", KUBECONFIG.as_bytes())?;
        items(archive.into_inner()?.finish()?.chunks(100).map(data).collect(), false)
    }

    async fn image_list(&self, _: Request<ImageListRequest>) -> Reply<Items<ImageListResponse>> {
        items(vec![ImageListResponse { name: "pause:1".into(), size: 2048, ..Default::default() }], false)
    }

    async fn image_pull(&self, request: Request<ImagePullRequest>) -> Reply<ImagePullResponse> {
        Err(Status::not_found(format!("no registry has {}", request.get_ref().reference)))
    }

    async fn service_list(&self, _: Request<()>) -> Reply<ServiceListResponse> {
        let event =
            ServiceEvent { msg: "started \x1b[2J".into(), state: "Running".into(), ts: Some(Default::default()) };
        let health = Some(ServiceHealth { healthy: true, ..Default::default() });
        let events = Some(ServiceEvents { events: vec![event] });
        let etcd = ServiceInfo { id: "etcd".into(), state: "Running".into(), events, health };
        envelope!(ServiceListResponse, ServiceList { services: vec![etcd] })
    }

    async fn service_start(&self, request: Request<ServiceStartRequest>) -> Reply<ServiceStartResponse> {
        envelope!(ServiceStartResponse, ServiceStart { resp: format!("started {}", request.get_ref().id) })
    }

    async fn service_stop(&self, request: Request<ServiceStopRequest>) -> Reply<ServiceStopResponse> {
        envelope!(ServiceStopResponse, ServiceStop { resp: format!("stopped {}", request.get_ref().id) })
    }

    async fn service_restart(&self, request: Request<ServiceRestartRequest>) -> Reply<ServiceRestartResponse> {
        envelope!(ServiceRestartResponse, ServiceRestart { resp: format!("restarted {}", request.get_ref().id) })
    }

    async fn hostname(&self, _: Request<()>) -> Reply<HostnameResponse> {
        envelope!(HostnameResponse, Hostname { hostname: "node-a".into() })
    }

    async fn logs_containers(&self, _: Request<()>) -> Reply<LogsContainersResponse> {
        envelope!(LogsContainersResponse, LogsContainer { ids: vec!["etcd".into()] })
    }

    async fn memory(&self, _: Request<()>) -> Reply<MemoryResponse> {
        envelope!(MemoryResponse, Memory { meminfo: Some(MemInfo::default()) })
    }
}

#[tonic::async_trait]
impl ClusterService for Mock {
    type HealthCheckStream = Items<HealthCheckProgress>;

    async fn health_check(&self, _: Request<HealthCheckRequest>) -> Reply<Items<HealthCheckProgress>> {
        let line = HealthCheckProgress { metadata: None, message: "waiting for etcd".into() };
        items(vec![line], !self.record().bootstrapped)
    }
}

#[tonic::async_trait]
impl ImageService for Mock {
    async fn import(&self, request: Request<Streaming<ImportRequest>>) -> Reply<ImportResponse> {
        let mut chunks = request.into_inner();
        while let Some(request) = chunks.message().await? {
            self.record().imported.extend(request.chunk);
        }
        let image = ImportedImage { name: "app:1".into(), digest: "sha256:00".into() };
        envelope!(ImportResponse, Import { images: vec![image] })
    }
}

const LINKS: &str = "LinkStatuses.net.talos.dev";

fn resource((namespace, kind): (&str, &str), id: &str, spec: cosi::Spec) -> Option<cosi::Resource> {
    let (namespace, r#type, version, phase) = (namespace.into(), kind.into(), "3".into(), "running".into());
    let metadata = cosi::Metadata { namespace, r#type, id: id.into(), version, phase, ..Default::default() };
    Some(cosi::Resource { metadata: Some(metadata), spec: Some(spec) })
}

fn link(id: &str) -> Option<cosi::Resource> {
    resource(("network", LINKS), id, cosi::Spec { proto_spec: vec![], yaml_spec: "mtu: 1500\n".into() })
}

#[tonic::async_trait]
impl State for Mock {
    type ListStream = Items<cosi::ListResponse>;
    type WatchStream = Items<cosi::WatchResponse>;

    async fn get(&self, request: Request<cosi::GetRequest>) -> Reply<cosi::GetResponse> {
        Ok(Response::new(cosi::GetResponse { resource: link(&request.get_ref().id) }))
    }

    async fn list(&self, request: Request<cosi::ListRequest>) -> Reply<Items<cosi::ListResponse>> {
        let column = cosi::resource_definition_spec::PrintColumn { name: "Mtu".into(), json_path: "{.mtu}".into() };
        let definition = cosi::ResourceDefinitionSpec {
            resource_type: LINKS.into(),
            display_type: "LinkStatus".into(),
            default_namespace: "network".into(),
            all_aliases: vec!["links".into()],
            print_columns: vec![column],
            ..Default::default()
        };
        let spec = cosi::Spec { proto_spec: definition.encode_to_vec(), yaml_spec: "{}".into() };
        let resource = match request.get_ref().r#type.as_str() {
            LINKS => link("eth0"),
            _ => resource(RESOURCE_DEFINITIONS, &LINKS.to_lowercase(), spec),
        };
        items(vec![cosi::ListResponse { resource }], false)
    }

    async fn watch(&self, _: Request<cosi::WatchRequest>) -> Reply<Items<cosi::WatchResponse>> {
        let kinds = [cosi::EventType::Created, cosi::EventType::Bootstrapped, cosi::EventType::Destroyed];
        let event =
            kinds.map(|kind| cosi::Event { resource: link("eth0"), event_type: kind.into(), ..Default::default() });
        items(vec![cosi::WatchResponse::default(), cosi::WatchResponse { event: event.into() }], true)
    }
}
