//! When a backup is due, and which ones make way for it. No I/O, and time is an argument.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const NAME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
/// A backup dated further ahead than this was named by a wrong clock.
const CLOCK_SLACK_SECONDS: i64 = 60;

/// The second in which a backup was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub i64);

impl Name {
    pub fn now() -> Self {
        Self(Timestamp::now().as_second())
    }

    /// Higher is fresher. One from the future is not trusted to be.
    pub fn freshness(self, now: Self) -> (bool, Self) {
        (self.0 <= now.0 + CLOCK_SLACK_SECONDS, self)
    }

    pub fn age(self, now: Self) -> Option<Duration> {
        self.freshness(now).0.then(|| Duration::from_secs((now.0 - self.0).try_into().unwrap_or(0)))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timestamp::from_second(self.0).map_err(|_| fmt::Error)?.strftime(NAME_FORMAT).fmt(formatter)
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let time = jiff::civil::DateTime::strptime(NAME_FORMAT, text)?;
        let name = Self(TimeZone::UTC.to_timestamp(time)?.as_second());
        ensure!(name.to_string() == text, "it is not the name of a backup");
        Ok(name)
    }
}

pub fn next_in(taken: impl IntoIterator<Item = Name>, interval: Duration, now: Name) -> Duration {
    let youngest = taken.into_iter().filter_map(|name| name.age(now)).min();
    youngest.map_or(Duration::ZERO, |age| interval.saturating_sub(age))
}

/// Those that go so that `keep` are left. `newest` always stays.
pub fn surplus(mut taken: Vec<Name>, newest: Name, keep: usize, now: Name) -> Vec<Name> {
    taken.retain(|name| *name != newest);
    taken.sort_by_key(|name| name.freshness(now));
    taken.truncate(taken.len().saturating_sub(keep.saturating_sub(1)));
    taken
}

#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub capacity: u64,
    pub free: u64,
}

impl Disk {
    /// What etcd and pods keep for themselves: more than the share at which the kubelet evicts, up to a limit.
    fn reserve(self) -> u64 {
        (self.capacity / 5).min(10 << 30)
    }
}

/// Those that go before a backup of `size` is written, so that all stay within a tenth of the disk and out of its
/// reserve. The freshest stays until the new one is whole, and none goes in vain.
pub fn make_room(mut taken: Vec<(Name, u64)>, size: u64, disk: Disk, now: Name) -> anyhow::Result<Vec<Name>> {
    taken.sort_by_key(|(name, _)| name.freshness(now));
    let (mut used, mut free): (u64, _) = (taken.iter().map(|(_, bytes)| bytes).sum(), disk.free);
    let mut going = Vec::new();
    taken.pop();
    for (name, bytes) in taken {
        if used + size <= disk.capacity / 10 && free >= size + disk.reserve() {
            break;
        }
        (used, free) = (used - bytes, free + bytes);
        going.push(name);
    }
    ensure!(
        free >= size + disk.reserve(),
        "EPHEMERAL has {} MiB free, and a backup needs {} MiB and leaves {} MiB: free some space",
        disk.free >> 20,
        size.div_ceil(1 << 20),
        disk.reserve() >> 20
    );
    Ok(going)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_our_own_names_parse() {
        assert_eq!("19700102T000001Z".parse::<Name>().unwrap(), Name(86401));
        for bad in ["", "latest", "../19700102T000001Z", "19700102T000001Z.db", "19701302T000001Z", "1970012T00001Z"] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_wrong_clock_neither_stops_backups_nor_pins_its_own() {
        let (hour, now, future) = (Duration::from_hours(1), Name(10_000), Name(900_000));
        assert_eq!(next_in([], hour, now), Duration::ZERO);
        assert_eq!(next_in([future], hour, now), Duration::ZERO);
        assert_eq!(next_in([Name(1), Name(9_000), future], hour, now).as_secs(), 2600);
        assert_eq!(surplus(vec![Name(2), future, Name(1), now], now, 2, now), [future, Name(1)]);
        assert_eq!(surplus(vec![Name(1), now], Name(1), 1, now), [now]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_backup_never_takes_the_reserve_nor_the_freshest_copy(
            sizes in prop::collection::vec(1..60u64, 0..8), size in 1..60u64, free in 0..500u64,
        ) {
            let taken: Vec<_> = (0..).map(Name).zip(sizes.clone()).collect();
            let spare: u64 = sizes.iter().rev().skip(1).sum();
            let Ok(going) = make_room(taken, size, Disk { capacity: 1000, free }, Name(100)) else {
                prop_assert!(free + spare < size + 200);
                return Ok(());
            };
            let (gone, left) = sizes.split_at(going.len());
            prop_assert!(going.iter().zip(0..).all(|(name, oldest)| name.0 == oldest));
            prop_assert!(free + gone.iter().sum::<u64>() >= size + 200);
            prop_assert!(left.len() == 1 || left.iter().sum::<u64>() + size <= 100);
            prop_assert_eq!(left.is_empty(), sizes.is_empty());
        }
    }
}
