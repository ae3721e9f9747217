//! How often one source may connect or call.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(20);
/// Enough for a rack of nodes behind one NAT to start at once.
const BURST: u32 = 200;
const SOURCES: usize = 4096;

/// For each source, the time by which it has paid off what it took.
#[derive(Default)]
pub struct RateLimit(Mutex<HashMap<IpAddr, Instant>>);

impl RateLimit {
    pub fn admits(&self, source: IpAddr, now: Instant) -> bool {
        let mut debts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if debts.len() >= SOURCES {
            // Forgetting debts is better than turning a new source away.
            debts.clear();
        }
        let paid_off = debts.entry(source).or_insert(now);
        let later = now.max(*paid_off) + INTERVAL;
        let is_admitted = later - now <= INTERVAL * BURST;
        if is_admitted {
            *paid_off = later;
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_gets_a_burst_and_then_its_rate_and_costs_others_nothing() {
        let (limit, start) = (RateLimit::default(), Instant::now());
        let admitted = |source: u8, now| (0..1000).filter(|_| limit.admits([10, 0, 0, source].into(), now)).count();
        assert_eq!(admitted(1, start), 200);
        assert_eq!(admitted(1, start + Duration::from_secs(1)), 50);
        assert_eq!(admitted(2, start + Duration::from_secs(1)), 200);
        assert_eq!(admitted(1, start + Duration::from_secs(100)), 200);
    }
}
