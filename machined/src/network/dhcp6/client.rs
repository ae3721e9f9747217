//! The DHCPv6 client of RFC 8415, as a state machine. Every time is a duration since boot.

use std::time::Duration;

use super::message::{ADVERTISE, Lease6, NO_BINDING, NOT_ON_LINK, Question, REPLY, Reply, Request};
use crate::network::session::{Identity, back_off, half_way_to};

/// How often an address is requested or confirmed before the client gives up on an answer.
const ATTEMPTS: u32 = 6;

/// One question, repeated until it is answered.
struct Exchange {
    question: Question,
    xid: [u8; 3],
    started: Duration,
    attempts: u32,
    last_sent: Duration,
    next_send: Duration,
}

pub struct Client {
    identity: Identity,
    random: fastrand::Rng,
    carrier: bool,
    lease: Option<Lease6>,
    exchange: Option<Exchange>,
    /// Since the last lease. A server that advertises and then refuses must not cause a packet storm.
    refusals: u32,
}

impl Client {
    /// The client is silent until it hears of a carrier.
    pub fn new(identity: Identity, lease: Option<Lease6>, random: fastrand::Rng) -> Self {
        Self { identity, random, carrier: false, lease, exchange: None, refusals: 0 }
    }

    pub fn lease(&self) -> Option<&Lease6> {
        self.lease.as_ref()
    }

    pub fn awaits_reply(&self) -> bool {
        self.exchange.is_some()
    }

    /// The lease outlasts a lost carrier. It is confirmed on return, as the cable may now lead elsewhere.
    pub fn set_carrier(&mut self, carrier: bool, now: Duration) {
        (self.carrier, self.exchange) = (carrier, None);
        match &self.lease {
            _ if !carrier => {}
            Some(lease) => self.ask(Question::Confirm { address: lease.address }, now),
            None => self.ask(Question::Solicit, now),
        }
    }

    /// When [`Self::poll`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        let next_send = self.exchange.as_ref().map(|exchange| exchange.next_send);
        self.next_timer().map(|(time, _)| Duration::from_secs(time)).into_iter().chain(next_send).min()
    }

    /// The lease's next timer, and what to ask then. Nothing is asked when it expires.
    fn next_timer(&self) -> Option<(u64, Option<Question>)> {
        let Lease6 { address, server, renew_at, rebind_at, expires_at, .. } = self.lease.clone()?;
        Some(match self.exchange.as_ref().map(|exchange| &exchange.question) {
            None if self.carrier => (renew_at, Some(Question::Renew { address, server })),
            Some(Question::Renew { .. }) => (rebind_at, Some(Question::Rebind { address })),
            _ => (expires_at, None),
        })
    }

    /// Acts on the timers that have run out, and gives the request to send, if one is due.
    pub fn poll(&mut self, now: Duration) -> Option<Request> {
        // With no server to say otherwise, a lease holds until it expires (section 18.2.3).
        let is_spent = |exchange: &mut Exchange| {
            let is_limited = matches!(exchange.question, Question::Request { .. } | Question::Confirm { .. });
            is_limited && exchange.attempts >= ATTEMPTS && exchange.next_send <= now
        };
        if self.exchange.take_if(is_spent).is_some() && self.lease.is_none() {
            self.ask(Question::Solicit, now);
        }
        while let Some((_, question)) = self.next_timer().filter(|(time, _)| now.as_secs() >= *time) {
            match question {
                Some(question) => self.ask(question, now),
                None => {
                    self.lease = None;
                    self.set_carrier(self.carrier, now);
                }
            }
        }

        let timer = self.next_timer();
        let exchange = self.exchange.as_mut().filter(|exchange| exchange.next_send <= now)?;
        let pause = match (&exchange.question, timer) {
            (Question::Renew { .. } | Question::Rebind { .. }, Some((end, _))) => half_way_to(end, now),
            _ => back_off(exchange.attempts, &mut self.random),
        };
        exchange.attempts = exchange.attempts.saturating_add(1);
        (exchange.last_sent, exchange.next_send) = (now, now + pause);
        Some(Request {
            question: exchange.question.clone(),
            xid: exchange.xid,
            elapsed: now.saturating_sub(exchange.started),
        })
    }

    /// Takes a UDP payload from the link. Call [`Self::poll`] afterwards.
    pub fn receive(&mut self, payload: &[u8], now: Duration) {
        let Some(Exchange { question, xid, last_sent, attempts: 1.., .. }) = &self.exchange else { return };
        let Some(reply) = Reply::decode(payload, &self.identity, *xid, question.address(), *last_sent) else { return };
        let expected = if *question == Question::Solicit { ADVERTISE } else { REPLY };
        if reply.kind != expected || question.server().is_some_and(|server| server != reply.server) {
            return;
        }
        match (question, reply.status, reply.lease) {
            (Question::Solicit, _, Some(Lease6 { address, server, .. })) => {
                self.ask(Question::Request { address, server }, now)
            }
            (Question::Solicit, ..) => {}
            (Question::Confirm { .. }, 0, _) => self.exchange = None,
            (_, _, Some(lease)) => (self.lease, self.exchange, self.refusals) = (Some(lease), None, 0),
            // The server has forgotten us, but the address is ours until it expires (section 18.2.10.1).
            (&(Question::Renew { address, .. } | Question::Rebind { address }), NO_BINDING, _) => {
                self.ask(Question::Request { address, server: reply.server }, now);
            }
            (_, status, _) if status == NOT_ON_LINK || reply.withdrawn => {
                self.lease = None;
                self.solicit_after_refusal(now);
            }
            (Question::Request { .. }, ..) => self.solicit_after_refusal(now),
            _ => {}
        }
    }

    fn solicit_after_refusal(&mut self, now: Duration) {
        let pause = back_off(self.refusals, &mut self.random);
        self.refusals = self.refusals.saturating_add(1);
        self.ask(Question::Solicit, now + pause);
    }

    fn ask(&mut self, question: Question, at: Duration) {
        let xid = std::array::from_fn(|_| self.random.u8(..));
        self.exchange = Some(Exchange { question, xid, started: at, attempts: 0, last_sent: at, next_send: at });
    }
}
