//! gRPC's framing: between an HTTP/2 response and the encoded messages that it carries.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use corten_api::MAX_MESSAGE_BYTES;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use tonic::{Code, Status};

pub use tonic::body::Body;

/// The replies to one call. An error is the last item.
pub type Messages = BoxStream<'static, Result<Bytes, Status>>;

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;

/// Waiting clients try again on this code.
pub fn broken_off() -> Status {
    Status::unavailable("the node or its machined stopped before it had finished the call")
}

/// Reads only as fast as the messages are taken, so a slow client slows the sender and fills no buffer.
pub fn read_reply(response: Response<Incoming>) -> Result<Messages, Status> {
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() == Code::Ok => return Ok(stream::empty().boxed()),
        Some(status) => return Err(status),
        None => {}
    }
    let messages = stream::try_unfold((response.into_body(), BytesMut::new()), async |(mut body, mut buffer)| {
        loop {
            if let Some(message) = take_message(&mut buffer)? {
                return Ok(Some((message, (body, buffer))));
            }
            match body.frame().await.and_then(Result::ok).ok_or_else(broken_off)?.into_data() {
                Ok(data) => buffer.extend_from_slice(&data),
                Err(frame) => {
                    let status = frame.trailers_ref().and_then(Status::from_header_map).ok_or_else(broken_off)?;
                    return if status.code() == Code::Ok { Ok(None) } else { Err(status) };
                }
            }
        }
    });
    Ok(messages.boxed())
}

pub fn write_reply(messages: Messages) -> Response<Body> {
    let frames = stream::unfold(Some(messages), async |messages| {
        let mut messages = messages?;
        let status = match messages.next().await.map(|message| frame(&message?)) {
            Some(Ok(data)) => return Some((Ok(Frame::data(data)), Some(messages))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response
}

fn too_large() -> Status {
    Status::resource_exhausted(format!("the reply is larger than {} MiB", MAX_MESSAGE_BYTES >> 20))
}

fn frame(message: &[u8]) -> Result<Bytes, Status> {
    let mut data = BytesMut::with_capacity(PREFIX_BYTES + message.len());
    data.put_u8(0);
    data.put_u32(message.len().try_into().map_err(|_| too_large())?);
    data.put_slice(message);
    Ok(data.freeze())
}

/// machined is never offered compression, so the flag is not read.
fn take_message(buffer: &mut BytesMut) -> Result<Option<Bytes>, Status> {
    let Some(mut length) = buffer.get(1..PREFIX_BYTES) else { return Ok(None) };
    let length = length.get_u32() as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(too_large());
    }
    let is_whole = buffer.len() >= PREFIX_BYTES + length;
    Ok(is_whole.then(|| buffer.split_to(PREFIX_BYTES + length).freeze().slice(PREFIX_BYTES..)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn messages_come_back_whole_wherever_the_bytes_are_cut(sent in vec(vec(any::<u8>(), 0..300), 0..6), cut in 1..40usize) {
            let bytes: Vec<u8> = sent.iter().flat_map(|message| frame(message).unwrap()).collect();
            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for chunk in bytes.chunks(cut) {
                buffer.extend_from_slice(chunk);
                received.extend(std::iter::from_fn(|| take_message(&mut buffer).unwrap()));
            }
            prop_assert_eq!(received, sent);
            prop_assert!(buffer.is_empty());
        }
    }

    #[test]
    fn an_oversized_message_is_refused_at_its_prefix() {
        let mut buffer = BytesMut::from(&[0, 2, 0, 0, 1][..]);
        assert_eq!(take_message(&mut buffer).unwrap_err().code(), Code::ResourceExhausted);
    }
}
