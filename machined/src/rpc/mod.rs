//! The gRPC services, on a socket that only apid can reach. apid has checked the caller's role.
//!
//! Wire types stay in this folder.

mod backup;
mod certificates;
mod cluster_checks;
mod config;
mod etcd;
mod etcd_members;
mod event_sink;
mod events;
mod health;
mod images;
mod inventory;
mod join;
mod kubernetes;
mod machine;
mod reset;
mod resources;
mod services;
mod streams;
mod time;
mod upgrade;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::SystemTime;

use anyhow::Context;
use corten_api::Caller;
use corten_api::cluster::cluster_service_server::ClusterServiceServer;
use corten_api::corten::backup_service_server::BackupServiceServer;
use corten_api::corten::certificate_service_server::CertificateServiceServer;
use corten_api::corten::config_service_server::ConfigServiceServer;
use corten_api::corten::encryption_service_server::EncryptionServiceServer;
use corten_api::corten::etcd_service_server::EtcdServiceServer;
use corten_api::corten::image_service_server::ImageServiceServer;
use corten_api::corten::join_service_server::JoinServiceServer;
use corten_api::corten::kubernetes_service_server::KubernetesServiceServer;
use corten_api::corten::member_service_server::MemberServiceServer;
use corten_api::corten::policy_service_server::PolicyServiceServer;
use corten_api::corten::upgrade_service_server::UpgradeServiceServer;
use corten_api::cosi::state_server::StateServer;
use corten_api::machine::machine_service_server::MachineServiceServer;
use corten_api::storage::storage_service_server::StorageServiceServer;
use corten_api::time::time_service_server::TimeServiceServer;
use corten_node::{accounts, paths};
use futures_util::stream::BoxStream;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::lifecycle::{Applier, Power};
use crate::logs::Logs;
use crate::runtime::Store;
use crate::services::SupervisorHandle;
use crate::upgrade::Upgrader;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Node {
    store: Store,
    logs: Logs,
    supervisor: SupervisorHandle,
    power: Power,
    applier: Applier,
    upgrader: Upgrader,
    events: events::EventLog,
}

fn failed(error: impl Into<anyhow::Error>) -> Status {
    Status::unknown(format!("{:#}", error.into()))
}

/// Records who asked for a change.
fn announce<T>(request: &Request<T>, what: &str) -> Result<Caller, Status> {
    let caller = Caller::from_metadata(request.metadata())?;
    tracing::info!("{caller} asks to {what}");
    Ok(caller)
}

fn timestamp(time: SystemTime) -> Option<prost_types::Timestamp> {
    Some(time.into())
}

fn listen() -> std::io::Result<UnixListener> {
    // The socket gets its name only with its final owner and mode.
    let staged = format!("{}.new", paths::MACHINED_SOCKET);
    let _ = fs::remove_file(&staged);
    let listener = UnixListener::bind(&staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o660))?;
    chown(&staged, None, Some(accounts::APID.id))?;
    fs::rename(staged, paths::MACHINED_SOCKET)?;
    Ok(listener)
}

/// Call it after every controller is spawned, so that all resource types are known.
pub async fn serve(
    store: Store,
    logs: Logs,
    supervisor: SupervisorHandle,
    power: Power,
    applier: Applier,
) -> anyhow::Result<()> {
    resources::publish_definitions(&store);
    let (heard, events) = (store.clone(), events::EventLog::record(&store));
    let hear = move |request| {
        config::hear(&heard, &request);
        Ok(request)
    };
    tokio::spawn(event_sink::run(store.clone(), events.clone()));
    let upgrader = Upgrader::new(store.clone(), power.clone());
    let node = Node { store, logs, supervisor, power, applier, upgrader, events };
    let server = tonic::transport::Server::builder()
        .layer(tonic::service::InterceptorLayer::new(hear))
        .add_service(ConfigServiceServer::new(node.clone()))
        .add_service(MachineServiceServer::new(node.clone()))
        .add_service(EtcdServiceServer::new(node.clone()))
        .add_service(ClusterServiceServer::new(node.clone()))
        .add_service(BackupServiceServer::new(node.clone()))
        .add_service(EncryptionServiceServer::new(node.clone()))
        .add_service(PolicyServiceServer::new(node.clone()))
        .add_service(TimeServiceServer::new(node.clone()))
        .add_service(StorageServiceServer::new(node.clone()))
        .add_service(CertificateServiceServer::new(node.clone()))
        .add_service(ImageServiceServer::new(node.clone()))
        .add_service(UpgradeServiceServer::new(node.clone()))
        .add_service(KubernetesServiceServer::new(node.clone()))
        .add_service(JoinServiceServer::new(node.clone()))
        .add_service(MemberServiceServer::new(node.clone()))
        .add_service(StateServer::new(node));
    Ok(server.serve_with_incoming(UnixListenerStream::new(listen().context("listening for apid")?)).await?)
}
