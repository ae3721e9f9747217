//! What time it must at least be, for a node that no server has told. Times are nanoseconds since 1970.

use std::ops::Range;

use corten_config::Config;
use serde::{Deserialize, Serialize};

use super::{SECOND, nanoseconds};
use crate::state_file;

const FILE: &str = "clock.json";
const DAY: i64 = 86_400 * SECOND;
/// 9 August 2025, when the Debian release in the image came out. A build's own date would make each image differ.
pub const EARLIEST: i64 = 1_754_697_600 * SECOND;
/// A saved time that is further ahead of a plausible clock is the likelier of the two to be wrong.
const LARGEST_LEAD: i64 = 30 * DAY;

/// Kept in STATE.
#[derive(Serialize, Deserialize)]
struct Saved {
    seconds: i64,
}

pub fn saved() -> Option<i64> {
    let saved = state_file::load::<Saved>(FILE).inspect_err(|error| tracing::warn!("{error:#}"));
    saved.ok()??.seconds.checked_mul(SECOND)
}

pub async fn save(now: i64) -> anyhow::Result<()> {
    state_file::save(FILE, Saved { seconds: now / SECOND }).await
}

/// The times at which a node with this config can be running: from its CAs' start to a year after the API's ends.
pub fn plausible(config: Option<&Config>) -> Range<i64> {
    let Some(config) = config else { return EARLIEST..i64::MAX };
    let start = nanoseconds(config.machine.ca.not_before().max(config.cluster.ca.not_before()));
    start.max(EARLIEST)..nanoseconds(config.machine.ca.not_after()).saturating_add(365 * DAY)
}

/// The time to set, if `now` cannot be right.
pub fn correction(now: i64, saved: Option<i64>, plausible: &Range<i64>) -> Option<i64> {
    let saved = saved.filter(|saved| plausible.contains(saved));
    if plausible.contains(&now) {
        saved.filter(|saved| (1..=LARGEST_LEAD).contains(&(saved - now)))
    } else {
        saved.or(Some(plausible.start)).filter(|_| !plausible.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clock_that_cannot_be_right_is_moved() {
        let day = |number: i64| EARLIEST + number * DAY;
        for (case, now, saved, expected) in [
            ("a good clock", day(500), Some(day(499)), None),
            ("a year without power", day(900), Some(day(499)), None),
            ("a dead clock", 0, Some(day(499)), Some(day(499))),
            ("a dead clock at the first boot", 0, None, Some(day(100))),
            ("a clock that stopped", day(490), Some(day(499)), Some(day(499))),
            ("a corrected clock and a wrong saved time", day(500), Some(day(1500)), None),
            ("a dead clock and an absurd saved time", 0, Some(day(30_000)), Some(day(100))),
            ("a clock that is decades ahead", day(30_000), Some(day(499)), Some(day(499))),
        ] {
            assert_eq!(correction(now, saved, &(day(100)..day(4000))), expected, "{case}");
        }
    }
}
