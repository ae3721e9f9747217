use std::net::Ipv6Addr;
use std::time::Duration;

use corten_config::ClientId;
use dhcproto::Decodable;
use dhcproto::v6::{self, OptionCode};
use proptest::prelude::*;

use super::client::Client;
use super::message::*;
use crate::network::session::Identity;
use crate::network::tests::seeded;

const OWN: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 5);
const SERVER: &[u8] = b"server";

fn identity() -> Identity {
    Identity { mac: [2, 0, 0, 0, 0, 1], client_id: ClientId::Mac, hostname: Some("node".into()) }
}

fn grant(seconds: u32) -> Vec<u8> {
    option(ADDRESS, &[&OWN.octets()[..], &seconds.to_be_bytes(), &seconds.to_be_bytes()].concat())
}

fn status(code: u16) -> Vec<u8> {
    option(STATUS, &code.to_be_bytes())
}

/// `inner` goes into our association.
fn reply(kind: u8, xid: [u8; 3], inner: &[u8]) -> Vec<u8> {
    let association = option(ASSOCIATION, &[&identity().association()[..], &[0; 8], inner].concat());
    [vec![kind], xid.to_vec(), option(CLIENT_ID, &duid(&identity())), option(SERVER_ID, SERVER), association].concat()
}

struct Bench(Client, Duration);

impl Bench {
    /// With a lease of 1000 seconds.
    fn bound() -> Self {
        let mut bench = Self(Client::new(identity(), None, fastrand::Rng::with_seed(1)), Duration::ZERO);
        bench.0.set_carrier(true, Duration::ZERO);
        assert_eq!(bench.answer(ADVERTISE, &grant(1000)), Question::Solicit);
        assert_eq!(bench.answer(REPLY, &grant(1000)), Question::Request { address: OWN, server: SERVER.into() });
        bench
    }

    fn next(&mut self) -> Request {
        std::iter::repeat_with(|| {
            self.1 = self.1.max(self.0.deadline().unwrap());
            self.0.poll(self.1)
        })
        .flatten()
        .next()
        .unwrap()
    }

    fn answer(&mut self, kind: u8, inner: &[u8]) -> Question {
        let request = self.next();
        self.0.receive(&reply(kind, request.xid, inner), self.1);
        request.question
    }
}

#[test]
fn an_unanswered_lease_is_renewed_then_rebound_then_given_up() {
    let mut bench = Bench::bound();
    let mut firsts: Vec<_> = (0..20).map(|_| (bench.next().question, bench.1.as_secs())).collect();
    firsts.dedup_by_key(|(question, _)| question.clone());
    let renew = Question::Renew { address: OWN, server: SERVER.into() };
    assert_eq!(firsts, [(renew, 500), (Question::Rebind { address: OWN }, 800), (Question::Solicit, 1000)]);
    assert_eq!(bench.0.lease(), None);
}

#[test]
fn a_server_that_forgot_the_lease_is_asked_for_the_same_address() {
    let mut bench = Bench::bound();
    bench.answer(REPLY, &status(NO_BINDING));
    assert!(bench.0.lease().is_some());
    assert_eq!(bench.answer(REPLY, &grant(1000)), Question::Request { address: OWN, server: SERVER.into() });
    assert_eq!(bench.0.lease().unwrap().expires_at, 1500);
}

#[test]
fn an_address_ends_when_it_is_withdrawn_or_on_the_wrong_link_but_not_on_silence() {
    let mut bench = Bench::bound();
    bench.answer(REPLY, &grant(0));
    assert_eq!((bench.0.lease().cloned(), bench.next().question), (None, Question::Solicit));

    let mut bench = Bench::bound();
    bench.0.set_carrier(true, bench.1);
    while bench.next().question == (Question::Confirm { address: OWN }) {}
    assert_eq!((bench.1.as_secs(), bench.0.lease().is_some()), (500, true));
    bench.0.set_carrier(true, bench.1);
    bench.answer(REPLY, &status(NOT_ON_LINK));
    assert_eq!(bench.0.lease(), None);
}

#[test]
fn another_codec_reads_a_renewal() {
    let question = Question::Renew { address: OWN, server: SERVER.into() };
    let bytes = Request { question, xid: [1, 2, 3], elapsed: Duration::ZERO }.encode(&identity());
    let message = v6::Message::from_bytes(&bytes).unwrap();
    let get = |code| message.opts().get(code).cloned();
    assert_eq!((message.msg_type(), message.xid()), (v6::MessageType::Renew, [1, 2, 3]));
    assert_eq!(get(OptionCode::ClientId), Some(v6::DhcpOption::ClientId(vec![0, 3, 0, 1, 2, 0, 0, 0, 0, 1])));
    assert_eq!(get(OptionCode::ServerId), Some(v6::DhcpOption::ServerId(SERVER.into())));
    let Some(v6::DhcpOption::IANA(association)) = get(OptionCode::IANA) else { panic!() };
    assert!(matches!(association.opts.get(OptionCode::IAAddr), Some(v6::DhcpOption::IAAddr(held)) if held.addr == OWN));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_reply_is_dropped_or_gives_a_sound_lease(
        extra in prop::collection::vec((prop::sample::select(vec![3, 5, 13, 23, 24, 31, 39, 56]), prop::collection::vec(0..20_u8, 0..40)), 0..4),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        cut in prop::option::of(any::<prop::sample::Index>()),
    ) {
        let mut bytes = reply(REPLY, [0; 3], &grant(1000));
        bytes.extend(extra.iter().flat_map(|(code, data)| option(*code, data)));
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        if let Some(lease) = Reply::decode(&bytes, &identity(), [0; 3], None, Duration::ZERO).and_then(|reply| reply.lease) {
            prop_assert!(2 <= lease.renew_at && lease.renew_at <= lease.rebind_at && lease.rebind_at < lease.expires_at);
            prop_assert!(!lease.address.is_multicast() && !lease.address.is_unspecified());
        }
    }
}
