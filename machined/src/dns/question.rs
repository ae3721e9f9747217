//! A client's query, and the replies to it.

use hickory_proto::op::{DEFAULT_MAX_PAYLOAD_LEN, Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Record, RecordType};

/// All that an answer depends on. Names compare without regard to case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    pub query: Query,
    wants_dnssec: bool,
    checking_disabled: bool,
}

fn edns(wants_dnssec: bool) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(DEFAULT_MAX_PAYLOAD_LEN).set_dnssec_ok(wants_dnssec);
    edns
}

impl Question {
    /// With a random id, and nothing else of the client's.
    pub fn for_upstream(&self) -> Message {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.metadata.checking_disabled = self.checking_disabled;
        message.add_query(self.query.clone()).set_edns(edns(self.wants_dnssec));
        message
    }
}

pub struct Request {
    message: Message,
    /// Of a reply, in bytes.
    limit: u16,
}

impl Request {
    /// `None` for what gets no reply: a malformed packet, or one that is itself a reply.
    pub fn parse(packet: &[u8], over_tcp: bool) -> Option<Self> {
        let message = Message::from_vec(packet).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
        let limit = if over_tcp { u16::MAX } else { message.max_payload().min(DEFAULT_MAX_PAYLOAD_LEN) };
        Some(Self { message, limit })
    }

    fn wants_dnssec(&self) -> bool {
        self.message.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok)
    }

    pub fn question(&self) -> Result<Question, ResponseCode> {
        let checking_disabled = self.message.metadata.checking_disabled;
        match &self.message.queries[..] {
            _ if self.message.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
            _ if self.message.version() != 0 => Err(ResponseCode::BADVERS),
            [query] if matches!(query.query_type, RecordType::AXFR | RecordType::IXFR) => Err(ResponseCode::Refused),
            [query] => Ok(Question { query: query.clone(), wants_dnssec: self.wants_dnssec(), checking_disabled }),
            _ => Err(ResponseCode::FormErr),
        }
    }

    pub fn reply_with(&self, code: ResponseCode, records: Vec<Record>) -> Option<Vec<u8>> {
        let mut message = Message::error_msg(0, OpCode::Query, code);
        message.answers = records;
        self.reply(message)
    }

    /// Readdresses an answer to this client.
    pub fn reply(&self, mut answer: Message) -> Option<Vec<u8>> {
        let (asked, header) = (&self.message.metadata, &mut answer.metadata);
        (header.id, header.op_code, header.authoritative) = (asked.id, asked.op_code, false);
        (header.recursion_desired, header.recursion_available) = (asked.recursion_desired, true);
        header.authentic_data &= asked.authentic_data || self.wants_dnssec();
        answer.queries = self.message.queries.iter().take(1).cloned().collect();
        answer.edns = self.message.edns.as_ref().map(|_| edns(self.wants_dnssec()));
        answer.signature = None;
        let whole = answer.to_vec().ok()?;
        if whole.len() <= self.limit.into() { Some(whole) } else { answer.truncate().to_vec().ok() }
    }
}
