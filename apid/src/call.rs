//! One call: authorise it, send it to its targets, and gather the replies.

use std::sync::Arc;

use bytes::Bytes;
use corten_api::{Access, Caller, Method, Replies};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::body::Incoming;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::envelope;
use crate::grpc::{self, Body, Messages};
use crate::machined::Machined;
use crate::routing::{Destination, FORWARDED_HEADER, Route, take_route};
use crate::trust::{Peer, Trust};

/// A claim to a role, and an offer of compression, which would hide the replies from the splicing.
const DROPPED_HEADERS: [&str; 2] = ["talos-role", "grpc-accept-encoding"];

/// A request for several nodes is held whole, to be sent to each.
const MAX_COPIED_BYTES: usize = 4 << 20;

/// `port` is the one that this node was called on, and so the one that the others listen on.
pub async fn answer(request: Request<Incoming>, peer: Arc<Peer>, machined: Arc<Machined>, port: u16) -> Response<Body> {
    replies(request, peer, machined, port).await.map_or_else(Status::into_http, grpc::write_reply)
}

/// Makes the headers name this caller and no other.
pub fn name_caller(head: &mut Parts, caller: &Caller) -> Result<(), Status> {
    for header in DROPPED_HEADERS {
        head.headers.remove(header);
    }
    let mut metadata = MetadataMap::from_headers(std::mem::take(&mut head.headers));
    caller.write_metadata(&mut metadata)?;
    head.headers = metadata.into_headers();
    Ok(())
}

pub async fn read_whole(body: Body, limit: usize, too_large: impl Fn() -> String) -> Result<Full<Bytes>, Status> {
    match Limited::new(body, limit).collect().await {
        Ok(whole) => Ok(Full::new(whole.to_bytes())),
        Err(error) if error.is::<LengthLimitError>() => Err(Status::resource_exhausted(too_large())),
        Err(error) => Err(Status::from_error(error)),
    }
}

/// Whom the call is made for: the peer, or whoever a control plane says has called it.
fn acting_caller(head: &Parts, peer: &Peer, connected: &Caller) -> Result<Caller, Status> {
    if connected.is_anonymous() || !head.headers.contains_key(FORWARDED_HEADER) || !peer.is_forwarder() {
        return Ok(connected.clone());
    }
    match Caller::from_metadata(&MetadataMap::from_headers(head.headers.clone()))? {
        caller @ Caller { access: Access::Roles(_), .. } => Ok(caller),
        _ => Err(Status::unauthenticated("only the holder of a certificate can be forwarded")),
    }
}

async fn replies(
    request: Request<Incoming>,
    peer: Arc<Peer>,
    machined: Arc<Machined>,
    port: u16,
) -> Result<Messages, Status> {
    let (mut head, body) = request.into_parts();
    let (caller, trust) = (peer.caller()?, peer.trust.current());
    let acting = acting_caller(&head, &peer, &caller)?;
    let method = Method::authorize(head.uri.path(), &acting.access)?;
    let route = take_route(&mut head.headers, method.replies, &trust.local_names)?;
    name_caller(&mut head, &acting)?;

    // A caller must not start a call, hold its message back, and send that after losing access.
    let frames = body.into_data_stream().map(|data| data.map_err(|_| Status::cancelled("the client went away")));
    let frames = while_believed(frames.boxed(), peer.clone(), caller.clone()).map_ok(hyper::body::Frame::data);
    let (mut body, mut copy) = (Body::new(StreamBody::new(frames)), None);
    if matches!(&route, Route::Labelled(targets) if targets.len() > 1) {
        let too_large =
            || format!("a request for several nodes is at most {} MiB: name one at a time", MAX_COPIED_BYTES >> 20);
        copy = Some(read_whole(std::mem::take(&mut body), MAX_COPIED_BYTES, too_large).await?);
    }
    let mut start = |destination: Destination| {
        let body = copy.clone().map_or_else(|| std::mem::take(&mut body), Body::new);
        call(destination, Request::from_parts(head.clone(), body), machined.clone(), trust.clone(), port)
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
    mut request: Request<Body>,
    machined: Arc<Machined>,
    trust: Arc<Trust>,
    port: u16,
) -> Result<Messages, Status> {
    match (destination, &trust.forwarder) {
        (Destination::ThisNode, _) => machined.call(request).await,
        (Destination::Other(name), Some(forwarder)) => {
            request.headers_mut().insert(FORWARDED_HEADER, HeaderValue::from_static("apid"));
            forwarder.call(&name, port, request).await
        }
        (Destination::Other(name), None) => Err(Status::permission_denied(format!(
            "{name:?} is not this node, and only a control plane forwards calls: give one as the endpoint (-e)"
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
