//! The addresses and routes that other controllers ask for.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::runtime::{Pass, Resource};

/// Remembers the last machined's requests for a while, so that a restart changes nothing in the kernel.
pub struct Requests<R> {
    /// Those that nobody has made again yet.
    inherited: BTreeMap<String, R>,
    forget_at: Duration,
}

impl<R: Resource + Clone> Requests<R> {
    pub fn inherit(inherited: &BTreeMap<String, R>, forget_at: Duration) -> Self {
        Self { inherited: inherited.clone(), forget_at }
    }

    pub fn gather(&mut self, pass: &mut Pass, now: Duration) -> BTreeMap<String, R> {
        let asked: BTreeMap<_, _> = pass.list::<R>().into_iter().map(|(id, item)| (id, (*item).clone())).collect();
        let grace = self.forget_at.saturating_sub(now);
        self.inherited.retain(|id, _| !grace.is_zero() && !asked.contains_key(id));
        if !self.inherited.is_empty() {
            pass.recheck_in(grace);
        }
        asked.into_iter().chain(self.inherited.clone()).collect()
    }
}
