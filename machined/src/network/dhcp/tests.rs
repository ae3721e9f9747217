use std::net::Ipv4Addr;
use std::time::Duration;

use corten_config::{ClientId, Mac};
use dhcproto::v4::{DhcpOption, Message, MessageType, Opcode, OptionCode};
use dhcproto::{Decodable, Encodable};
use proptest::prelude::*;

use super::client::Client;
use super::frame;
use super::message::{Lease, Question, Reply, Request};
use crate::network::session::Identity;
use crate::network::tests::seeded;

const MAC: Mac = [2, 0, 0, 0, 0, 1];
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 5);
const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const RENEW: Question = Question::Renew { address: ADDRESS, server: SERVER };
const REBIND: Question = Question::Rebind { address: ADDRESS };
const RECHECK: Question = Question::Recheck { address: ADDRESS };

/// Grants 10.0.0.5/24 for 1000 seconds. `extra` is raw options, which override these.
fn reply(kind: MessageType, xid: u32, extra: &[(u8, &[u8])]) -> Vec<u8> {
    let none = Ipv4Addr::UNSPECIFIED;
    let mut message = Message::new_with_id(xid, none, ADDRESS, none, none, &MAC);
    let options = message.set_opcode(Opcode::BootReply).opts_mut();
    options.insert(DhcpOption::MessageType(kind));
    options.insert(DhcpOption::ServerIdentifier(SERVER));
    options.insert(DhcpOption::SubnetMask(Ipv4Addr::new(255, 255, 255, 0)));
    options.insert(DhcpOption::AddressLeaseTime(1000));
    let mut bytes = message.to_vec().unwrap();
    // A pad takes the place of the end mark.
    *bytes.last_mut().unwrap() = 0;
    for (code, data) in extra {
        bytes.extend([&[*code, u8::try_from(data.len()).unwrap()], *data].concat());
    }
    bytes
}

fn decode(bytes: &[u8]) -> Option<Lease> {
    match Reply::decode(bytes, MAC, 1, Duration::ZERO)? {
        Reply::Ack(lease) => Some(lease),
        _ => None,
    }
}

fn lease(extra: &[(u8, &[u8])]) -> Option<Lease> {
    decode(&reply(MessageType::Ack, 1, extra))
}

/// A client and a fake clock.
struct Bench {
    client: Client,
    now: Duration,
}

impl Bench {
    fn new(lease: Option<Lease>) -> Self {
        let mut client = Client::new(MAC, lease, fastrand::Rng::with_seed(1));
        client.set_carrier(true, Duration::ZERO);
        Self { client, now: Duration::ZERO }
    }

    fn bound() -> Self {
        let mut bench = Self::new(None);
        assert_eq!(bench.answer(MessageType::Offer), Question::Discover);
        assert_eq!(bench.answer(MessageType::Ack), Question::Select { address: ADDRESS, server: SERVER });
        bench
    }

    /// Moves the clock to the next request.
    fn next(&mut self) -> Request {
        loop {
            self.now = self.now.max(self.client.deadline().unwrap());
            if let Some(request) = self.client.poll(self.now) {
                return request;
            }
            assert!(self.client.deadline().unwrap() > self.now, "the client spins");
        }
    }

    fn answer(&mut self, kind: MessageType) -> Question {
        let request = self.next();
        self.client.receive(&reply(kind, request.xid, &[]), self.now);
        request.question
    }

    /// Leaves every other question unanswered. Gives the second at which this one is first asked.
    fn silence_until(&mut self, question: Question) -> u64 {
        while self.next().question != question {}
        self.now.as_secs()
    }
}

#[test]
fn retries_start_quickly_level_off_and_still_take_a_slow_offer() {
    let mut bench = Bench::new(None);
    let first = bench.next();
    let times: Vec<_> = (0..40).map(|_| (bench.next(), bench.now).1).collect();
    assert!(times[1] < Duration::from_secs(1));
    assert!(times[10..].windows(2).all(|pair| (12..=20).contains(&(pair[1] - pair[0]).as_secs())));
    bench.client.receive(&reply(MessageType::Offer, first.xid, &[]), bench.now);
    assert_eq!(bench.next().question, Question::Select { address: ADDRESS, server: SERVER });
    bench.silence_until(Question::Discover);
}

#[test]
fn an_unanswered_lease_is_renewed_then_rebound_then_dropped() {
    let mut bench = Bench::bound();
    assert!(!bench.client.awaits_reply());
    assert_eq!(bench.silence_until(RENEW), 500);
    assert_eq!(bench.silence_until(REBIND), 875);
    assert!(bench.client.lease().is_some());
    assert_eq!(bench.silence_until(Question::Discover), 1000);
    assert_eq!(bench.client.lease(), None);
}

#[test]
fn only_the_granting_server_can_extend_or_end_a_renewal() {
    let mut bench = Bench::bound();
    assert_eq!(bench.answer(MessageType::Ack), RENEW);
    let xid = bench.next().xid;
    for kind in [MessageType::Nak, MessageType::Ack] {
        bench.client.receive(&reply(kind, xid, &[(54, &[10, 0, 0, 9])]), bench.now);
        bench.client.receive(&reply(kind, xid ^ 1, &[]), bench.now);
        assert_eq!(bench.client.lease().unwrap().expires_at, 1500);
    }
    assert_eq!(bench.answer(MessageType::Nak), RENEW);
    assert_eq!((bench.next().question, bench.client.lease()), (Question::Discover, None));
}

