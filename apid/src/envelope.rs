//! Splicing a node's name, or its failure, into replies of any schema.
//!
//! Protobuf reads two encodings, one after the other, as their merge. So a label is a suffix, which wins over
//! any that the node wrote itself, and the envelopes of several nodes join by concatenation.

use bytes::Bytes;
use corten_api::{Replies, common};
use prost::Message;
use tonic::Status;

/// Any message that has `metadata` as its first field.
#[derive(Message)]
struct Labelled {
    #[prost(message, optional, tag = "1")]
    metadata: Option<common::Metadata>,
}

/// Any reply of the layout [`Replies::Envelope`].
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", repeated, tag = "1")]
    messages: Vec<Vec<u8>>,
}

/// Marks a reply as coming from `node`. A failure becomes a reply that holds nothing else.
pub fn label(layout: Replies, node: &str, reply: Result<&[u8], &Status>) -> Bytes {
    let mut metadata = common::Metadata { hostname: node.to_owned(), ..Default::default() };
    let messages = match reply {
        Ok(message) if layout.streams() => vec![message.to_vec()],
        Ok(envelope) => match Envelope::decode(envelope) {
            Ok(envelope) => envelope.messages,
            Err(error) => return label(layout, node, Err(&Status::internal(error.to_string()))),
        },
        Err(status) => {
            // Clients take an empty error for success.
            metadata.error =
                if status.message().is_empty() { status.code().description() } else { status.message() }.into();
            metadata.status = Some(common::Status { code: status.code().into(), message: metadata.error.clone() });
            vec![Vec::new()]
        }
    };
    let suffix = Labelled { metadata: Some(metadata) }.encode_to_vec();
    let messages: Vec<_> = messages.iter().map(|message| [message, &suffix[..]].concat()).collect();
    if layout.streams() { messages.concat() } else { Envelope { messages }.encode_to_vec() }.into()
}

#[cfg(test)]
mod tests {
    use corten_api::common::{Data, Metadata};
    use corten_api::machine::{LogsContainer, LogsContainersResponse};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn from(node: &str) -> Option<Metadata> {
        Some(Metadata { hostname: node.into(), ..Default::default() })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_labelled_stream_item_differs_only_in_its_metadata(node in ".{0,200}", bytes in vec(any::<u8>(), 0..400)) {
            let item = Data { metadata: None, bytes };
            let labelled = label(Replies::Stream, &node, Ok(&item.encode_to_vec()));
            prop_assert_eq!(Data::decode(labelled).unwrap(), Data { metadata: from(&node), ..item });
        }

        #[test]
        fn joined_envelopes_hold_each_nodes_messages_or_its_failure(
            nodes in vec((".{0,40}", prop::result::maybe_ok(vec(vec(".{0,60}", 0..4), 0..3), ".{1,200}")), 0..5),
        ) {
            let (mut joined, mut expected) = (Vec::new(), Vec::new());
            for (node, outcome) in nodes {
                match outcome {
                    Ok(lists) => {
                        let messages: Vec<_> = lists.into_iter().map(|ids| LogsContainer { metadata: None, ids }).collect();
                        let reply = LogsContainersResponse { messages: messages.clone() }.encode_to_vec();
                        joined.extend(label(Replies::Envelope, &node, Ok(&reply)));
                        expected.extend(messages.into_iter().map(|message| LogsContainer { metadata: from(&node), ..message }));
                    }
                    Err(error) => {
                        joined.extend(label(Replies::Envelope, &node, Err(&Status::not_found(&error))));
                        let status = Some(common::Status { code: 5, message: error.clone() });
                        expected.push(LogsContainer { metadata: Some(Metadata { hostname: node, error, status }), ids: vec![] });
                    }
                }
            }
            prop_assert_eq!(LogsContainersResponse::decode(&joined[..]).unwrap().messages, expected);
        }

        #[test]
        fn any_bytes_give_a_readable_envelope(reply in vec(any::<u8>(), 0..40)) {
            prop_assert!(Envelope::decode(label(Replies::Envelope, "n", Ok(&reply))).is_ok());
        }
    }
}
