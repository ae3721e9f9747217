//! When to start machined and when to shut down. No I/O: time is an argument.

use std::time::{Duration, Instant};

use corten_disk::slots::Cause;
use corten_node::init_request::PowerAction;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// After a run this long, the next start is immediate again.
const STEADY: Duration = Duration::from_secs(10);
/// However long each run was.
const CRASHES_PER_TRIAL: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    StartMachined,
    Shutdown(PowerAction),
    /// The trial has failed.
    FallBack(Cause),
    Wait(Option<Instant>),
}

#[derive(Clone, Copy)]
enum Machined {
    RunningSince(Instant),
    DueAt(Instant),
}

pub struct Schedule {
    machined: Machined,
    short_runs: u32,
    power: Option<(PowerAction, Instant)>,
    /// machined has recorded the shutdown, so a new one would carry it on and not start services.
    resumable: bool,
    trial_deadline: Option<Instant>,
    crashes: u32,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            machined: Machined::DueAt(now),
            short_runs: 0,
            power: None,
            resumable: false,
            trial_deadline: None,
            crashes: 0,
        }
    }

    pub fn next(&self, now: Instant) -> Step {
        match self.trial_deadline.filter(|_| self.power.is_none()) {
            Some(_) if self.crashes >= CRASHES_PER_TRIAL => return Step::FallBack(Cause::MachinedCrashed),
            Some(deadline) if now >= deadline => return Step::FallBack(Cause::MachinedHung),
            _ => {}
        }
        let deadline = self.power.map(|(_, deadline)| deadline).or(self.trial_deadline);
        let can_finish =
            matches!(self.machined, Machined::RunningSince(_)) || (self.resumable && !self.is_crash_looping());
        match (self.power, self.machined) {
            (Some((action, deadline)), _) if now >= deadline || !can_finish => Step::Shutdown(action),
            (_, Machined::RunningSince(_)) => Step::Wait(deadline),
            (_, Machined::DueAt(due)) if now < due => Step::Wait(Some(deadline.map_or(due, |end| end.min(due)))),
            (_, Machined::DueAt(_)) => Step::StartMachined,
        }
    }

    pub fn begin_trial(&mut self, deadline: Instant) {
        self.trial_deadline = Some(deadline);
    }

    pub fn end_trial(&mut self) {
        self.trial_deadline = None;
    }

    pub fn machined_started(&mut self, now: Instant) {
        self.machined = Machined::RunningSince(now);
    }

    pub fn machined_ended(&mut self, now: Instant) {
        if matches!(self.machined, Machined::RunningSince(start) if now - start >= STEADY) {
            self.short_runs = 0;
        }
        let delay = match self.short_runs {
            0 => Duration::ZERO,
            runs => FIRST_DELAY.saturating_mul(2_u32.saturating_pow(runs - 1)).min(LONGEST_DELAY),
        };
        self.short_runs = self.short_runs.saturating_add(1);
        self.crashes = self.crashes.saturating_add(1);
        self.machined = Machined::DueAt(now + delay);
    }

    pub fn is_crash_looping(&self) -> bool {
        self.short_runs >= 5
    }

    pub fn machined_requests_power(&mut self, action: PowerAction, deadline: Instant) {
        self.resumable = true;
        self.request_power(action, deadline);
    }

    /// The latest action and the earliest deadline hold.
    pub fn request_power(&mut self, action: PowerAction, deadline: Instant) {
        self.power = Some((action, self.power.map_or(deadline, |(_, earlier)| earlier.min(deadline))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay_after_run(schedule: &mut Schedule, now: &mut Instant, run: Duration) -> Duration {
        assert_eq!(schedule.next(*now), Step::StartMachined);
        schedule.machined_started(*now);
        *now += run;
        schedule.machined_ended(*now);
        let ended = *now;
        if let Step::Wait(Some(due)) = schedule.next(ended) {
            *now = due;
        }
        *now - ended
    }

    #[test]
    fn restarts_begin_at_once_slow_down_to_a_cap_and_recover() {
        let mut now = Instant::now();
        let mut schedule = Schedule::new(now);
        let delays: Vec<_> = (0..100).map(|_| delay_after_run(&mut schedule, &mut now, Duration::ZERO)).collect();
        assert_eq!(delays[..3], [Duration::ZERO, FIRST_DELAY, FIRST_DELAY * 2]);
        assert_eq!(delays[99], LONGEST_DELAY);
        assert!(schedule.is_crash_looping());
        assert_eq!(delay_after_run(&mut schedule, &mut now, STEADY), Duration::ZERO);
        assert!(!schedule.is_crash_looping());
    }

    #[test]
    fn a_trial_ends_when_machined_keeps_crashing_however_slowly() {
        let mut now = Instant::now();
        let mut schedule = Schedule::new(now);
        schedule.begin_trial(now + STEADY * 100);
        for _ in 0..CRASHES_PER_TRIAL {
            delay_after_run(&mut schedule, &mut now, STEADY * 2);
        }
        assert_eq!(schedule.next(now), Step::FallBack(Cause::MachinedCrashed));
    }

    #[test]
    fn a_trial_ends_at_its_deadline_unless_the_slot_is_blessed() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        schedule.begin_trial(now + STEADY);
        schedule.machined_started(now);
        assert_eq!(schedule.next(now), Step::Wait(Some(now + STEADY)));
        assert_eq!(schedule.next(now + STEADY), Step::FallBack(Cause::MachinedHung));
        schedule.end_trial();
        (0..CRASHES_PER_TRIAL).for_each(|_| schedule.machined_ended(now));
        assert_eq!(schedule.next(now + STEADY), Step::StartMachined);
    }

    #[test]
    fn a_later_request_cannot_postpone_a_shutdown() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        schedule.machined_started(now);
        schedule.request_power(PowerAction::Reboot, now + STEADY);
        schedule.request_power(PowerAction::PowerOff, now + STEADY * 2);
        assert_eq!(schedule.next(now), Step::Wait(Some(now + STEADY)));
        assert_eq!(schedule.next(now + STEADY), Step::Shutdown(PowerAction::PowerOff));
    }

    #[test]
    fn machined_is_not_restarted_for_a_shutdown_that_it_never_took_up() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        schedule.machined_started(now);
        schedule.request_power(PowerAction::Reboot, now + STEADY);
        schedule.machined_ended(now);
        assert_eq!(schedule.next(now), Step::Shutdown(PowerAction::Reboot));
    }

    #[test]
    fn machined_is_restarted_to_finish_its_shutdown_unless_it_keeps_crashing() {
        let mut now = Instant::now();
        let mut schedule = Schedule::new(now);
        schedule.machined_requests_power(PowerAction::Reboot, now + STEADY * 10);
        while !schedule.is_crash_looping() {
            delay_after_run(&mut schedule, &mut now, Duration::ZERO);
        }
        assert_eq!(schedule.next(now), Step::Shutdown(PowerAction::Reboot));
    }
}
