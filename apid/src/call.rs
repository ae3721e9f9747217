//! One call: authorise it, send it to its targets, and gather the replies.

use std::sync::Arc;

use bytes::Bytes;
use corten_api::{Caller, Method, Replies};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::envelope;
use crate::grpc::{self, Body, Messages};
use crate::machined::Machined;
use crate::routing::{Destination, Route, take_route};
use crate::trust::Peer;

/// A claim to a role, and an offer of compression, which would hide the replies from the splicing.
const DROPPED_HEADERS: [&str; 2] = ["talos-role", "grpc-accept-encoding"];

pub async fn answer(request: Request<Incoming>, peer: Arc<Peer>, machined: Arc<Machined>) -> Response<Body> {
    replies(request, peer, machined).await.map_or_else(Status::into_http, grpc::write_reply)
}

async fn replies(request: Request<Incoming>, peer: Arc<Peer>, machined: Arc<Machined>) -> Result<Messages, Status> {
    let (mut head, body) = request.into_parts();
    let caller = peer.caller()?;
    let method = Method::authorize(head.uri.path(), &caller.access)?;
    let route = take_route(&mut head.headers, method.replies, &peer.trust.current().local_names)?;
    for header in DROPPED_HEADERS {
        head.headers.remove(header);
    }
    let mut metadata = MetadataMap::from_headers(head.headers);
    caller.write_metadata(&mut metadata)?;
    head.headers = metadata.into_headers();

    // A caller must not start a call, hold its message back, and send that after losing access.
    let frames = body.into_data_stream().map(|data| data.map_err(|_| Status::cancelled("the client went away")));
    let frames = while_believed(frames.boxed(), peer.clone(), caller.clone()).map_ok(hyper::body::Frame::data);
    let mut request = Some(Request::from_parts(head, Body::new(StreamBody::new(frames))));
    let mut start = |destination: Destination| {
        let request = request.take_if(|_| destination == Destination::ThisNode);
        call(destination, request, machined.clone())
    };

    let messages = match route {
        Route::Plain(destination) => start(destination).await?,
        Route::Labelled(targets) => {
            let labelled = targets.into_iter().map(|(destination, names)| {
                labelled(stream::once(start(destination)).try_flatten().boxed(), method.replies, names)
            });
            let labelled: Vec<_> = labelled.collect();
            if method.replies.streams() {
                stream::select_all(labelled).map(Ok).boxed()
            } else {
                let envelopes = futures_util::future::join_all(labelled.into_iter().map(StreamExt::collect::<Vec<_>>));
                stream::iter([Ok(envelopes.await.concat().concat().into())]).boxed()
            }
        }
    };
    // A single reply is owed even to a caller whose own call took their access away.
    Ok(if method.replies.streams() { while_believed(messages, peer, caller) } else { messages })
}

/// The one place that knows how to reach a node.
async fn call(
    destination: Destination,
    request: Option<Request<Body>>,
    machined: Arc<Machined>,
) -> Result<Messages, Status> {
    match destination {
        Destination::ThisNode => {
            machined.call(request.ok_or_else(|| Status::internal("the node was called twice"))?).await
        }
        Destination::Other(name) => Err(Status::failed_precondition(format!(
            "{name:?} is not this node, and forwarding to other nodes is not in this release: \
             give it as the endpoint too (-e)"
        ))),
    }
}

fn labelled(messages: Messages, layout: Replies, names: Vec<String>) -> BoxStream<'static, Bytes> {
    let copies = move |reply: Result<Bytes, Status>| {
        stream::iter(names.clone()).map(move |name| envelope::label(layout, &name, reply.as_deref()))
    };
    messages.flat_map(copies).boxed()
}

/// Ends the stream with an error once the peer is no longer `caller`, whether or not anything flows.
fn while_believed(stream: Messages, peer: Arc<Peer>, caller: Caller) -> Messages {
    let guarded = stream::try_unfold((stream, peer, caller), async |(mut stream, peer, caller)| {
        let next = tokio::select! {
            next = stream.try_next() => next?,
            status = peer.dismissed(&caller) => return Err(status),
        };
        let Some(bytes) = next else { return Ok(None) };
        peer.check_still(&caller)?;
        Ok(Some((bytes, (stream, peer, caller))))
    });
    guarded.boxed()
}
