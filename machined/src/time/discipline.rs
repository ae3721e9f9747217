//! What to do with a sample, and when to take the next. No I/O.

use std::time::Duration;

use super::SECOND;
use super::sntp::Sample;
use crate::runtime::backoff;

/// The kernel slews by at most half a second.
const LARGEST_SLEW: i64 = SECOND * 2 / 5;
/// Within this the clock counts as steady, and is checked less often.
const STEADY: i64 = SECOND / 40;
/// 64 s. Public servers refuse clients that ask more often.
const SHORTEST_POLL: u8 = 6;
const LONGEST_POLL: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Correction {
    Slew,
    Step,
    /// The next sample has to agree first.
    Doubt,
}

#[derive(Default)]
pub struct Discipline {
    /// The offset of the last sample, if it was doubted.
    doubted: Option<i64>,
    steady_polls: u8,
    failures: u32,
}

impl Discipline {
    /// `synced` tells whether the clock was set from these sources already.
    pub fn hear(&mut self, sample: Sample, synced: bool) -> Correction {
        let agrees = self.doubted.take().is_some_and(|earlier| earlier.abs_diff(sample.offset) < SECOND.unsigned_abs());
        self.failures = 0;
        self.steady_polls = if sample.offset.abs() < STEADY { self.steady_polls.saturating_add(1) } else { 0 };
        if sample.offset.abs() <= LARGEST_SLEW + sample.delay / 2 {
            Correction::Slew
        } else if agrees || !synced {
            Correction::Step
        } else {
            self.doubted = Some(sample.offset);
            Correction::Doubt
        }
    }

    pub fn miss(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    pub fn poll_exponent(&self) -> u8 {
        (SHORTEST_POLL + self.steady_polls / 4).min(LONGEST_POLL)
    }

    pub fn pause(&self, jitter: f64) -> Duration {
        match (self.failures, self.doubted) {
            (0, None) => Duration::from_secs(1 << self.poll_exponent()),
            (0, Some(_)) => Duration::from_secs(16),
            (failures, _) => Duration::from_secs(2) + backoff(failures, jitter) * 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn off_by(milliseconds: i64) -> Sample {
        Sample { offset: milliseconds * SECOND / 1000, delay: 0 }
    }

    #[test]
    fn a_clock_that_was_set_jumps_only_on_two_samples_that_agree() {
        use Correction::*;
        let mut discipline = Discipline::default();
        assert_eq!(discipline.hear(off_by(-5000), false), Step);
        let heard = [300, 9000, 1, 9000, -9000, -9100].map(|offset| discipline.hear(off_by(offset), true));
        assert_eq!(heard, [Slew, Doubt, Slew, Doubt, Doubt, Step]);
    }

    #[test]
    fn a_steady_clock_is_checked_less_often_and_a_miss_is_retried_soon() {
        let mut discipline = Discipline::default();
        let mut pause_after = |offset| {
            discipline.hear(off_by(offset), true);
            discipline.pause(0.5).as_secs()
        };
        assert_eq!(pause_after(1), 64);
        assert_eq!((0..300).map(|_| pause_after(1)).max(), Some(1024));
        assert_eq!(pause_after(100), 64);
        discipline.miss();
        assert_eq!(discipline.pause(0.5).as_secs(), 2);
    }
}
