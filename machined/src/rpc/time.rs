//! The node's clock beside a server's.

use corten_api::time::time_service_server::TimeService;
use corten_api::time::{Time, TimeRequest, TimeResponse};
use corten_config::TimeSource;
use jiff::{SignedDuration, Timestamp};
use tonic::{Request, Response, Status};

use super::{Node, Reply, failed};
use crate::time::{self, Asker};

async fn compare(sources: &[TimeSource]) -> Reply<TimeResponse> {
    let own = || format!("the node's clock shows {:.0}", Timestamp::now());
    if sources.is_empty() {
        return Err(Status::failed_precondition(format!(
            "{}, and it has no time server; name one with --check",
            own()
        )));
    }
    let asked = Asker::default().first_of(sources).await;
    let (source, sample) =
        asked.map_err(|error| Status::unknown(format!("{}, and asking failed: {error:#}", own())))?;
    let local = Timestamp::now();
    let remote = local.checked_add(SignedDuration::from_nanos(sample.offset)).map_err(failed)?;
    let [localtime, remotetime] = [local, remote]
        .map(|time| Some(prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }));
    let time = Time { metadata: None, server: source.to_string(), localtime, remotetime };
    Ok(Response::new(TimeResponse { messages: vec![time] }))
}

#[tonic::async_trait]
impl TimeService for Node {
    async fn time(&self, _: Request<()>) -> Reply<TimeResponse> {
        compare(&time::sources(&self.store)).await
    }

    async fn time_check(&self, request: Request<TimeRequest>) -> Reply<TimeResponse> {
        compare(&[request.get_ref().server.parse().map_err(Status::invalid_argument)?]).await
    }
}
