//! What to do next with one service. No I/O, and time is an argument.

use std::time::{Duration, Instant};

use crate::runtime::backoff;

/// A service that lasted this long was not in a crash loop, and restarts at once.
const STABLE_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    /// Neither start nor stop it.
    Keep,
    Stop,
    Run {
        fingerprint: String,
        may_start: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Down { not_before: Option<Instant> },
    Up { fingerprint: String, since: Instant },
    Terminating { kill_at: Instant },
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Start,
    Terminate,
    Kill,
    WaitUntil(Instant),
    Nothing,
}

#[derive(Clone, Debug)]
pub struct Lifecycle {
    phase: Phase,
    failures: u32,
    /// What the failures were counted for.
    last_started: Option<String>,
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self { phase: Phase::Down { not_before: None }, failures: 0, last_started: None }
    }
}

impl Lifecycle {
    pub fn next(&self, goal: &Goal, now: Instant) -> Step {
        match (&self.phase, goal) {
            (Phase::Terminating { kill_at }, _) if now >= *kill_at => Step::Kill,
            (Phase::Terminating { kill_at }, _) => Step::WaitUntil(*kill_at),
            (Phase::Up { .. }, Goal::Stop) => Step::Terminate,
            (Phase::Up { fingerprint, .. }, Goal::Run { fingerprint: wanted, .. }) if fingerprint != wanted => {
                Step::Terminate
            }
            (Phase::Down { not_before }, Goal::Run { fingerprint, may_start: true }) => match not_before {
                // A changed program may be the cure, so it does not serve the old one's pause.
                Some(time) if now < *time && self.last_started.as_ref() == Some(fingerprint) => Step::WaitUntil(*time),
                _ => Step::Start,
            },
            _ => Step::Nothing,
        }
    }

    pub fn started(&mut self, fingerprint: String, now: Instant) {
        if self.last_started.replace(fingerprint.clone()).as_ref() != Some(&fingerprint) {
            self.failures = 0;
        }
        self.phase = Phase::Up { fingerprint, since: now };
    }

    pub fn terminating(&mut self, kill_at: Instant) {
        self.phase = Phase::Terminating { kill_at };
    }

    pub fn killed(&mut self) {
        self.phase = Phase::Killed;
    }

    /// Returns the pause before the next start if nobody asked for this exit, whatever its status.
    pub fn exited(&mut self, now: Instant, jitter: f64) -> Option<Duration> {
        let pause = match &self.phase {
            Phase::Up { since, .. } => {
                self.failures = if now - *since >= STABLE_AFTER { 1 } else { self.failures.saturating_add(1) };
                Some(backoff(self.failures, jitter))
            }
            _ => None,
        };
        self.phase = Phase::Down { not_before: pause.map(|pause| now + pause) };
        pause
    }

    /// Ends a pause, and makes a running process count as outdated.
    pub fn restart(&mut self) {
        self.last_started = None;
        if let Phase::Up { fingerprint, .. } = &mut self.phase {
            fingerprint.clear();
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Terminating { .. } | Phase::Killed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn run(fingerprint: &str) -> Goal {
        Goal::Run { fingerprint: fingerprint.to_owned(), may_start: true }
    }

    fn running(now: Instant) -> Lifecycle {
        let mut service = Lifecycle::default();
        service.started("a".to_owned(), now);
        service
    }

    #[test]
    fn it_starts_only_when_what_it_needs_is_ready_but_runs_on_without_it() {
        let (now, blocked) = (Instant::now(), Goal::Run { fingerprint: "a".to_owned(), may_start: false });
        assert_eq!(Lifecycle::default().next(&blocked, now), Step::Nothing);
        assert_eq!(Lifecycle::default().next(&run("a"), now), Step::Start);
        assert_eq!(running(now).next(&blocked, now), Step::Nothing);
    }

    #[test]
    fn an_adopted_process_is_replaced_only_for_a_different_spec() {
        let now = Instant::now();
        assert_eq!(running(now).next(&Goal::Keep, now), Step::Nothing);
        assert_eq!(running(now).next(&run("a"), now), Step::Nothing);
        assert_eq!(running(now).next(&run("b"), now), Step::Terminate);
    }

    #[test]
    fn a_process_that_ignores_the_signal_is_killed_at_its_deadline() {
        let now = Instant::now();
        let mut service = running(now);
        service.terminating(now + SECOND);
        assert_eq!(service.next(&Goal::Stop, now), Step::WaitUntil(now + SECOND));
        assert_eq!(service.next(&Goal::Stop, now + SECOND), Step::Kill);
        service.killed();
        assert_eq!(service.exited(now + SECOND, 0.0), None);
    }

    #[test]
    fn a_crash_loop_backs_off_until_it_is_stable_fixed_or_restarted() {
        let now = Instant::now();
        let mut service = Lifecycle::default();
        let mut crash = || {
            service.started("a".to_owned(), now);
            service.exited(now, 0.0).unwrap()
        };
        let pauses = [crash(), crash(), crash()];
        assert!(pauses[0] < pauses[1] && pauses[1] < pauses[2]);
        assert_eq!(service.next(&run("a"), now), Step::WaitUntil(now + pauses[2]));
        assert_eq!(service.next(&run("b"), now), Step::Start);

        let mut restarted = service.clone();
        restarted.restart();
        assert_eq!(restarted.next(&run("a"), now), Step::Start);

        service.started("a".to_owned(), now);
        assert_eq!(service.exited(now + STABLE_AFTER, 0.0), Some(pauses[0]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn after_any_history_the_last_goal_is_reached(history in prop::collection::vec((0..3u8, any::<bool>()), 1..20)) {
            let (mut service, mut now, mut process) = (Lifecycle::default(), Instant::now(), None);
            for (choice, crashes_first) in history {
                let wanted = [None, Some("a"), Some("b")][usize::from(choice)];
                let goal = wanted.map_or(Goal::Stop, run);
                if crashes_first && process.take().is_some() {
                    service.exited(now, 0.5);
                }
                for _ in 0..6 {
                    match service.next(&goal, now) {
                        Step::Start => {
                            prop_assert_eq!(process.replace(wanted.unwrap()), None, "two copies ran");
                            service.started(wanted.unwrap().to_owned(), now);
                        }
                        Step::Terminate => service.terminating(now + SECOND),
                        Step::Kill => {
                            process = None;
                            service.exited(now, 0.5);
                        }
                        Step::WaitUntil(time) => now = time,
                        Step::Nothing => {}
                    }
                }
                prop_assert_eq!(service.next(&goal, now), Step::Nothing);
                prop_assert_eq!(process, wanted);
            }
        }
    }
}
