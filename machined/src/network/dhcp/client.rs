//! The DHCPv4 client of RFC 2131, as a state machine. Every time is a duration since boot.

use std::net::Ipv4Addr;
use std::time::Duration;

use corten_config::Mac;

use super::message::{Lease, Question, Reply, Request};
use crate::network::session::{back_off, half_way_to};

/// How often an offer is requested, or a lease rechecked, before the client gives up on an answer.
const ATTEMPTS: u32 = 5;

/// One question, repeated until it is answered.
#[derive(Clone, Copy)]
struct Exchange {
    question: Question,
    xid: u32,
    started: Duration,
    attempts: u32,
    last_sent: Duration,
    next_send: Duration,
}

pub struct Client {
    mac: Mac,
    random: fastrand::Rng,
    carrier: bool,
    lease: Option<Lease>,
    exchange: Option<Exchange>,
    /// NAKs since the last ACK. A server that offers and then refuses must not cause a packet storm.
    refusals: u32,
}

impl Client {
    /// The client is silent until it hears of a carrier.
    pub fn new(mac: Mac, lease: Option<Lease>, random: fastrand::Rng) -> Self {
        Self { mac, random, carrier: false, lease, exchange: None, refusals: 0 }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref()
    }

    pub fn awaits_reply(&self) -> bool {
        self.exchange.is_some()
    }

    /// The lease outlasts a lost carrier. It is rechecked on return, as the cable may now lead elsewhere.
    pub fn set_carrier(&mut self, carrier: bool, now: Duration) {
        self.carrier = carrier;
        self.exchange = None;
        if carrier {
            let recheck = self.lease.as_ref().map(|lease| Question::Recheck { address: lease.address.addr() });
            self.ask(recheck.unwrap_or(Question::Discover), now);
        }
    }

    /// When [`Self::poll`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        let lease_timer = self.lease.as_ref().map(|lease| match self.exchange.map(|exchange| exchange.question) {
            None if self.carrier => lease.renew_at,
            Some(Question::Renew { .. }) => lease.rebind_at,
            _ => lease.expires_at,
        });
        lease_timer.map(Duration::from_secs).into_iter().chain(self.exchange.map(|exchange| exchange.next_send)).min()
    }

    /// Acts on the timers that have run out, and gives the request to send, if one is due.
    pub fn poll(&mut self, now: Duration) -> Option<Request> {
        self.give_up_if_unanswered(now);
        self.follow_lease_timers(now);
        let mut exchange = self.exchange.filter(|exchange| exchange.next_send <= now)?;
        let pause = match (exchange.question, &self.lease) {
            (Question::Renew { .. }, Some(lease)) => half_way_to(lease.rebind_at, now),
            (Question::Rebind { .. }, Some(lease)) => half_way_to(lease.expires_at, now),
            _ => back_off(exchange.attempts, &mut self.random),
        };
        exchange.attempts = exchange.attempts.saturating_add(1);
        exchange.last_sent = now;
        exchange.next_send = now + pause;
        self.exchange = Some(exchange);
        let seconds = u16::try_from(now.saturating_sub(exchange.started).as_secs()).unwrap_or(u16::MAX);
        Some(Request { question: exchange.question, xid: exchange.xid, seconds })
    }

    /// Takes a UDP payload from the link. Call [`Self::poll`] afterwards.
    pub fn receive(&mut self, payload: &[u8], now: Duration) {
        let Some(exchange) = self.exchange.filter(|exchange| exchange.attempts > 0) else { return };
        let Some(reply) = Reply::decode(payload, self.mac, exchange.xid, exchange.last_sent) else { return };
        let may_answer = |sender: Option<Ipv4Addr>| match exchange.question {
            Question::Discover => false,
            Question::Select { server, .. } | Question::Renew { server, .. } => {
                sender == Some(server) || sender.is_none()
            }
            Question::Recheck { .. } | Question::Rebind { .. } => true,
        };
        match reply {
            Reply::Offer { address, server } if exchange.question == Question::Discover => {
                let question = Question::Select { address, server };
                self.exchange = Some(Exchange { question, attempts: 0, next_send: now, ..exchange });
            }
            Reply::Ack(lease) if may_answer(Some(lease.server)) => {
                self.lease = Some(lease);
                self.exchange = None;
                self.refusals = 0;
            }
            Reply::Nak { server } if may_answer(server) => {
                self.lease = None;
                let pause = back_off(self.refusals, &mut self.random);
                self.refusals = self.refusals.saturating_add(1);
                self.ask(Question::Discover, now + pause);
            }
            _ => {}
        }
    }

    fn give_up_if_unanswered(&mut self, now: Duration) {
        let spent = self.exchange.filter(|exchange| exchange.attempts >= ATTEMPTS && exchange.next_send <= now);
        match spent.map(|exchange| exchange.question) {
            Some(Question::Select { .. }) => self.ask(Question::Discover, now),
            // With no server to say otherwise, the lease holds until it expires (section 3.2).
            Some(Question::Recheck { .. }) => self.exchange = None,
            _ => {}
        }
    }

    fn follow_lease_timers(&mut self, now: Duration) {
        let Some(lease) = &self.lease else { return };
        let (address, server) = (lease.address.addr(), lease.server);
        let reached = |timer: u64| now.as_secs() >= timer;
        if reached(lease.expires_at) {
            self.lease = None;
            self.set_carrier(self.carrier, now);
        } else if self.carrier {
            match self.exchange.map(|exchange| exchange.question) {
                None | Some(Question::Renew { .. }) if reached(lease.rebind_at) => {
                    self.ask(Question::Rebind { address }, now);
                }
                None if reached(lease.renew_at) => self.ask(Question::Renew { address, server }, now),
                _ => {}
            }
        }
    }

    /// Retries keep the transaction id, so that a slow server's answer to the first packet still counts.
    fn ask(&mut self, question: Question, at: Duration) {
        let xid = self.random.u32(..);
        self.exchange = Some(Exchange { question, xid, started: at, attempts: 0, last_sent: at, next_send: at });
    }
}
