//! Publishes the node's events to the gRPC server of an `EventSinkConfig`.
//!
//! The event log is the only buffer, so a slow server misses the oldest events and holds up nothing.

use std::time::Duration;

use corten_api::machine::{Event, EventsRequest};
use futures_util::StreamExt;
use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::events::EventLog;
use crate::machine_config::MachineConfig;
use crate::runtime::{Condition, ConditionState, Store, backoff};
use crate::task::OwnedTask;

const CONDITION: &str = "event-sink";
const PUBLISH: &str = "/events.EventSinkService/Publish";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, prost::Message)]
struct EventRequest {
    #[prost(message, optional, tag = "1")]
    data: Option<prost_types::Any>,
    #[prost(string, tag = "2")]
    id: String,
}

pub async fn run(store: Store, events: EventLog) {
    let (mut address, mut _publisher) = (None, None);
    loop {
        let wanted = |store: &Store| MachineConfig::active(store).and_then(|it| it.config.logging.event_sink.clone());
        address = store.wait_for::<MachineConfig, _>(|store| Some(wanted(store)).filter(|new| *new != address)).await;
        store.remove::<Condition>(CONDITION);
        let endpoint = address.as_ref().and_then(|address| Endpoint::from_shared(format!("http://{address}")).ok());
        // Its first message is empty.
        let all = || events.subscribe(EventsRequest { tail_events: -1, ..Default::default() }).skip(1).boxed();
        _publisher = endpoint.map(|endpoint| OwnedTask::spawn(publish(store.clone(), endpoint, all())));
    }
}

async fn publish(store: Store, endpoint: Endpoint, mut events: super::Replies<Event>) {
    let mut client = Grpc::new(endpoint.connect_timeout(PATIENCE).timeout(PATIENCE).connect_lazy());
    while let Some(Ok(Event { data, id, .. })) = events.next().await {
        let request = EventRequest { data, id };
        for failures in 1.. {
            let call = async {
                client.ready().await?;
                let (request, path) = (tonic::Request::new(request.clone()), PathAndQuery::from_static(PUBLISH));
                anyhow::Ok(client.unary(request, path, ProstCodec::<_, ()>::default()).await?)
            };
            let Err(error) = call.await else { break };
            let reason = format!("the event sink ({:.200})", error.root_cause().to_string());
            store.put(CONDITION, Condition { state: ConditionState::Waiting, reason });
            tokio::time::sleep(backoff(failures, fastrand::f64())).await;
        }
        store.put(CONDITION, Condition { state: ConditionState::Ready, reason: String::new() });
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use prost::Message;

    use super::*;

    #[tokio::test]
    async fn an_event_is_offered_again_until_the_server_takes_it() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap())).unwrap();
        let (seen, mut calls) = tokio::sync::mpsc::unbounded_channel();
        let count = std::sync::Arc::new(std::sync::atomic::AtomicU32::new(0));
        let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let (seen, is_first) = (seen.clone(), count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 0);
            async move {
                assert_eq!(request.uri().path(), PUBLISH);
                let body = request.into_body().collect().await?.to_bytes();
                seen.send(EventRequest::decode(&body[5..])?.id)?;
                let status =
                    http::HeaderMap::from_iter([("grpc-status".parse()?, (if is_first { 14 } else { 0 }).into())]);
                let body = Full::new(&[0_u8; 5][..]).with_trailers(async { Some(Ok(status)) });
                anyhow::Ok(http::Response::new(body))
            }
        });
        let _server = OwnedTask::spawn(async move {
            let stream = TokioIo::new(listener.accept().await.unwrap().0);
            let _ =
                hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await;
        });
        let events = ["a", "b"].map(|id| Ok(Event { id: id.to_owned(), ..Default::default() }));
        publish(Store::default(), endpoint, futures_util::stream::iter(events).boxed()).await;
        assert_eq!(std::iter::from_fn(|| calls.try_recv().ok()).collect::<Vec<_>>(), ["a", "a", "b"]);
    }
}
