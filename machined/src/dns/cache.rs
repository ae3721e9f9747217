//! Answers, kept for their TTL within a bound on memory. Time is an argument.

use std::collections::HashMap;
use std::time::Instant;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use super::question::Question;

const LONGEST_TTL: u32 = 3600;
/// A name that did not exist is often about to.
const LONGEST_NEGATIVE_TTL: u32 = 30;
/// Of each of the two generations.
const GENERATION_BYTES: usize = 1 << 20;
/// The key, and the table's spare room.
const ENTRY_OVERHEAD: usize = 400;

struct Entry {
    /// In wire form, which is several times smaller.
    answer: Box<[u8]>,
    stored: Instant,
    ttl: u32,
}

/// When the young generation is full the old one is dropped. A hit makes an entry young again.
#[derive(Default)]
pub struct Cache {
    young: HashMap<Question, Entry>,
    old: HashMap<Question, Entry>,
    young_bytes: usize,
}

fn records(message: &mut Message) -> impl Iterator<Item = &mut Record> {
    message.answers.iter_mut().chain(&mut message.authorities).chain(&mut message.additionals)
}

/// Lowers the TTLs to our limits, and tells how long the answer may be kept (RFC 2308 for negative ones).
fn limit_ttls(question: &Question, answer: &mut Message) -> Option<u32> {
    let wanted = question.query.query_type;
    let is_positive = match answer.metadata.response_code {
        ResponseCode::NoError => {
            answer.answers.iter().any(|it| it.record_type() == wanted || wanted == RecordType::ANY)
        }
        ResponseCode::NXDomain => false,
        _ => return None,
    };
    if !is_positive {
        let (ttl, minimum) = answer.authorities.iter_mut().find_map(|record| match &record.data {
            RData::SOA(zone) => Some((&mut record.ttl, zone.minimum)),
            _ => None,
        })?;
        *ttl = minimum.min(*ttl).min(LONGEST_NEGATIVE_TTL);
    }
    let limit = |record: &mut Record| {
        // RFC 2181 reads a TTL with the top bit set as zero.
        record.ttl = if record.ttl >> 31 == 0 { record.ttl.min(LONGEST_TTL) } else { 0 };
        record.ttl
    };
    records(answer).map(limit).min().filter(|ttl| *ttl > 0)
}

impl Cache {
    pub fn store(&mut self, question: &Question, answer: &mut Message, now: Instant) {
        if let (Some(ttl), Ok(bytes)) = (limit_ttls(question, answer), answer.to_vec()) {
            self.insert(question.clone(), Entry { answer: bytes.into(), stored: now, ttl });
        }
    }

    fn insert(&mut self, question: Question, entry: Entry) {
        let bytes = entry.answer.len() + question.query.name.len() + ENTRY_OVERHEAD;
        if self.young_bytes + bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young_bytes += bytes;
        self.old.remove(&question);
        self.young.insert(question, entry);
    }

    /// With the TTLs that are left.
    pub fn answer(&mut self, question: &Question, now: Instant) -> Option<Message> {
        if let Some((question, entry)) = self.old.remove_entry(question) {
            self.insert(question, entry);
        }
        let entry = self.young.get(question)?;
        let age = u32::try_from((now - entry.stored).as_secs()).ok().filter(|age| *age < entry.ttl)?;
        let mut answer = Message::from_vec(&entry.answer).ok()?;
        records(&mut answer).for_each(|record| record.ttl = record.ttl.saturating_sub(age));
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hickory_proto::op::OpCode;
    use hickory_proto::rr::Name;
    use hickory_proto::rr::rdata::SOA;

    use super::*;
    use crate::dns::tests::{address_answer, question};

    #[test]
    fn an_answer_ages_and_then_ends() {
        let (mut cache, start) = (Cache::default(), Instant::now());
        let mut ttl_after = |mut answer: Message, seconds| {
            cache = Cache::default();
            cache.store(&question("a.test."), &mut answer, start);
            let mut answer = cache.answer(&question("A.Test."), start + Duration::from_secs(seconds))?;
            records(&mut answer).next().map(|record| record.ttl)
        };
        assert_eq!(ttl_after(address_answer(60), 59), Some(1));
        assert_eq!(ttl_after(address_answer(60), 60), None);
        assert_eq!(ttl_after(address_answer(86400), 0), Some(3600));
        assert_eq!([0, u32::MAX].map(|ttl| ttl_after(address_answer(ttl), 0)), [None, None]);

        let negative = |code, minimum: Option<u32>| {
            let zone = |minimum| RData::SOA(SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, minimum));
            let mut answer = Message::error_msg(0, OpCode::Query, code);
            answer.add_authorities(minimum.map(|minimum| Record::from_rdata(Name::root(), 900, zone(minimum))));
            answer
        };
        assert_eq!(ttl_after(negative(ResponseCode::NXDomain, Some(20)), 5), Some(15));
        assert_eq!(ttl_after(negative(ResponseCode::NoError, Some(600)), 0), Some(30));
        assert_eq!(ttl_after(negative(ResponseCode::NXDomain, None), 0), None);
        assert_eq!(ttl_after(negative(ResponseCode::ServFail, Some(20)), 0), None);
    }

    #[test]
    fn a_flood_of_names_is_bounded_and_spares_the_name_in_use() {
        let (mut cache, now, used) = (Cache::default(), Instant::now(), question("used.test."));
        cache.store(&used, &mut address_answer(60), now);
        for number in 0..12_000 {
            cache.store(&question(&format!("n{number}.test.")), &mut address_answer(60), now);
            assert!(number % 1000 != 0 || cache.answer(&used, now).is_some());
        }
        assert!(cache.young.len() + cache.old.len() <= 2 * GENERATION_BYTES / ENTRY_OVERHEAD);
        assert!(cache.answer(&question("n0.test."), now).is_none());
    }
}
