//! The policy, backups, recovery and the rotation of the encryption key.

use std::io::Read;

use corten_api::Caller;
use corten_api::common::Data;
use corten_api::corten::backup_service_server::BackupService;
use corten_api::corten::encryption_service_server::EncryptionService;
use corten_api::corten::policy_service_server::PolicyService;
use corten_api::corten::*;
use corten_api::machine::{EtcdRecover, EtcdRecoverResponse};
use corten_config::policy::ClusterPolicy;
use futures_util::{StreamExt, TryStreamExt};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Node, Replies, Reply, announce, failed};
use crate::backup::{self, Catalog, Recovery};
use crate::{encryption, policy};

const CHUNK_BYTES: u64 = 64 << 10;

fn policy_reply(text: String, is_copy: bool) -> Reply<PolicyResponse> {
    Ok(Response::new(PolicyResponse { messages: vec![Policy { metadata: None, text, is_copy }] }))
}

#[tonic::async_trait]
impl PolicyService for Node {
    async fn apply_policy(&self, request: Request<ApplyPolicyRequest>) -> Reply<PolicyResponse> {
        announce(&request, "apply a policy")?;
        let ApplyPolicyRequest { text, for_recovery } = request.into_inner();
        policy::parse(&text).map_err(|error| Status::invalid_argument(error.to_string()))?;
        policy::apply(&self.store, &text, for_recovery).await.map_err(failed)?;
        policy_reply(text, for_recovery)
    }

    async fn get_policy(&self, request: Request<()>) -> Reply<PolicyResponse> {
        let is_admin = Caller::from_metadata(request.metadata())?.is_admin();
        let policy::PolicyText { text, is_copy } = policy::read(&self.store).await.map_err(failed)?;
        policy_reply(if is_admin { text } else { ClusterPolicy::without_credentials(&text).map_err(failed)? }, is_copy)
    }
}

fn backups_reply(backups: Vec<backup::Backup>, s3_error: Option<anyhow::Error>) -> Reply<BackupsResponse> {
    let on_wire = |backup: backup::Backup| Backup {
        name: backup.name.to_string(),
        taken: Some(prost_types::Timestamp { seconds: backup.name.0, nanos: 0 }),
        bytes: backup.bytes,
        location: backup.location,
    };
    let s3_error = s3_error.map(|error| format!("{error:#}")).unwrap_or_default();
    let message = Backups { metadata: None, backups: backups.into_iter().map(on_wire).collect(), s3_error };
    Ok(Response::new(BackupsResponse { messages: vec![message] }))
}

impl Node {
    async fn find_backup(&self, name: &str) -> Result<backup::Backup, Status> {
        let catalog = Catalog::read(&self.store).await.map_err(failed)?;
        catalog.find(name).map_err(|error| Status::not_found(format!("{error:#}")))
    }

    pub(super) async fn receive_snapshot(&self, request: Request<Streaming<Data>>) -> Reply<EtcdRecoverResponse> {
        announce(&request, "upload a snapshot to recover from")?;
        self.facts_for_bootstrap().await?;
        let chunks = request.into_inner().map_ok(|data| data.bytes).map_err(anyhow::Error::from);
        backup::keep_upload(chunks).await.map_err(failed)?;
        Ok(Response::new(EtcdRecoverResponse { messages: vec![EtcdRecover::default()] }))
    }

    pub(super) async fn recover(&self, recovery: Recovery) -> Result<(), Status> {
        let (node, facts) = (self.clone(), self.facts_for_bootstrap().await?);
        // A caller that hangs up must not leave it half done.
        let work = tokio::spawn(async move { recovery.run(&node.store, &facts).await });
        work.await
            .map_err(failed)?
            .map_err(|error| Status::failed_precondition(format!("{:#}", anyhow::Error::from(error))))
    }
}

#[tonic::async_trait]
impl BackupService for Node {
    async fn list_backups(&self, _: Request<()>) -> Reply<BackupsResponse> {
        let catalog = Catalog::read(&self.store).await.map_err(failed)?;
        backups_reply(catalog.backups, catalog.s3_error)
    }

    async fn take_backup(&self, request: Request<()>) -> Reply<BackupsResponse> {
        announce(&request, "back up etcd")?;
        backups_reply(backup::take_now(&self.store).await.map_err(failed)?, None)
    }

    type GetBackupStream = Replies<Data>;

    async fn get_backup(&self, request: Request<BackupRequest>) -> Reply<Replies<Data>> {
        announce(&request, "get a backup of etcd")?;
        let backup = self.find_backup(&request.get_ref().name).await?;
        let (sender, chunks) = tokio::sync::mpsc::channel(2);
        tokio::task::spawn_blocking(move || {
            let send = || {
                let mut source = backup.open()?;
                loop {
                    let mut bytes = Vec::new();
                    let is_over = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut bytes)? == 0;
                    if is_over || sender.blocking_send(Ok(Data { metadata: None, bytes })).is_err() {
                        return anyhow::Ok(());
                    }
                }
            };
            if let Err(error) = send() {
                let _ = sender.blocking_send(Err(failed(error.context(format!("reading {}", backup.location)))));
            }
        });
        Ok(Response::new(ReceiverStream::new(chunks).boxed()))
    }

    async fn recover_from_backup(&self, request: Request<BackupRequest>) -> Reply<BackupsResponse> {
        announce(&request, "recover the cluster from a backup")?;
        self.facts_for_bootstrap().await?;
        let backup = self.find_backup(&request.get_ref().name).await?;
        self.recover(Recovery::FromBackup(backup.clone())).await?;
        backups_reply(vec![backup], None)
    }
}

impl Node {
    async fn key_rotation(&self, is_new: bool) -> Reply<KeyRotationResponse> {
        let (key, progress) = encryption::progress(&self.store).await.map_err(failed)?.unwrap_or_default();
        Ok(Response::new(KeyRotationResponse { messages: vec![KeyRotation { metadata: None, key, progress, is_new }] }))
    }
}

#[tonic::async_trait]
impl EncryptionService for Node {
    async fn begin_key_rotation(&self, request: Request<()>) -> Reply<KeyRotationResponse> {
        announce(&request, "rotate the encryption key")?;
        self.key_rotation(encryption::begin(&self.store).await.map_err(failed)?).await
    }

    async fn get_key_rotation(&self, _: Request<()>) -> Reply<KeyRotationResponse> {
        self.key_rotation(false).await
    }
}
