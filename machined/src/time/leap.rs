//! How far ahead a server may put the clock. Too far expires every client's certificate, and so loses the API. No I/O.

use serde::{Deserialize, Serialize};

use super::SECOND;

/// For a clock that has given no sign of being wrong.
const LARGEST_LEAP: i64 = 30 * 86_400 * SECOND;
const AGREEMENT: u64 = 3600 * SECOND.unsigned_abs();

#[derive(Default, Serialize, Deserialize)]
pub struct LeapGuard {
    /// The hardware clock was wrong at boot and no server has set the time since, so it may be years behind.
    pub is_a_guess: bool,
    /// The source that was refused last, and its offset.
    refused: Option<(String, i64)>,
}

impl LeapGuard {
    /// `room` is how long it is until the last time that is plausible.
    pub fn allows(&mut self, source: &str, offset: i64, room: i64) -> bool {
        let is_seconded = self
            .refused
            .take()
            .is_some_and(|(other, its_offset)| other != source && its_offset.abs_diff(offset) < AGREEMENT);
        let is_allowed = offset <= LARGEST_LEAP || (self.is_a_guess && offset <= room) || is_seconded;
        if !is_allowed {
            self.refused = Some((source.to_owned(), offset));
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: i64 = 365 * 86_400 * SECOND;

    #[test]
    fn years_ahead_takes_a_dead_clock_or_a_second_server() {
        let mut good = LeapGuard::default();
        let heard = [("a", -YEAR), ("a", YEAR / 20), ("a", YEAR), ("a", YEAR), ("b", 2 * YEAR), ("a", 2 * YEAR)];
        let allowed = heard.map(|(source, offset)| good.allows(source, offset, 9 * YEAR));
        assert_eq!(allowed, [true, true, false, false, false, true]);
        let mut dead = LeapGuard { is_a_guess: true, refused: None };
        assert_eq!([20 * YEAR, 5 * YEAR].map(|offset| dead.allows("a", offset, 9 * YEAR)), [false, true]);
    }
}
