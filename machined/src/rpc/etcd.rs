//! Snapshots of etcd.

use corten_api::common::Data;
use corten_api::corten::etcd_service_server::EtcdService;
use corten_api::corten::{SaveSnapshotRequest, SaveSnapshotResponse, SavedSnapshot};
use corten_api::machine::EtcdDoneResponse;
use futures_util::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};

use super::{Node, Replies, Reply, announce, failed};
use crate::etcd;
use crate::runtime::Store;

pub async fn snapshot(store: &Store) -> Result<Replies<Data>, Status> {
    let chunks = etcd::snapshot(store).await.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
    Ok(chunks.map_ok(|bytes| Data { metadata: None, bytes }).map_err(failed).boxed())
}

#[tonic::async_trait]
impl EtcdService for Node {
    async fn rejoin(&self, request: Request<()>) -> Reply<EtcdDoneResponse> {
        announce(&request, "join etcd again")?;
        super::etcd_members::change(&self.store, |store| async move { etcd::rejoin(&store).await }).await
    }

    async fn save_snapshot(&self, request: Request<SaveSnapshotRequest>) -> Reply<SaveSnapshotResponse> {
        announce(&request, "save a snapshot of etcd on the node")?;
        let path = etcd::snapshot_to_disk(&self.store, &request.get_ref().label).await.map_err(failed)?;
        let saved = SavedSnapshot { metadata: None, path: path.display().to_string() };
        Ok(Response::new(SaveSnapshotResponse { messages: vec![saved] }))
    }
}
