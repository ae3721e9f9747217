//! Replies that are a stream of bytes.

use std::io;

use corten_api::common::{ContainerDriver, Data};
use corten_api::machine::{DmesgRequest, LogsRequest};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::io::AsyncReadExt;
use tonic::Status;

use super::{Node, Replies, failed, services};
use crate::logs::KernelLog;
use crate::services::ServiceStatus;

const FILE_CHUNK_BYTES: usize = 128 * 1024;

fn data(chunks: impl futures_util::Stream<Item = io::Result<Vec<u8>>> + Send + 'static) -> Replies<Data> {
    chunks.map_ok(|bytes| Data { metadata: None, bytes }).map_err(failed).boxed()
}

pub async fn log(node: &Node, request: LogsRequest) -> Result<Replies<Data>, Status> {
    if request.driver() == ContainerDriver::Cri {
        return Err(Status::unimplemented(
            "this release serves the logs of services only; for a pod use `kubectl logs`",
        ));
    }
    // A service that has yet to start has an empty log, which can be followed.
    if node.store.get::<ServiceStatus>(&request.id).is_some() {
        node.logs.pipe(&request.id).map_err(failed)?;
    }
    let mut reader =
        node.logs.reader(&request.id).ok_or_else(|| services::unknown("log", &request.id, node.logs.names()))?;
    if let Ok(lines) = usize::try_from(request.tail_lines) {
        reader.skip_to_last(lines).await.map_err(failed)?;
    }
    if request.follow {
        reader.follow();
    }
    Ok(data(stream::try_unfold(reader, async |mut reader| Ok(reader.next().await?.map(|lines| (lines, reader))))))
}

pub fn kernel_log(request: DmesgRequest) -> Result<Replies<Data>, Status> {
    if corten_node::in_sandbox() {
        return Err(Status::failed_precondition("a sandbox node has no kernel of its own; run `dmesg` on its host"));
    }
    let log = KernelLog::open(request.follow, request.tail).map_err(failed)?;
    Ok(data(stream::try_unfold(log, async |mut log| Ok(log.next().await?.map(|line| (line.into_bytes(), log))))))
}

pub async fn file(path: &str) -> Result<Replies<Data>, Status> {
    let not_readable =
        |error: io::Error| Status::new(Status::from(io::Error::from(error.kind())).code(), format!("{path}: {error}"));
    // Opening a FIFO or a device can block for ever, or do something.
    if !tokio::fs::metadata(path).await.map_err(not_readable)?.is_file() {
        return Err(Status::invalid_argument(format!("{path} is not a regular file")));
    }
    Ok(data(stream::try_unfold(tokio::fs::File::open(path).await.map_err(not_readable)?, async |mut file| {
        let mut chunk = Vec::with_capacity(FILE_CHUNK_BYTES);
        Ok((file.read_buf(&mut chunk).await? > 0).then_some((chunk, file)))
    })))
}

/// A tar.gz of one private file.
pub fn archive(name: &str, content: &[u8]) -> io::Result<Replies<Data>> {
    let mut header = tar::Header::new_ustar();
    header.set_size(content.len() as u64);
    header.set_mode(0o600);
    let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    builder.append_data(&mut header, name, content)?;
    Ok(data(stream::iter([builder.into_inner()?.finish()])))
}