#[test]
fn a_server_that_offers_and_refuses_causes_no_storm() {
    let mut bench = Bench::new(None);
    for _ in 0..20 {
        bench.answer(MessageType::Offer);
        bench.answer(MessageType::Nak);
    }
    assert!(bench.now > Duration::from_secs(120));
}

#[test]
fn a_lease_is_rechecked_when_the_carrier_returns_and_kept_if_nobody_objects() {
    let mut bench = Bench::bound();
    bench.client.set_carrier(false, bench.now);
    assert_eq!(bench.client.deadline(), Some(Duration::from_secs(1000)));
    bench.client.set_carrier(true, bench.now);
    assert_eq!(bench.next().question, RECHECK);
    assert_eq!(bench.silence_until(RENEW), 500);

    let mut moved = Bench::new(lease(&[]));
    assert_eq!(moved.answer(MessageType::Nak), RECHECK);
    assert_eq!(moved.client.lease(), None);
}

#[test]
fn each_request_has_the_fields_that_the_rfc_gives_it() {
    let fields = |question| {
        let bytes = Request { question, xid: 1, seconds: 0 }
            .encode(&Identity { mac: MAC, client_id: ClientId::Mac, hostname: None })
            .unwrap();
        let message = Message::from_bytes(&bytes).unwrap();
        let has = |code| message.opts().get(code).is_some();
        (message.ciaddr() == ADDRESS, has(OptionCode::RequestedIpAddress), has(OptionCode::ServerIdentifier))
    };
    assert_eq!(fields(Question::Discover), (false, false, false));
    assert_eq!(fields(Question::Select { address: ADDRESS, server: SERVER }), (false, true, true));
    assert_eq!(fields(RECHECK), (false, true, false));
    assert_eq!(fields(RENEW), (true, false, false));
    assert_eq!(fields(REBIND), (true, false, false));
}

#[test]
fn bad_options_are_dropped_and_the_good_ones_after_them_kept() {
    let text: [(u8, &[u8]); 3] = [(12, b"a\n1.2.3.4 b"), (15, b"x\nnameserver"), (119, b"\x03a\nb\0\x03lab\0\xc0\x0a")];
    let numbers: [(u8, &[u8]); 4] = [(81, b""), (26, &[0, 68]), (3, &[1, 2, 3]), (6, &[127, 0, 0, 1, 10, 0, 0, 53])];
    let lease = lease(&[&text[..], &numbers].concat()).unwrap();
    assert_eq!((lease.hostname, lease.mtu, lease.routes), (None, None, vec![]));
    assert_eq!(Vec::from_iter(lease.search_domains.iter().map(ToString::to_string)), ["lab"]);
    assert_eq!(lease.dns_servers, [Ipv4Addr::new(10, 0, 0, 53)]);
}

#[test]
fn a_lease_with_an_impossible_mask_time_or_server_is_refused() {
    for option in [(1, &[255, 0, 255, 0][..]), (1, &[0; 4]), (51, &[0; 4]), (54, &[255; 4])] {
        assert_eq!(lease(&[option]), None, "{option:?}");
    }
}

#[test]
fn options_continue_in_the_file_field() {
    let mut bytes = reply(MessageType::Ack, 1, &[(52, &[1]), (15, b"Lab")]);
    bytes[108..115].copy_from_slice(b"\x0c\x05Node\0");
    assert_eq!(decode(&bytes).unwrap().hostname.unwrap().to_string(), "node.lab");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_reply_gives_a_sound_lease_or_none(
        options in prop::collection::vec(
            (prop::sample::select(vec![1, 3, 6, 12, 15, 26, 51, 52, 58, 59, 81, 119, 121, 151]), prop::collection::vec(prop_oneof![0..5_u8, any::<u8>()], 0..10)),
            0..8,
        ),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        cut in 0..30_usize,
    ) {
        let options: Vec<_> = options.iter().map(|(code, data)| (*code, data.as_slice())).collect();
        let mut bytes = reply(MessageType::Ack, 1, &options);
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        if let Some(lease) = decode(&bytes[..bytes.len() - cut]) {
            prop_assert!(0 < lease.renew_at && lease.renew_at <= lease.rebind_at && lease.rebind_at < lease.expires_at);
            prop_assert!(lease.routes.iter().all(|(destination, _)| *destination == destination.trunc()));
        }
    }

    #[test]
    fn a_frame_gives_its_payload_unless_its_ip_header_is_damaged_or_it_is_cut(
        payload in prop::collection::vec(any::<u8>(), 0..400),
        at in 14..34_usize,
        flip in 1..=255_u8,
        cut in any::<prop::sample::Index>(),
    ) {
        let mut bytes = frame::broadcast(MAC, ADDRESS, &payload).unwrap();
        prop_assert_eq!(frame::payload(&bytes), None);
        // Swapping the ports makes it a server's.
        bytes[34..38].rotate_left(2);
        prop_assert_eq!(frame::payload(&bytes), Some(&payload[..]));
        prop_assert_eq!(frame::payload(&bytes[..cut.index(bytes.len())]), None);
        bytes[at] ^= flip;
        prop_assert_eq!(frame::payload(&bytes), None);
    }
}
