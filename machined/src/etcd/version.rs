//! Which etcd may open the data. etcd moves up one minor version at a time and never back.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Minor(pub u16, pub u16);

impl Minor {
    fn follows(self, other: Self) -> bool {
        self.0 == other.0 && self.1.checked_sub(other.1) == Some(1)
    }
}

impl FromStr for Minor {
    type Err = anyhow::Error;

    fn from_str(version: &str) -> anyhow::Result<Self> {
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        let (major, minor) = (numbers.next().flatten(), numbers.next().flatten());
        major
            .zip(minor)
            .map(|(major, minor)| Self(major, minor))
            .with_context(|| format!("{version:?} is no version of etcd"))
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// Whether an image that bundles `new` can serve the data. One that is a step behind runs the kept binary, as
/// after a rollback.
pub fn check_upgrade(data: Minor, new: Minor) -> anyhow::Result<()> {
    let is_near = new == data || new.follows(data) || data.follows(new);
    ensure!(
        is_near || new < data,
        "the image has etcd {new}, and this node's data is of etcd {data}. etcd cannot skip a minor version: \
         upgrade first to a release with etcd {}",
        Minor(data.0, data.1.saturating_add(1))
    );
    ensure!(
        is_near,
        "the image has etcd {new}, too old for this node's data, which is of etcd {data}: choose a later release"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Bundled,
    /// The bundled etcd cannot open the data.
    Kept,
    /// A fallback must find the data as the old slot left it.
    KeptUntilBlessed,
    /// The kept etcd runs until a snapshot is saved.
    SnapshotAndSwitch,
}

pub fn choose(data: Minor, bundled: Minor, on_trial: bool) -> Choice {
    match (bundled.follows(data), on_trial) {
        _ if bundled == data => Choice::Bundled,
        (true, true) => Choice::KeptUntilBlessed,
        (true, false) => Choice::SnapshotAndSwitch,
        (false, _) => Choice::Kept,
    }
}

/// etcd refuses to start with a flag that it does not know.
pub fn flags(minor: Minor) -> Vec<(&'static str, &'static str)> {
    const CORRUPTION_CHECK_EVERY: &str = "3h";
    const PROGRESS_EVERY: &str = "5s";
    if minor >= Minor(3, 6) {
        return vec![
            ("feature-gates", "InitialCorruptCheck=true,CompactHashCheck=true"),
            ("corrupt-check-time", CORRUPTION_CHECK_EVERY),
            ("watch-progress-notify-interval", PROGRESS_EVERY),
        ];
    }
    let mut flags = vec![
        // From 3.6 on this is the default.
        ("snapshot-count", "10000"),
        ("experimental-initial-corrupt-check", "true"),
        ("experimental-corrupt-check-time", CORRUPTION_CHECK_EVERY),
        ("experimental-watch-progress-notify-interval", PROGRESS_EVERY),
    ];
    flags.extend((minor == Minor(3, 5)).then_some(("experimental-compact-hash-check-enabled", "true")));
    flags
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_new_minor_waits_for_the_blessing_and_stays_after_a_rollback() {
        let [old, new] = ["3.5.30", "3.6.0-rc.1"].map(|version| version.parse().unwrap());
        assert_eq!(choose(old, old, true), Choice::Bundled);
        assert_eq!(choose(old, new, true), Choice::KeptUntilBlessed);
        assert_eq!(choose(old, new, false), Choice::SnapshotAndSwitch);
        assert_eq!(choose(new, old, false), Choice::Kept);
        assert!(["", "3", "v3.5", "3.x"].iter().all(|bad| bad.parse::<Minor>().is_err()));
    }

    #[test]
    fn an_upgrade_may_differ_by_one_minor() {
        assert!((4..=6).all(|minor| check_upgrade(Minor(3, 5), Minor(3, minor)).is_ok()));
        let refusal = |new| check_upgrade(Minor(3, 5), new).unwrap_err().to_string();
        assert!(refusal(Minor(3, 7)).ends_with("upgrade first to a release with etcd 3.6"));
        assert!(refusal(Minor(4, 6)).contains("cannot skip"));
        assert!(refusal(Minor(3, 3)).contains("too old"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_data_moves_up_one_minor_at_a_time_and_never_on_trial(data in 0..9u16, bundled in 0..9u16, on_trial: bool) {
            let opened_by = match choose(Minor(3, data), Minor(3, bundled), on_trial) {
                Choice::Bundled | Choice::SnapshotAndSwitch => bundled,
                Choice::Kept | Choice::KeptUntilBlessed => data,
            };
            prop_assert!(opened_by == data || (opened_by == data + 1 && !on_trial));
        }
    }
}
